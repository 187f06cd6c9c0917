"""The arguments of `predict` as a sequence of sources for sarcfar's reader, or of device batches."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from oeyolo._preprocessing.device_batches import ImageBatch
from oeyolo._spec import MAX_BANDS, Spec
from sarcfar.pictures import DecodedImage, convert_channels_to_bands, decode_pillow_bands
from sarcfar.scene import Options, Scene
from sarcfar.support import SettingError, StrPath, devices, is_instance, prefix_errors
from sarcfar.support.scenes import Source, find_sources, read_bands

if TYPE_CHECKING:
    import xarray

type AnyImage = "StrPath | np.ndarray | torch.Tensor | Image.Image | xarray.DataArray"

_MAX_IMPLICIT_CHANNELS = 4  # without channel_axis: colour and alpha, or four polarisations
_GREY = "grey"  # the assumed scale that only leaves 8-bit images as they are
_BATCH_DIMENSIONS = ("time", "batch", "sample", "image")


class DatasetImage(NamedTuple):
    """An image of a data set, which is read as in training: without georeferencing."""

    path: Path


class Input(NamedTuple):
    """A scene on disk or in memory, its name in messages, and its path if it is on disk."""

    source: "Source | DecodedImage | xarray.DataArray | DatasetImage"
    name: str
    path: Path | str | None = None

    def open(self, options: Options) -> Scene:
        source = self.source
        if isinstance(source, DatasetImage):
            bands = read_bands(source.path, scale=options.scale)
            source, requested = DecodedImage(bands.pixels, bands.valid), str(options.band).split(",")
            if set(requested) <= set(bands.names):
                source = DecodedImage(
                    bands.pixels[[bands.names.index(name) for name in requested]], bands.valid
                )
            options = dataclasses.replace(options, band="all")
            if options.assumed_scale == _GREY and bands.scale:
                options = dataclasses.replace(options, assumed_scale=bands.scale)
        elif isinstance(source, DecodedImage) and (options.band is None or not _is_band_number(options.band)):
            options = dataclasses.replace(options, band="all")  # an array's channels have no names
        with self.prefix_errors_with_name():
            return options.open(source)  # type: ignore[arg-type]

    @contextmanager
    def prefix_errors_with_name(self) -> Iterator[None]:
        """Prefix each `ValueError` of the block with this input's name, in place of sarcfar's 'array'."""
        try:
            yield
        except ValueError as error:
            reason = re.sub(r"^(the )?array: ", "", str(error)).removeprefix(f"{self.name}: ")
            raise (SettingError if isinstance(error, SettingError) else ValueError)(
                f"{self.name}: {reason}"
            ) from None


def iterate_inputs(
    images: "AnyImage | Iterable[AnyImage | DatasetImage]",
    bands: int,
    channel_axis: int | None,
    accepts_batch: Callable[[tuple[int, ...]], bool] | None = None,
) -> Iterator[Input | ImageBatch]:
    """Yield each image among `images`, for weights of that many `bands`. A directory or array may hold many.

    A uint8 array whose (C, H, W) satisfies `accepts_batch` is yielded whole, in the memory that it is in.
    """
    is_single = (
        isinstance(images, Image.Image | str) or hasattr(images, "ndim") or not isinstance(images, Iterable)
    )
    count = 0
    for item in [images] if is_single else images:  # type: ignore[union-attr]
        if isinstance(item, DatasetImage):
            yield Input(item, str(item.path), item.path)
        elif isinstance(item, str | os.PathLike):
            for source in find_sources([item]):
                yield Input(source, str(source), source.name)
                count += 1
        else:
            with prefix_errors(f"image {count}"):
                # NumPy arrays in a list may differ in shape, and batch better on a shared canvas.
                if (
                    accepts_batch
                    and _is_uint8_array(item)
                    and (is_single or not isinstance(item, np.ndarray))
                ):
                    pixels = _to_batch_layout(item, bands, channel_axis)
                    if accepts_batch(tuple(pixels.shape[1:])):
                        yield ImageBatch(pixels)
                        count += len(pixels)
                        continue
                for image in _split_images(item, bands, channel_axis):
                    yield Input(image, f"image {count}")
                    count += 1


def get_reader_defaults(spec: Spec) -> dict[str, str]:
    """Return the `Options` fields that make the reader interpret a file as training did."""
    defaults = {"assumed_scale": spec.scalings[0].scale if spec.scalings else _GREY}
    if spec.architecture.bands > 1:
        defaults["band"] = ",".join(spec.band_names) or "all"
    return defaults


def _is_band_number(band: str | int) -> bool:
    return str(band).replace(",", "").replace(" ", "").isdecimal()


def check_bands(spec: Spec, count: int) -> None:
    """Single-band weights search each band in turn; other weights need exactly their band count."""
    if spec.architecture.bands not in (1, count):
        raise SettingError(
            f"these weights take {spec.architecture.bands} channels together, and it has {count}; "
            "`band` chooses among a file's bands"
        )


def _split_images(
    item: object, bands: int, channel_axis: int | None
) -> Iterator["DecodedImage | xarray.DataArray"]:
    if isinstance(item, Image.Image):
        yield decode_pillow_bands(
            item.copy()
        )  # a copy, since a JPEG that is not yet decoded would be made grey
    elif is_instance(item, "xarray", "DataArray"):
        batch = [name for name in item.dims if name in _BATCH_DIMENSIONS]  # type: ignore[attr-defined]
        for index in np.ndindex(*(item.sizes[name] for name in batch)):  # type: ignore[attr-defined]
            yield item.isel(dict(zip(batch, index, strict=True)))  # type: ignore[attr-defined]
    else:
        is_device_array = isinstance(item, torch.Tensor) or is_instance(item, "cupy", "ndarray")
        batch = _to_batch_layout(item if is_device_array else np.asanyarray(item), bands, channel_axis)
        yield from _split_batch(devices.to_host(batch) if is_device_array else batch, bands)


def _is_uint8_array(item: Any) -> bool:
    """Whether `item` is a tensor, a CuPy array or an unmasked NumPy array of uint8."""
    if isinstance(item, torch.Tensor):
        return item.dtype == torch.uint8
    is_array = type(item) in (np.ndarray, np.memmap) or is_instance(item, "cupy", "ndarray")
    return is_array and item.dtype == np.uint8


def _to_batch_layout(array: Any, bands: int, channel_axis: int | None) -> Any:
    """Return an (N, C, H, W) view of a tensor, or of a NumPy or CuPy array."""
    shape, is_tensor = tuple(array.shape), isinstance(array, torch.Tensor)
    is_numeric = array.dtype != torch.bool if is_tensor else array.dtype.kind in "uifc"
    if not (2 <= len(shape) <= 4 and is_numeric and min(shape[-2:])):
        raise ValueError(
            "must be numbers of shape (H, W), with or without a channel axis and a batch axis, "
            f"got {array.dtype} of shape {shape}"
        )
    if channel_axis is None:
        is_channels_first = is_tensor and len(shape) == 3 and shape[0] <= _MAX_IMPLICIT_CHANNELS < shape[2]
        channel_axis = 0 if is_channels_first else _infer_channel_axis(shape, bands)
    elif len(shape) == 2 or not -len(shape) <= channel_axis < len(shape):
        raise ValueError(f"has the shape {shape}, so its channel_axis cannot be {channel_axis}")
    if channel_axis is None:
        array = array[..., None, :, :]
    else:
        array = (torch.moveaxis if is_tensor else np.moveaxis)(array, channel_axis, -3)
    if array.shape[-3] > MAX_BANDS or not min(array.shape[-3:]):
        raise ValueError(f"must have pixels, in up to {MAX_BANDS} channels, got {tuple(array.shape[-3:])}")
    return array if array.ndim == 4 else array[None]


def _split_batch(batch: np.ndarray, bands: int) -> Iterator[DecodedImage]:
    for channels in batch:
        pixels, valid = np.asarray(channels), None
        # Only uint8 and uint16 can be colour or have alpha. Multi-band weights take all channels as data.
        if bands == 1 and pixels.dtype.kind == "u" and pixels.dtype.itemsize <= 2:
            pixels, valid = convert_channels_to_bands(pixels)
        if np.ma.is_masked(channels):
            unmasked = np.all(~np.ma.getmaskarray(channels), axis=0)
            valid = unmasked if valid is None else valid & unmasked
        yield DecodedImage(pixels, valid)


def _infer_channel_axis(shape: tuple[int, ...], bands: int) -> int | None:
    """Return the channel axis of `shape`, or None if a third axis is a batch axis."""
    if len(shape) == 2:
        return None
    if shape[-1] <= _MAX_IMPLICIT_CHANNELS or shape[-1] == bands:
        return -1
    if len(shape) == 4 or shape[0] == bands:
        return -3
    if shape[-1] <= 16 and shape[-1] < min(shape[:2]):
        raise ValueError(
            f"has the shape {shape}, whose last axis may be channels; pass channel_axis, or a list"
        )
    return None
