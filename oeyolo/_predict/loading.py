"""Loading a network from a .safetensors or .onnx file."""

from pathlib import Path

import torch
from torch import Tensor, nn

from oeyolo import _checkpoint as checkpoint
from oeyolo._devices import choose_device
from oeyolo._predict.network import NetworkFunction
from oeyolo._spec import Spec
from oeyolo.model.inference import InferenceNetwork
from sarcfar.support import StrPath, require_module

STANDALONE_INPUT = "pixels"


def resolve_weights_path(weights: StrPath | None) -> Path:
    """Return the path of `weights`; None and 'shipped' are the packaged file."""
    return checkpoint.SHIPPED if weights is None or weights == "shipped" else Path(weights)


def load_network(
    weights: StrPath | None, device: str | torch.device | None, body: nn.Module | None = None
) -> tuple[NetworkFunction, Spec, torch.device]:
    """Return the network in a .safetensors or .onnx file, its `Spec`, and the device that it runs on."""
    path = resolve_weights_path(weights)
    if path.suffix.lower() == ".onnx":
        if device is not None and choose_device(device).type != "cpu":
            raise ValueError(f"{path}: an ONNX file runs on the CPU here, not on device {device}")
        return *_open_onnx(path), torch.device("cpu")
    network, spec = checkpoint.load_weights(path, body)
    selected_device = choose_device(device)
    return InferenceNetwork(network, selected_device), spec, selected_device


def _open_onnx(path: Path) -> tuple[NetworkFunction, Spec]:
    """Return a function that runs an exported file on onnxruntime, and the file's `Spec`."""
    runtime = require_module("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # MCFAR needs the cores between runs
    model = path.read_bytes()
    try:
        session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise ValueError(f"{path}: is not an ONNX model that onnxruntime can run ({error})") from None
    spec = checkpoint.parse_metadata(session.get_modelmeta().custom_metadata_map, path)
    if session.get_inputs()[0].name == STANDALONE_INPUT:
        raise ValueError(f"{path}: is a standalone file, for onnxruntime alone; oeyolo runs a plain export")

    def run_session(images: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, session.run(None, {"images": images.contiguous().numpy()})))

    return run_session, spec
