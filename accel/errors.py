"""The errors that accel raises."""


class AccelError(Exception):
    """Base of every error that accel raises. The message names the cause and the remedy."""


class UnsupportedError(AccelError):
    """A call cannot be compiled whole. It runs in regions, else eagerly unless `strict` is set."""


class FallbackWarning(UserWarning):
    """A component ran eagerly. It is issued once for each component and reason."""


def summarise(error: BaseException) -> str:
    """One line for an error that becomes the cause of one of ours."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:300]}"


def is_out_of_memory(error: BaseException) -> bool:
    # On the CPU, PyTorch has no exception type for this.
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)
