"""What users call: `load`, and the modules and methods that it gives."""
