"""Products of vectors and matrices, and distances."""
