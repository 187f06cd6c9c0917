"""Assembly of a kernel variant's source from the ``.cu`` files, and its compilation."""

import contextlib
import functools
import hashlib
import re
import struct
from importlib import resources

import numpy as np

from sarcfar._base import codes
from sarcfar._base.extras import require_cupy
from sarcfar._base.files import create_atomic_path, get_cache_directory
from sarcfar._base.nvrtc import select_architecture

# Fused multiply-adds and flushed denormals would make masks differ from the CPU's.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")

_C_TYPES = {"b1": "u8", "u1": "u8", "u2": "u16", "u4": "u32", "u8": "u64"}
_C_TYPES |= {"i1": "i8", "i2": "short", "i4": "int", "i8": "i64", "f4": "float", "f8": "double"}

# The `struct` format of each field type of `Params`. A pointer is a "Q".
_FIELD_FORMATS = {"Stack": "Qqii", "int": "i", "u32": "I", "i64": "q", "double": "d"}

Macro = int | np.dtype
"""A number, or an element type."""

Stack = tuple[int, int, int, int]
"""The kernels' `Stack`: an address and three strides."""
NO_STACK: Stack = (0, 0, 0, 0)

Fields = dict[str, float | Stack]
"""Values for `Params`, by name."""


class Program:
    """The source of one variant, and the layout of the `Params` struct that its kernels take."""

    def __init__(self, source: str) -> None:
        body = source.partition("struct Params {")[2].partition("};")[0]
        self.formats = {
            name: "Q" if c_type.endswith("*") else _FIELD_FORMATS[c_type]
            for c_type, name in re.findall(r"^  (?:const )?(\S+) (\w+);", body, flags=re.MULTILINE)
        }
        self.layout = struct.Struct("".join(self.formats.values()) + "0Q")  # padded as C pads it
        # CuPy does not validate kernel arguments, so a static assertion checks the size.
        self.source = f"{source}\nstatic_assert(sizeof(Params) == {self.layout.size});\n"
        self._field_indices: dict[str, int | slice] = {}
        self._zeros: list[float] = []
        for name, code in self.formats.items():
            first = len(self._zeros)
            self._field_indices[name] = first if len(code) == 1 else slice(first, first + len(code))
            self._zeros += [0] * len(code)

    def pack_params(self, fields: Fields) -> bytes:
        """Serialize `Params` with the given `fields`; all other fields are zero."""
        values, field_indices = self._zeros.copy(), self._field_indices
        for name, value in fields.items():
            values[field_indices[name]] = value  # type: ignore[index, assignment]
        return self.layout.pack(*values)


@functools.lru_cache(maxsize=256)
def build_program(files: tuple[str, ...], **macros: Macro) -> Program:
    """Concatenate the ``.cu`` `files`, preceded by a ``#define`` for each of `macros`."""
    constants = {name: value for name, value in vars(codes).items() if name.isupper()}
    lines = [f"#define {name} {_format_macro(value)}" for name, value in (constants | macros).items()]
    for name in ("common", *files):
        lines += [f'#line 1 "{name}.cu"', resources.files(__package__).joinpath(f"{name}.cu").read_text()]
    return Program("\n".join(lines))


def _format_macro(value: Macro) -> str:
    if isinstance(value, np.dtype):
        return _C_TYPES[f"{value.kind}{value.itemsize}"]
    return repr(int(value) if isinstance(value, bool) else value)


def compile_cubin(source: str, architecture: str, *options: str) -> tuple[bytes, str]:
    """Compile with NVRTC, which needs no GPU or driver; return the cubin or PTX, and the compiler's log."""
    nvrtc, target = require_cupy().cuda.nvrtc, select_architecture(architecture)
    unit = nvrtc.createProgram(source, "sarcfar.cu", (), ())
    try:
        nvrtc.compileProgram(unit, (*_OPTIONS, f"-arch={target}", *options))
        binary = nvrtc.getCUBIN(unit) if target.startswith("sm_") else nvrtc.getPTX(unit)
        return binary + b"\0", nvrtc.getProgramLog(unit)  # CuPy drops the last byte
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC compilation for {target} failed: {nvrtc.getProgramLog(unit)}") from error
    finally:
        nvrtc.destroyProgram(unit)


def load_cubin(source: str, architecture: str) -> bytes:
    """Return the binary from the cache directory, compiling and storing it on a cache miss."""
    key = repr((source, architecture, _OPTIONS, require_cupy().cuda.nvrtc.getVersion()))
    path = get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"
    with contextlib.suppress(OSError):
        return path.read_bytes()
    binary, _ = compile_cubin(source, architecture)
    with contextlib.suppress(OSError), create_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(binary)
    return binary
