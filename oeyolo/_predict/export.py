"""Writing ONNX files, with the `Spec` as metadata: the network and its box decoding, or all of prediction."""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from oeyolo import _checkpoint as checkpoint
from oeyolo._predict.loading import STANDALONE_INPUT, resolve_weights_path
from oeyolo._predict.selection import Selection
from oeyolo._predict.standalone import Standalone
from oeyolo._spec import STRIDE
from oeyolo.model.inference import InferenceNetwork
from sarcfar.support import (
    SettingError,
    StrPath,
    check_writable,
    create_atomic_path,
    protect_inputs,
    require_module,
)


def export_onnx(
    weights: StrPath | None,
    out: StrPath,
    *,
    standalone: bool = False,
    conf: float | None = None,
    iou: float | None = None,
) -> None:
    """Write `weights`, or the shipped ones for None, as an ONNX file.

    A plain file, which `oeyolo.load` also runs, maps a batch of network input to every cell's box and scores.
    A `standalone` one maps one image's pixels to its final boxes, with `conf` and `iou` built in.
    """
    protect_inputs([out], [resolve_weights_path(weights)])
    if Path(out).suffix.lower() != ".onnx":
        raise ValueError(f"{out}: an ONNX file's name must end in .onnx")
    if not standalone and (conf is not None or iou is not None):
        raise SettingError("`conf` and `iou` are built only into a file that is exported with `standalone`")
    check_writable([out])
    require_module("onnxscript", "onnx")
    network, spec = checkpoint.load_weights(resolve_weights_path(weights))
    architecture = spec.architecture
    decoded = InferenceNetwork(network, torch.device("cpu"), portable=True)
    decoded.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    if standalone:
        bands = (architecture.bands,) if architecture.bands > 1 else ()
        example = torch.ones(*bands, 100, 150, dtype=torch.float32 if spec.scalings else torch.uint8)
        program = _export_module(
            Standalone(decoded, spec, Selection.from_settings(spec, conf, iou)),
            example,
            {len(bands): "rows", len(bands) + 1: "columns"},
            [STANDALONE_INPUT, "boxes", "scores", "labels", *(["corners"] if architecture.rotated else [])],
        )
    else:
        batch, rows, columns = (torch.export.Dim(name) for name in ("batch", "rows", "columns"))
        program = _export_module(
            decoded,
            torch.zeros(2, architecture.channels, 3 * STRIDE, 4 * STRIDE),
            {0: batch, 2: STRIDE * rows, 3: STRIDE * columns},
            ["images", "boxes", "scores", *(["hulls"] if architecture.rotated else [])],
        )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the exporting computer's paths
    program.model.metadata_props.update(checkpoint.build_metadata(spec))
    with create_atomic_path(out) as temporary_path:
        program.save(temporary_path, external_data=False)


def _export_module(
    module: nn.Module, example: Tensor, dynamic_axes: dict[int, object], names: list[str]
) -> "torch.onnx.ONNXProgram":
    """Export a module of one input, named by the first of `names`, with the exporter's warnings muted."""
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)  # it warns about torchvision, which is not used
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module.eval(),
                (example,),
                input_names=names[:1],
                output_names=names[1:],
                dynamic_shapes=(dynamic_axes,),
                verbose=False,
            )
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    return program
