"""Turning a real call into a graph."""
