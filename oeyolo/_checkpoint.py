"""Weights files: safetensors, with the format version and the `Spec` as metadata. Loading runs no code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from oeyolo._spec import CUSTOM, Spec
from oeyolo.model import Network, build_seeded_network
from sarcfar.support import StrPath, write_bytes

FORMAT = 2
SHIPPED = Path(__file__).parent / "weights" / "oeyolo-n.safetensors"


def build_metadata(spec: Spec) -> dict[str, str]:
    """Return the metadata of a weights file or an exported model."""
    return {"oeyolo_format": str(FORMAT), "spec": spec.to_json()}


def parse_metadata(metadata: Mapping[str, str], path: StrPath) -> Spec:
    """Return the `Spec` in the metadata of the file at `path`."""
    version = metadata.get("oeyolo_format", "")
    if not version.isdecimal():
        raise ValueError(f"{path}: was not written by oeyolo")
    if int(version) > FORMAT:
        raise ValueError(f"{path}: has format {version} and this release reads up to {FORMAT}; upgrade it")
    try:
        return Spec.from_json(metadata["spec"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: has damaged settings ({error})") from None


def write_tensors(path: StrPath, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file, with a checksum of its tensors and metadata."""
    host_tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    write_bytes(
        path,
        safetensors.torch.save(
            host_tensors, metadata | {"sha256": _compute_checksum(host_tensors, metadata)}
        ),
    )


def read_tensors(path: StrPath) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file, and verify its checksum if it has one."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path}: no such weights file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            tensors, metadata = {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: is not a safetensors file, or is cut short ({error})") from None
    stored = metadata.pop("sha256", None)
    if stored is not None and stored != _compute_checksum(tensors, metadata):
        raise ValueError(f"{path}: is damaged: its checksum does not match; get another copy")
    return tensors, metadata


def _compute_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_weights(path: StrPath, network: Network, spec: Spec) -> None:
    """Write the weights of `network` as a file that `oeyolo.load` opens."""
    if network.architecture != spec.architecture:
        raise ValueError(f"the network is {network.architecture}, and the spec is for {spec.architecture}")
    write_tensors(path, network.state_dict(), build_metadata(spec))


def load_weights(path: StrPath | None, body: nn.Module | None = None) -> tuple[Network, Spec]:
    """Return the network in a weights file, on the CPU, and its `Spec`. None is "shipped".

    Weights that were trained with a custom `body` need an equivalent module, since no code is stored.
    """
    path = SHIPPED if path is None or path == "shipped" else path
    tensors, metadata = read_tensors(path)
    spec = parse_metadata(metadata, path)
    if "history" in metadata:
        raise ValueError(f"{path}: is a run's state, for resuming; its weights are best.safetensors")
    if (spec.architecture.name == CUSTOM) != (body is not None):
        reason = "was trained with a custom module; pass such a module as" if body is None else "takes no"
        raise ValueError(f"{path}: {reason} body")
    network = build_seeded_network(spec.architecture, 0, body)
    try:
        network.load_state_dict(tensors)
    except RuntimeError:
        raise ValueError(f"{path}: does not hold the weights of {spec.architecture.name}") from None
    if not all(np.isfinite(tensor.numpy()).all() for tensor in network.state_dict().values()):
        raise ValueError(f"{path}: is damaged: some weights are not finite")
    return network, spec
