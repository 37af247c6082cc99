"""Searches for faster kernels, and keeps what it measured. No build imports this."""
