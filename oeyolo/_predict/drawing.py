"""Boxes drawn on an image."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]
YELLOW = (255, 214, 10)

_CAPTION_HEIGHT = 13


def draw_boxes(
    pixels: np.ndarray, boxes: np.ndarray, captions: Sequence[str] = (), colour: Colour = YELLOW
) -> np.ndarray:
    """Return (H, W, 3) uint8: the grey or colour `pixels` with `boxes` outlined.

    `boxes` are axis-aligned, (N, 4), and drawn just outside their pixels, or rotated ones' corners, (N, 4,
    2).
    """
    image = Image.fromarray(pixels.astype(np.uint8, copy=False)).convert("RGB")
    draw = ImageDraw.Draw(image)
    outlines = np.rint(boxes - ([1, 1, 0, 0] if boxes.ndim == 2 else 0.5)).astype(int)
    for outline in outlines:
        (draw.rectangle if boxes.ndim == 2 else draw.polygon)(outline.ravel().tolist(), outline=colour)
    for outline, caption in zip(outlines, captions, strict=False):
        xs, ys = outline.reshape(-1, 2).T.tolist()
        top = min(ys) - _CAPTION_HEIGHT if min(ys) >= _CAPTION_HEIGHT else max(ys) + 1
        draw.text((min(xs), top), caption, colour, stroke_width=1, stroke_fill=(0, 0, 0))
    return np.array(image)
