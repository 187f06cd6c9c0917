"""The Numba decorators, and a disk cache that tolerates corruption, races and read-only installs.

A kernel is called from Python, releases the GIL and is cached on disk. A subroutine is called only from
compiled code, and is cached as part of each kernel that calls it.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import caching, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.extending import overload

_SUBROUTINE_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_INLINE_OPTIONS: dict[str, Any] = _SUBROUTINE_OPTIONS | {"_nrt": False, "forceinline": True}

# A child forked during another thread's compilation would inherit a lock that is never released.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def compile_kernel(
    function: Callable[..., Any],
    signatures: Sequence[object] | None = None,
    *,
    sources: Sequence[Path] = (),
    **options: Any,
) -> Any:
    """Compile `function` to release the GIL, and cache it on disk if a cache directory is writable.

    Without `signatures`, it compiles on first use. Numba checks only the defining file for changes, so
    `sources` must list any other files or packages whose functions or constants it uses.
    """
    options |= {"nogil": True, "error_model": "numpy"}
    compiled: Any = numba.njit(**options)(function)
    with contextlib.suppress(RuntimeError, OSError):  # no writable cache directory
        compiled._cache = _KernelCache(function, _hash_sources((Path(__file__), *sources)))
    if signatures is not None:
        for signature in signatures:
            compiled.compile(signature)
        compiled.disable_compile()
    return compiled


def compile_package_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a kernel whose cache is invalidated by a change in any module of its package."""
    return cast(Function, compile_kernel(function, sources=[Path(inspect.getfile(function)).parent]))


def compile_strided_kernel(
    function: Callable[..., Any], readonly_count: int, sources: Sequence[Path]
) -> Callable[..., Any]:
    """Compile an allocation-free kernel once per combination of dtypes, for arrays of any strides.

    The first `readonly_count` arguments may be read-only.
    """
    variants: dict[tuple[np.dtype, ...], Callable[..., object]] = {}

    def call_variant(*args: object) -> object:
        key = tuple([arg.dtype for arg in args if type(arg) is np.ndarray])
        compiled = variants.get(key)
        if compiled is None:
            signature = tuple(_to_strided_type(arg, index < readonly_count) for index, arg in enumerate(args))
            compiled = variants[key] = compile_kernel(
                function, [signature], sources=sources, _nrt=False, no_cfunc_wrapper=True
            )
        return compiled(*args)

    return call_variant


def compile_subroutine[Function: Callable[..., object]](function: Function, **options: Any) -> Function:
    """Compile a subroutine once for all its callers. It may allocate arrays."""
    return cast(Function, numba.njit(**_SUBROUTINE_OPTIONS | options)(function))


def compile_reduction[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a subroutine whose floating-point sums may be reassociated, so that they vectorize."""
    return compile_subroutine(function, fastmath={"reassoc", "contract", "arcp", "nsz"})


def compile_allocation_free[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a subroutine that allocates nothing. Without reference counts, array views cost nothing."""
    return compile_subroutine(function, _nrt=False)


def compile_inline[Function: Callable[..., object]](function: Function) -> Function:
    """Compile an allocation-free subroutine that is inlined into each caller."""
    return compile_subroutine(function, **_INLINE_OPTIONS)


def overload_by_dtype(**implementations: Callable[..., object]) -> Callable[..., Any]:
    """Build an inlined subroutine that dispatches on its first argument's dtype, such as ``uint8=...``."""

    def reject_python_call(*args: object) -> None:
        raise TypeError("this function can only be called from compiled code")

    def select_implementation(*types: Any) -> Callable[..., object]:
        return implementations[str(types[0].dtype)]

    options: Any = _INLINE_OPTIONS
    overload(reject_python_call, jit_options=options, strict=False)(select_implementation)
    return reject_python_call


def _to_strided_type(arg: object, readonly: bool) -> numba.types.Type:
    if isinstance(arg, np.ndarray):
        return numba.types.Array(numba.from_dtype(arg.dtype), arg.ndim, "A", readonly=readonly)
    if isinstance(arg, tuple):
        return numba.types.BaseTuple.from_types([_to_strided_type(item, readonly) for item in arg])
    return numba.typeof(arg)


@functools.cache
def _hash_sources(sources: tuple[Path, ...]) -> str:
    """Hash the files in `sources`. A directory stands for all the Python files below it."""
    files = [file for path in sources for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _KernelCache(caching.FunctionCache):
    """Numba's cache with `_CacheFiles` as its storage, for which Numba has no public setting."""

    def __init__(self, function: Callable[..., Any], source_hash: str) -> None:
        super().__init__(function)
        version = repr((numba.__version__, self._impl.locator.get_source_stamp(), source_hash)).encode()
        self._cache_file = _CacheFiles(Path(self.cache_path), self._impl.filename_base, version)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Initialize only Numba's runtime. The base class would load the whole compiler, and SciPy's BLAS.

        A kernel that hashes strings would also need the symbols of ``numba.cpython.hashing``; none does.
        """
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


class _CacheFiles:
    """One file per compiled variant, named after the variant's key and prefixed with a checksum.

    Numba numbers its files through a shared index, in which two processes can allocate the same number, and
    it fails permanently on a truncated file. Here a corrupt or stale file is a cache miss, and is replaced.
    """

    def __init__(self, directory: Path, name: str, source_version: bytes) -> None:
        self.directory, self.name, self.source_version = directory, name, source_version

    def load(self, key: object) -> object:
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:32], content[32:]
        if checksum != self._compute_checksum(payload):
            return None
        stored_key, code = pickle.loads(payload)  # written by `save`; Numba serializes code with pickle
        return code if stored_key == key else None

    def save(self, key: object, code: object) -> None:
        payload, temporary_path = serialize.dumps((key, code)), self.directory / f"{uuid.uuid4().hex}.partial"
        try:
            temporary_path.write_bytes(self._compute_checksum(payload) + payload)
            temporary_path.replace(self._get_path(key))
        except OSError:  # such as a full disk; the kernel still runs
            with contextlib.suppress(OSError):
                temporary_path.unlink()

    def _get_path(self, key: object) -> Path:
        return self.directory / f"{self.name}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self.source_version + payload).digest()
