"""Noticing what has changed in a component since its last call."""
