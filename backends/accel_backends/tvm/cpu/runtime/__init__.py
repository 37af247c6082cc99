"""Runs a built plan on a processor."""
