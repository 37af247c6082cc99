"""The backends that ship with accel, each registered as an entry point."""
