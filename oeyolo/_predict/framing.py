"""The scale and the patch geometry at which an image is passed to the network."""

from typing import NamedTuple

from oeyolo._spec import STRIDE, Spec, check_imgsz
from sarcfar.support import Pair, SettingError

PIXEL_METRES = (2.5, 5.0)
"""The pixel sizes for weights that store none; others are resampled to the nearer end.

At Sentinel-1's own 10 m, small ships are smaller than those of the usual data sets, and many are missed.
"""
MAX_ZOOM = 4.0

_MAX_WHOLE_SIDE = 1536  # in the network's pixels
_CORE_BLOCKS, _HALO_BLOCKS = 26, 3  # so a patch is 1,024 of the network's pixels a side


class Framing(NamedTuple):
    """Network pixels per image pixel, down and across, and whether the image is passed whole."""

    zoom: tuple[float, float]
    is_whole: bool

    @classmethod
    def from_image(
        cls, spec: Spec, shape: Pair, pixel_size: tuple[float, float] | None, imgsz: int | None
    ) -> "Framing":
        """Frame an image as in training, or resize it to a long side of `imgsz`."""
        if imgsz is not None:
            check_imgsz(imgsz)
            if pixel_size:
                raise SettingError("`imgsz` is for plain images; a scene is resampled by its pixel size")
            return cls((imgsz / max(shape),) * 2, True)
        trained_side = max(spec.picture_side, spec.imgsz)
        if not (spec.native or pixel_size) and max(shape) <= 1.5 * trained_side:
            return cls((spec.imgsz / max(shape),) * 2, True)
        shrink = 1.0 if spec.native else spec.imgsz / trained_side
        down, across = (
            _round_zoom_to_blocks(zoom * shrink) for zoom in _compute_zoom(pixel_size, spec.pixel_size)
        )
        return cls((down, across), max(shape[0] * down, shape[1] * across) <= _MAX_WHOLE_SIDE)

    @property
    def block(self) -> Pair:
        """The image's pixels in one of the network's coarsest cells. Views are made of whole blocks."""
        return max(1, round(STRIDE / self.zoom[0])), max(1, round(STRIDE / self.zoom[1]))

    @property
    def core(self) -> Pair:
        return _CORE_BLOCKS * self.block[0], _CORE_BLOCKS * self.block[1]

    @property
    def halo(self) -> Pair:
        return _HALO_BLOCKS * self.block[0], _HALO_BLOCKS * self.block[1]

    def scale_shape(self, shape: Pair) -> Pair:
        """Return the size in network pixels of a region of `shape`."""
        return max(1, round(shape[0] * self.zoom[0])), max(1, round(shape[1] * self.zoom[1]))


def _compute_zoom(pixel_size: tuple[float, float] | None, trained_size: float | None) -> list[float]:
    if not pixel_size:
        return [1.0, 1.0]
    target_size = trained_size or min(max(max(pixel_size), PIXEL_METRES[0]), PIXEL_METRES[1])
    # Resampling blurs, so skip it for pixels within 15% of the target size.
    return [
        1.0 if 0.85 < side / target_size < 1.15 else min(side / target_size, MAX_ZOOM) for side in pixel_size
    ]


def _round_zoom_to_blocks(zoom: float) -> float:
    return STRIDE / round(STRIDE / zoom)
