"""Out-of-memory errors in torch, which has no exception type for them on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

# From CUDA, the CPU allocator on Linux and macOS, and the CPU allocator on Windows.
_OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "not enough memory")


@contextmanager
def convert_memory_errors(advice: str) -> Iterator[None]:
    """Raise ``MemoryError(advice)`` if torch runs out of memory in the block."""
    try:
        yield
    except RuntimeError as error:
        if not any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES):
            raise
        raise MemoryError(advice) from None
