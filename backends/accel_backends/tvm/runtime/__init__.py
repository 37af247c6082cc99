"""Runs a built plan. Nothing here needs the compiler."""
