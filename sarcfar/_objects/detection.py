"""The result type of `detect`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Detection:
    """One ship in an image.

    Attributes
    ----------
    row, col : float
        The centre, in array indices: the first pixel's centre is (0, 0).
    box : (x0, y0, x1, y1)
        On pixel edges: the first pixel alone is (0, 0, 1, 1).
    length_px, width_px, length_m, width_m : float
        Size along and across the hull, less the radar's blur. Metres are None without a pixel size.
    axis_deg : float
        The hull's axis, 0-180 clockwise from image up, on the ground if the pixels are not square.
    contrast_db : float
        Peak power over the local clutter mean.
    confidence : float
        The probability, from 0 to 1, that this is a ship.
    flags : tuple of str
        The reason for rejecting it: "sidelobe", "wake", "too_long" or "clutter". A ship has none.
    band : int
        The zero-based index of the first band in which it is detected.
    peak_power, echo_power : float
        In that band, the power of its brightest pixel, and its pixels' summed power above the clutter.
    """

    row: float
    col: float
    box: tuple[float, float, float, float]
    length_px: float
    width_px: float
    length_m: float | None
    width_m: float | None
    axis_deg: float
    contrast_db: float
    confidence: float | None = None
    flags: tuple[str, ...] = ()
    band: int = 0
    peak_power: float | None = None
    echo_power: float | None = None
