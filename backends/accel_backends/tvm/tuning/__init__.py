"""Searches for faster kernels, and keeps what it measured. Builds import only the light parts."""
