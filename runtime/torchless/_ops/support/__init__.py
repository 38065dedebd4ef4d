"""What the families of lowerings share. Nothing here lowers an operator."""
