"""Prediction from Python: from files and arrays to boxes in source pixels."""

import dataclasses
import difflib
import functools
import inspect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import nn

from oeyolo._predict.finder import NetworkFinder
from oeyolo._predict.framing import Framing
from oeyolo._predict.loading import load_network
from oeyolo._predict.network import BATCH_PIXELS, LoadedNetwork, PendingPrediction, get_thread_count
from oeyolo._predict.result import Result
from oeyolo._predict.scene_results import read_background, to_result
from oeyolo._predict.selection import Selection
from oeyolo._prefetch import map_prefetched
from oeyolo._preprocessing.device_batches import (
    ImageBatch,
    read_grey_image,
    regroup_batches,
    to_device_levels,
)
from oeyolo._preprocessing.levels import band_to_levels, get_trained_white, has_gaps, stack_bands
from oeyolo._preprocessing.network_input import pad_shape
from oeyolo._preprocessing.resample import RESOLUTIONS
from oeyolo._preprocessing.sources import AnyImage, Input, check_bands, get_reader_defaults, iterate_inputs
from oeyolo._spec import Spec, check_imgsz
from oeyolo.model import Network
from oeyolo.model.inference import InferenceNetwork
from sarcfar.scene import Options, Scene, detect_scene
from sarcfar.support import Pair, StrPath, Window

_MAX_THREADS = 8  # a sixth of an image's time is spent in Python, under the GIL
_CHUNK_PIXELS = 1 << 24
_STREAM_CHUNK_LENGTH = 32  # inputs read before a stream yields their results


class _OpenedInput(NamedTuple):
    """An input, and for a plain image its pending prediction."""

    input: Input
    scene: Scene
    pending: PendingPrediction | None = None


