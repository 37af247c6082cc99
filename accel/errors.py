"""The errors that accel raises."""


class AccelError(Exception):
    """Base of every error that accel raises. The message names the cause and the remedy."""


class UnsupportedError(AccelError):
    """A call cannot be compiled. Unless `strict` is set, it runs eagerly instead."""
