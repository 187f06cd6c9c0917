"""`ClutterModel`: the public, reusable form of a clutter estimate."""

from typing import NamedTuple


class ClutterModel(NamedTuple):
    """The clutter parameters that `estimate_clutter` returns. Pass it as `looks` to skip the estimation.

    It is immutable, hashable and picklable. It does not depend on the clutter's brightness or on `pfa`.
    """

    looks: float
    """The equivalent number of looks."""
    correlation: tuple[float, float] = (0.0, 0.0)
    """The correlation of neighbouring cells' power along the two `axes`; the first is 0 for profiles."""
    tail_quantiles: tuple[float, float, float] | None = None
    """The ratios of power to its local mean that 10%, 1% and 0.1% of the clutter exceed, or None if the tail
    is that of gamma speckle with `looks`."""
    fill_value: float | None = None
    """The undeclared fill value, which ``nodata="auto"`` ignores."""
    channels: int | None = None
    """With `channel_axis`, the effective number of independent channels."""
    texture: float | None = None
    """With `clutter` "k" or "g0", 1 / shape of the texture."""
    fade_correlation: float = 0.0
    """For profiles with a short ring, the neighbours' correlation in deep fades, if above `correlation`."""
