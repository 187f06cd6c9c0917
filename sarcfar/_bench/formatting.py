"""How sizes and times are written in tables of results."""

from collections.abc import Sequence


def format_shape(shape: Sequence[int]) -> str:
    """Such as "64 × 256²" or "100 × 3000"."""
    *batch, height, width = shape
    image = f"{height}²" if height == width else f"{height} × {width}"
    return " × ".join([*map(str, batch), image])


def format_time(seconds: float, reference_seconds: float | None = None) -> str:
    """Such as "1.58 ms", or "1.58 ms (6.5×)" against a shorter time."""
    time = f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
    if reference_seconds is None:
        return time
    ratio = seconds / reference_seconds
    return f"{time} ({ratio:.{0 if ratio >= 20 else 1}f}×)"
