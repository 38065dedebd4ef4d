"""What happens to every request, ahead of FastAPI's routing."""
