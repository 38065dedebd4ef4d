"""The table of cases. Each file has a list called CASES."""
