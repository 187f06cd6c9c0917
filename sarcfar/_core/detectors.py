"""The public CFAR functions. Each packs its arguments as `CfarSettings` and dispatches them."""

from sarcfar._base.arrays import Array
from sarcfar._base.pixels import Nodata
from sarcfar._core import array_dispatch
from sarcfar._core.axes import Axis, AxisOrAxes
from sarcfar._core.clutter import ClutterModel
from sarcfar._core.settings import CfarSettings
from sarcfar._core.torch.tracing import register_torch_operator
from sarcfar._core.window import Cells


@register_torch_operator
def cfar(
    image: Array,
    *,
    pfa: float = 1e-6,
    guard: Cells | None = None,
    train: Cells | None = None,
    scale: str | None = None,
    looks: float | str | ClutterModel = "auto",
    method: str = "ca",
    clutter: str = "rayleigh",
    rank: float | tuple[float, float] = 0.75,
    factor: float | None = None,
    axes: AxisOrAxes = None,
    wrap: bool | tuple[bool, ...] = False,
    channel_axis: Axis | None = None,
    valid: Array = None,
    nodata: Nodata = "auto",
    out: Array = None,
) -> Array:
    """Flag the pixels that exceed a threshold estimated from the ring of clutter around them.

    Parameters
    ----------
    image : array
        NumPy, CuPy, torch, xarray or Dask; any integer, float or complex type. The axes that the ring does
        not span are a batch of independent images.
    pfa : float
        The probability that a clutter pixel is flagged. It also holds at borders and beside invalid cells.
    guard, train : int, or one for each of `axes`
        Cells per side of the guard box and of the ring around it; their sum is at most 1024. They are 20
        and 10 by default, or less in an image too small for that.
    scale : {"amplitude", "intensity", "db"}
        The scale of the pixel values; "power" is "intensity". Integers of up to 16 bits default to amplitude.
        Wider integers and real floats have no default.
    looks : float, "auto" or ClutterModel
        The equivalent number of looks. "auto" estimates, for each image, the looks, the correlation of
        neighbouring cells, the clutter's upper tail and an undeclared fill value. The result of
        `estimate_clutter` supplies these with no estimation. A number assumes independent gamma speckle.
    method : {"ca", "go", "so", "os", "tm", "log"}
        The clutter level: the ring's mean, the greater or smaller mean of its left and right halves,
        an ordered statistic, a trimmed mean, or the geometric mean, which ignores cells of zero power.
    clutter : {"rayleigh", "gaussian", "lognormal", "weibull", "k", "g0"}
        The clutter distribution. All but the first require ``method="ca"``.
    rank : float or (low, high)
        For ``method="os"``: of N valid ring cells, the level is the ceil(rank N)-th smallest power.
        For ``method="tm"``: it is the mean of the ceil(high N) smallest without the floor(low N) smallest;
        one number is `high`, with a `low` of 0.
    factor : float, optional
        Use this multiplier of power, or this k of mean + k σ, instead of the one derived from `pfa`.
    axes : int or tuple of int, optional
        The one to three axes that the ring spans: by default the last two, or a 1-D array's only one. A
        `DataArray`'s may be given by name.
    wrap : bool, or one for each of `axes`
        Whether the axis is circular, as Doppler is.
    channel_axis : int, optional
        The axis of polarisations or antennas. Each channel's power is divided by its own clutter level, and
        their sum is thresholded. `looks` is then that of one channel.
    valid : bool array, optional
        False marks cells to ignore; broadcast against `image`. Cells that are masked, not finite or of
        negative amplitude are ignored too. None of these enters a ring or is flagged.
    nodata : float, "auto" or None
        A value to ignore. "auto" is 0, except in dB images, and in 8-bit images without a zero-filled
        border; in dB images the clutter estimation finds a fill value of -99 or less.
        A `DataArray`'s ``_FillValue`` or ``nodata`` attribute is ignored too.
    out : bool array, optional
        The output array.

    Returns
    -------
    bool array
        Of `image`'s array type and shape, without `channel_axis`, and on its device.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> power = np.random.default_rng(0).exponential(size=(100, 100))
    >>> power[40, 60] = 100
    >>> np.argwhere(sarcfar.cfar(power, scale="intensity"))
    array([[40, 60]])
    """
    arguments = (pfa, guard, train, scale, looks, method, clutter, rank, factor, nodata)
    return array_dispatch.apply_task(
        CfarSettings("cfar", *arguments, axes, wrap, channel_axis), image, valid, out
    )


@register_torch_operator
def threshold(
    image: Array,
    *,
    pfa: float = 1e-6,
    guard: Cells | None = None,
    train: Cells | None = None,
    scale: str | None = None,
    looks: float | str | ClutterModel = "auto",
    method: str = "ca",
    clutter: str = "rayleigh",
    rank: float | tuple[float, float] = 0.75,
    factor: float | None = None,
    axes: AxisOrAxes = None,
    wrap: bool | tuple[bool, ...] = False,
    channel_axis: Axis | None = None,
    valid: Array = None,
    nodata: Nodata = "auto",
    out: Array = None,
) -> Array:
    """Return the value that each pixel must exceed to be flagged by `cfar`, whose arguments these are.

    Returns
    -------
    float array
        In `image`'s own scale, which is amplitude for complex values; NaN where the ring has no valid
        cell. It is float32 where that holds the pixels exactly, else float64. With `channel_axis`, it is the
        value that the channels' total power must exceed, given each channel's fraction of it in that pixel.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> sarcfar.threshold(np.ones(7), scale="intensity", guard=1, train=2, factor=5)
    array([5., 5., 5., 5., 5., 5., 5.])
    """
    arguments = (pfa, guard, train, scale, looks, method, clutter, rank, factor, nodata)
    return array_dispatch.apply_task(
        CfarSettings("threshold", *arguments, axes, wrap, channel_axis), image, valid, out
    )


@register_torch_operator
def mcfar(
    image: Array,
    *,
    pfa: float = 0.04,
    open_radius: int = 1,
    close_radius: int = 1,
    guard: Cells = 20,
    train: Cells = 10,
    scale: str | None = None,
    looks: float | str | ClutterModel = 1,
    method: str = "ca",
    clutter: str = "rayleigh",
    rank: float | tuple[float, float] = 0.75,
    factor: float | None = None,
    valid: Array = None,
    nodata: Nodata = "auto",
    out: Array = None,
) -> Array:
    """Return ``closing(opening(cfar(image)))``, with invalid pixels cleared at the end.

    By default this is the operator of the OE-YOLO paper: one look, and a window that never shrinks.

    Parameters
    ----------
    image : (..., H, W) array
        Leading axes are a batch.
    open_radius, close_radius : int
        The radii of the discs that remove speckle and then fill holes; 0 skips a step.
        The other arguments and the result are those of `cfar`.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> image = np.full((64, 64), 20, "uint8")
    >>> image[30:33, 30:33] = image[5, 5] = 200  # a ship, and an isolated pixel
    >>> int(sarcfar.mcfar(image).sum())
    5
    """
    arguments = (pfa, guard, train, scale, looks, method, clutter, rank, factor, nodata)
    settings = CfarSettings("mcfar", *arguments, None, False, None, open_radius, close_radius)
    return array_dispatch.apply_task(settings, image, valid, out)