class Detector(LoadedNetwork):
    """A trained network, ready to predict. Make one with `oeyolo.load`."""

    @classmethod
    def of(cls, network: Network, spec: Spec, device: torch.device) -> "Detector":
        """Return a detector that has a copy of `network`."""
        return cls(InferenceNetwork(network, device), spec, device)

    @property
    def names(self) -> tuple[str, ...]:
        """The class names that `Result.labels` index."""
        return self.spec.names

    @overload
    def predict(
        self,
        images: "AnyImage | Iterable[AnyImage]",
        conf: float | None = None,
        *,
        stream: Literal[False] = False,
        **settings: Any,
    ) -> list[Result]: ...

    @overload
    def predict(
        self,
        images: "AnyImage | Iterable[AnyImage]",
        conf: float | None = None,
        *,
        stream: Literal[True],
        **settings: Any,
    ) -> Iterator[Result]: ...

    def predict(
        self,
        images: "AnyImage | Iterable[AnyImage]",
        conf: float | None = None,
        *,
        iou: float | None = None,
        imgsz: int | None = None,
        scale: str | None = None,
        pixel_size: float | tuple[float, float] | None = None,
        channel_axis: int | None = None,
        screen: bool = True,
        resolution: int = RESOLUTIONS[0],
        stream: bool = False,
        **options: Any,
    ) -> list[Result] | Iterator[Result]:
        """Return one `Result` per image or scene, with the boxes that ``oeyolo predict`` gives it.

        Parameters
        ----------
        images : paths, arrays, tensors, PIL images or DataArrays, or one of them
            A path is any file or product that `sarcfar detect` reads, or a directory of them. An array is
            (H, W), with or without an axis of channels and a first one of images. Masked and transparent
            pixels are no data, as are NaN and, beyond 8 bits and outside dB, 0.
        conf : float, optional
            The minimum score to report. The default had the best F1 on the validation split.
        iou : float, optional
            Suppress the lower-scoring of two boxes whose IoU exceeds this. The default is the weights', 0.5.
        imgsz : int, optional
            Resize each image's long side to this, and do not tile. The default is to do as training did.
        scale : {"amplitude", "intensity", "db"}, optional
            What pixels of more than 8 bits are, where neither they nor the weights tell.
        pixel_size : float or (rows, cols), optional
            Metres, if the file does not say. With it, ships are shown to the network at a size that it knows.
        channel_axis : int, optional
            The axis of an array's channels. By default it is a last axis of up to 4, or else the one before
            the rows of a tensor, of a batch, or of as many bands as the weights take.
        screen : bool
            In scenes and large images, look only where CFAR finds an echo. False looks everywhere.
        resolution : int
            Make each image coarser first, as if every 256 pixels had been only this many, from 86 up.
        stream : bool
            Return a generator, which reads `images` only a bounded distance ahead of its results.
        **options
            Those of `sarcfar.scene.Options`, such as `band`, `nodata`, `land` and `aoi`.

        Examples
        --------
        >>> import oeyolo
        >>> from sarcfar import simulate
        >>> sea = simulate.picture((200, 300), ships=3, looks=4, length_px=(25, 45), contrast_db=(18, 22))
        >>> (result,) = oeyolo.load().predict(sea.image)
        >>> result.boxes.shape
        (3, 4)
        """
        _check_option_names(options)
        if imgsz is not None:
            check_imgsz(imgsz)
        selection = Selection.from_settings(self.spec, conf, iou, resolution)
        reader_options: dict[str, Any] = get_reader_defaults(self.spec) | options
        settings = Options(**reader_options, scale=scale, pixel_size=pixel_size)
        finder = functools.partial(
            NetworkFinder, weights=self, conf=conf, iou=iou, imgsz=imgsz, screen=screen, resolution=resolution
        )
        spec, max_length = self.spec, _STREAM_CHUNK_LENGTH if stream else None

        @functools.cache
        def accepts_batch(shape: tuple[int, ...]) -> bool:
            """Whether uint8 images of (C, H, W) `shape` need nothing of the scene pipeline."""
            bands = spec.architecture.bands
            has_bands = shape[0] == bands or (bands, shape[0]) == (1, 3)
            return has_bands and Framing.from_image(spec, (shape[1], shape[2]), None, imgsz).is_whole

        def generate_results() -> Iterator[Result]:
            has_reader_options = bool(options) or pixel_size is not None or scale not in (None, "amplitude")
            on_device = self.device.type == "cuda" and not has_reader_options
            inputs: Iterator[Any] = iterate_inputs(
                images, spec.architecture.bands, channel_axis, accepts_batch if on_device else None
            )
            for input_type, group in itertools.groupby(inputs, type):
                if input_type is ImageBatch:
                    yield from self._predict_batches(group, imgsz, selection, max_length)
                else:
                    yield from self._predict_inputs(group, settings, finder, imgsz, selection, max_length)

        return generate_results() if stream else list(generate_results())

    def _predict_batches(
        self, batches: Iterator[ImageBatch], imgsz: int | None, selection: Selection, max_length: int | None
    ) -> Iterator[Result]:
        """Predict on the device, with no work on the host for an image but constructing its result."""
        spec, names = self.spec, self.names
        background_readers: deque[Callable[[], tuple[Any, int]]] = deque()

        def get_size(shape: Pair) -> Pair:
            return Framing.from_image(spec, shape, None, imgsz).scale_shape(shape)

        def count_images(shape: Pair) -> int:
            return max(
                BATCH_PIXELS["cuda"] // max(math.prod(pad_shape(get_size(shape))), math.prod(shape)), 1
            )

        def generate_levels() -> Iterator[tuple[torch.Tensor, Pair]]:
            for parts in regroup_batches(batches, count_images, max_length):
                for pixels in parts:
                    read_image = functools.partial(read_grey_image, pixels, spec.architecture.bands)
                    background_readers.extend(
                        [functools.partial(read_image, index) for index in range(len(pixels))]
                    )
                levels = to_device_levels(parts, spec.architecture.bands, self.device)
                yield levels, get_size((levels.shape[2], levels.shape[3]))

        for result in self.predict_uniform_batches(generate_levels(), selection):
            yield result.about(None, names, background_readers.popleft())

    def _predict_inputs(
        self,
        inputs: Iterator[Input],
        settings: Options,
        finder: Callable[..., NetworkFinder],
        imgsz: int | None,
        selection: Selection,
        max_length: int | None,
    ) -> Iterator[Result]:
        """Predict on inputs that sarcfar's reader opens on the host."""
        first = list(itertools.islice(inputs, 2))
        threads = get_thread_count()
        open_input = functools.partial(self._open_input, options=settings, imgsz=imgsz, selection=selection)
        if len(first) < 2:
            opened: Iterable[_OpenedInput] = [open_input(source, threads=threads) for source in first]
        else:
            opened = map_prefetched(open_input, itertools.chain(first, inputs), min(threads, _MAX_THREADS))
        for chunk in _split_into_chunks(opened, max_length):
            finished = iter(
                self.finish_predictions([item.pending for item in chunk if item.pending], selection)
            )
            for item in chunk:
                if item.pending is None:
                    # Only regions, limits and the stages, which need a pixel size, use a ship's measurements.
                    measure = _has_regions_or_limits(settings) or item.scene.pixel_size is not None
                    with item.input.prefix_errors_with_name():
                        scene_result = detect_scene(
                            item.scene, settings, finder=functools.partial(finder, measure=measure)
                        )
                    result = to_result(scene_result, self.spec)
                else:
                    result = next(finished)
                reopen = functools.partial(item.input.open, settings)
                yield result.about(item.input.path, self.names, functools.partial(read_background, reopen))

    def _open_input(
        self, source: Input, options: Options, imgsz: int | None, selection: Selection, threads: int = 1
    ) -> _OpenedInput:
        """Open an input, and start its prediction if it is a plain image.

        The scene pipeline would pass such an image to the network once, whole, and keep every box. So these
        images can share batches, and skip the measurement of ships.
        """
        scene, spec = source.open(options), self.spec
        with source.prefix_errors_with_name():
            check_bands(spec, len(scene.channels))
            framing = Framing.from_image(spec, scene.shape, scene.pixel_size, imgsz)
            is_one_view = framing.is_whole and len(scene.channels) == spec.architecture.bands
            if _has_regions_or_limits(options) or scene.pixel_size or not is_one_view:
                return _OpenedInput(source, scene)
            levels = []
            for band_index, patch in enumerate(scene.read(Window.from_shape(scene.shape))):
                band = scene.channels[band_index].to_band(patch)
                white = get_trained_white(
                    spec, band_index, band, scene.channels[band_index].scale or "amplitude"
                )
                if white is None or has_gaps(band):
                    return _OpenedInput(source, scene)
                levels.append(band_to_levels(band, white))
            scene.check()
        return _OpenedInput(
            source,
            scene,
            self.start_prediction(stack_bands(levels), framing.scale_shape(scene.shape), selection, threads),
        )


