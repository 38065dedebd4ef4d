"""Keeps real servers under load for minutes. The exit status is 1 if a part fails."""
