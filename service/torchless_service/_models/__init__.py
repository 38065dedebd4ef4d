"""Handles and the modules behind them: loading, the registry and the state directory."""
