"""The HTTP transport: the gate that every request passes, the application, and its routes."""