def load(
    weights: StrPath | None = None,
    device: str | torch.device | None = None,
    *,
    body: nn.Module | None = None,
    half: bool | None = None,
) -> Detector:
    """Return a `Detector`.

    Parameters
    ----------
    weights : path, optional
        A `.safetensors` or `.onnx` file. None and "shipped" are the weights that ship with oeyolo.
    device : {"cpu", "cuda", "cuda:N"}, optional
        By default CUDA, if it is usable. ONNX files run on the CPU.
    body : torch.nn.Module, optional
        For weights that were trained with a module of your own: such a module again.
    half : bool, optional
        Run the network in float16, on CUDA only. By default it does if its boxes on a test image agree with
        those in float32, and it has no `body`.

    Examples
    --------
    >>> load("shipped", "cpu").names
    ('ship',)
    """
    return Detector(*load_network(weights, device, body), half)


def _has_regions_or_limits(options: Options) -> bool:
    return bool(options.regions or options.has_limits)


def _check_option_names(options: dict[str, object]) -> None:
    known = [field.name for field in dataclasses.fields(Options)]
    for name in options.keys() - known:
        nearest = difflib.get_close_matches(
            name, [*known, *inspect.signature(Detector.predict).parameters], 1
        )
        raise TypeError(
            f"predict has no setting {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")
        )


def _split_into_chunks(
    inputs: Iterable[_OpenedInput], max_length: int | None
) -> Iterator[list[_OpenedInput]]:
    """Group `inputs` by pixel count and by `max_length`, which bounds the memory in use."""
    chunk, pixels = [], 0
    for opened in inputs:
        chunk.append(opened)
        pixels += opened.scene.shape[0] * opened.scene.shape[1]
        if pixels >= _CHUNK_PIXELS or len(chunk) == max_length:
            yield chunk
            chunk, pixels = [], 0
    if chunk:
        yield chunk
