"""The internals of `sarcfar` that `oeyolo` uses. These names may change in any release.

Those that are slow to import are in the submodules `kernels`, `scenes` and `commands`.
"""

from sarcfar._base import devices
from sarcfar._base.arrays import is_instance
from sarcfar._base.errors import SettingError, format_count, prefix_errors
from sarcfar._base.extras import MissingExtraError, require_module
from sarcfar._base.files import (
    StrPath,
    check_writable,
    create_atomic_path,
    protect_inputs,
    resolve_output_paths,
    to_paths,
    write_bytes,
    write_text,
)
from sarcfar._base.pixels import SCALES, PixelFormat, to_power
from sarcfar._base.threads import run_parallel
from sarcfar._base.tiles import Pair, Tile, Window, subdivide_tile
from sarcfar._core.torch.tracing import register_torch_operator

__all__ = [
    "SCALES",
    "MissingExtraError",
    "Pair",
    "PixelFormat",
    "SettingError",
    "StrPath",
    "Tile",
    "Window",
    "check_writable",
    "create_atomic_path",
    "devices",
    "format_count",
    "is_instance",
    "prefix_errors",
    "protect_inputs",
    "register_torch_operator",
    "require_module",
    "resolve_output_paths",
    "run_parallel",
    "subdivide_tile",
    "to_paths",
    "to_power",
    "write_bytes",
    "write_text",
]
