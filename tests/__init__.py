"""These run without PyTorch: its answers are stored with the fixtures, which `make fixtures` exports."""
