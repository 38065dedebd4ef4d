"""The routes of the tasks, each in the form that its clients know. The gate answers them without FastAPI."""
