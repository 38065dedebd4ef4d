"""The memory budget: what each module takes, and who must make room when another needs it."""
