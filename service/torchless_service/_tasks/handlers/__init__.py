"""Plain Python functions that plug-ins register, for whatever the tasks do not cover."""
