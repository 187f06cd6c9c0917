"""Kernel launches of the CUDA backend. They use only addresses, so they also run in the test harness."""

import abc
import functools
from collections.abc import Callable, Hashable

import numpy as np

from sarcfar._base.arrays import Array
from sarcfar._core import footprints
from sarcfar._core.clutter import Rule
from sarcfar._core.cuda import plans, sliding_window
from sarcfar._core.cuda.build import NO_STACK, Fields, Program, Stack, build_program
from sarcfar._core.operations import Cfar, Morphology

_THREADS = 256
_BAND_ROWS = 32  # rows of the integral image that a block writes
_SPILL_BYTES, _SPILL_BLOCKS = 2**28, 512
_U8, _U64, _F32, _F64 = (np.dtype(name) for name in ("u1", "u8", "f4", "f8"))
_WORD = np.dtype(np.int32)  # torch has few operations on uint32


class _DeviceArrayInterface:
    """Exposes a device array's layout to `np.shares_memory`, which never dereferences the address."""

    def __init__(
        self, address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": shape,
            "strides": strides,
            "typestr": dtype.str,
        }


class CudaBackend(abc.ABC):
    """Runs operations as kernels on the current stream, with memory from the caller's array library."""

    gpu: plans.Gpu

    @abc.abstractmethod
    def dtype(self, array: Array) -> np.dtype: ...

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...

    @abc.abstractmethod
    def copy_array(self, array: Array, dtype: np.dtype) -> Array:
        """Return a contiguous copy of `array` with type `dtype`."""

    @abc.abstractmethod
    def is_dense(self, array: Array) -> bool: ...

    @abc.abstractmethod
    def get_address(self, array: Array) -> int: ...

    @abc.abstractmethod
    def get_strides(self, array: Array) -> tuple[int, ...]:
        """Return the strides in bytes."""

    @abc.abstractmethod
    def get_table_addresses[Key: Hashable](
        self, key: Key, build_arrays: Callable[[Key], list[np.ndarray]]
    ) -> tuple[int, ...]:
        """Return the device addresses of the arrays from ``build_arrays(key)``, which are uploaded once."""

    @abc.abstractmethod
    def launch_kernel(
        self, kernels: Program, name: str, blocks: int, threads: int, shared_bytes: int, params: bytes
    ) -> None: ...

    def like(self, result: Array, image: Array) -> Array:
        return result

    def overlaps(self, first: Array, second: Array) -> bool:
        if 0 in first.shape:
            return False
        if self.is_dense(first) and self.is_dense(second):
            return -first.nbytes < self.get_address(first) - self.get_address(second) < second.nbytes
        first_view, second_view = (
            np.asarray(
                _DeviceArrayInterface(
                    self.get_address(array), tuple(array.shape), self.get_strides(array), self.dtype(array)
                )
            )
            for array in (first, second)
        )
        return bool(np.shares_memory(first_view, second_view))

    def cfar(self, job: Cfar, image: Array, valid: Array, out: Array) -> None:
        dtype = self.dtype(image)
        if dtype.char in "eFD":  # half precision and complex
            image = self._to_kernel_input(abs(image) if dtype.kind == "c" else image)
            dtype = self.dtype(image)
        pixels, mask = self._to_stack(image), NO_STACK if valid is None else self._to_stack(valid)
        aligned = pixels[0] % (4 * dtype.itemsize) == 0 and mask[0] % 4 == 0
        mask_strides = None if valid is None else mask[1:]
        cached_plan = _plan_sliding_window(
            job, dtype, image.shape, pixels[1:], mask_strides, aligned, self.gpu
        )
        if cached_plan is None:
            self._run_tiled_cfar(job, self._to_kernel_input(image), valid, out)
            return

        plan, blocks, out_strides, scalars = cached_plan
        tables = self.get_table_addresses((job.rule, plan.sum_type), sliding_window.build_tables)
        detections = valid_bits = None
        if plan.packed:
            detections, valid_bits = self._allocate_result_bits(job, image, valid)
        params = plan.program.layout.pack(
            *pixels,
            *mask,
            self.get_address(out),
            *out_strides,
            0 if detections is None else self.get_address(detections),
            0 if valid_bits is None else self.get_address(valid_bits),
            *tables,
            *scalars,
        )
        self.launch_kernel(
            plan.program, "run_sliding_window", blocks, plan.threads, plan.shared_bytes, params
        )
        if plan.packed:
            self._apply_steps(detections, job.steps, valid_bits, out)

    def _run_tiled_cfar(self, job: Cfar, image: Array, valid: Array, out: Array) -> None:
        width = plans.select_tile_width(image.shape[2])
        tiling = plans.plan_cfar(job, self.dtype(image), valid is not None, width, self.gpu.shared_bytes)
        fields: Fields = {"nodata": job.pixel_format.nodata or 0.0}
        tables = self.get_table_addresses(job.rule, _build_rule_tables)
        fields["table"], fields["float_table"], fields["node"], fields["grid"] = tables
        fields["grid_rows"], fields["grid_cols"] = job.rule.grid.shape
        if valid is not None:
            valid = self._to_kernel_input(valid)
            fields["mask"] = self._to_stack(valid)
        if job.result_type.kind == "f":
            fields |= {"thresholds": self.get_address(out), "threshold_bytes": self.dtype(out).itemsize}
            self._run_tiles(tiling, image, fields)
            return
        detections, valid_bits = self._allocate_result_bits(job, image, valid)
        fields |= {
            "detections": self.get_address(detections),
            "valid": 0 if valid_bits is None else self.get_address(valid_bits),
        }
        self._run_tiles(tiling, image, fields)
        self._apply_steps(detections, job.steps, valid_bits, out)

    def _allocate_result_bits(self, job: Cfar, image: Array, valid: Array) -> tuple[Array, Array]:
        """Allocate the detection bits, and validity bits if a closing could set an invalid pixel."""
        needs_valid = job.steps and not plans.is_always_valid(job, valid is not None)
        return self._allocate_bits(image), self._allocate_bits(image) if needs_valid else None

    def morphology(self, job: Morphology, mask: Array, out: Array) -> None:
        mask = self._to_kernel_input(mask != 0 if self.dtype(mask).kind == "c" else mask)
        bits, kernels = self._allocate_bits(mask), _build_bits_program(self.dtype(mask), 0)
        fields: Fields = {"bytes": self._to_stack(mask), "target": self.get_address(bits)}
        self._run_tasks(kernels, "pack_bits", out, 2 * bits.shape[1] * bits.shape[2], fields)
        self._apply_steps(bits, job.steps, None, out)

    def window_sum(self, image: Array, radius: tuple[int, int], out: Array) -> None:
        width = plans.select_tile_width(image.shape[2])
        for pixels, sums, sum_type in self._split_components(image, out):
            tiling = plans.plan_window_sum(radius, self.dtype(pixels), sum_type, width, self.gpu.shared_bytes)
            self._run_tiles(tiling, pixels, {"out": self._to_stack(sums)})

    def integral_image(self, image: Array, out: Array) -> None:
        image_count, height, width = image.shape
        bands, blocks_per_row = -(-height // _BAND_ROWS), -(-width // _THREADS)
        sizes: Fields = {"height": height, "width": width, "bands": bands, "blocks_per_row": blocks_per_row}
        for pixels, sums, sum_type in self._split_components(image, out):
            kernels = build_program(
                ("integral_image",), PIXEL=self.dtype(pixels), SUM=sum_type, BAND=_BAND_ROWS, THREADS=_THREADS
            )
            params = kernels.pack_params(
                sizes | {"pixels": self._to_stack(pixels), "out": self._to_stack(sums)}
            )
            if bands > 1:
                self.launch_kernel(
                    kernels, "sum_bands", image_count * (bands - 1) * blocks_per_row, _THREADS, 0, params
                )
            if bands > 2:
                self.launch_kernel(
                    kernels, "accumulate_bands", image_count * blocks_per_row, _THREADS, 0, params
                )
            shared_bytes = _THREADS // 32 * _BAND_ROWS * sum_type.itemsize
            self.launch_kernel(kernels, "integrate_band", image_count * bands, _THREADS, shared_bytes, params)

    def _split_components(self, image: Array, out: Array) -> list[tuple[Array, Array, np.dtype]]:
        """Return (real pixels, output, sum type) for each component. Integer sums are unsigned, to wrap."""
        type_code = self.dtype(out).kind
        parts = [(image.real, out.real), (image.imag, out.imag)] if type_code == "c" else [(image, out)]
        return [
            (self._to_kernel_input(pixels), sums, _F64 if type_code in "fc" else _U64)
            for pixels, sums in parts
        ]

    def _to_kernel_input(self, array: Array) -> Array:
        """Return `array`, or a copy if it is float16 or its strides do not fit a `Stack`."""
        dtype = self.dtype(array)
        if dtype == np.float16:
            return self.copy_array(array, _F32)
        return array if _has_32_bit_strides(self.get_strides(array)) else self.copy_array(array, dtype)

    def _to_stack(self, array: Array) -> Stack:
        image, row, col = self.get_strides(array)
        return self.get_address(array), image, row, col

    def _allocate_bits(self, image: Array) -> Array:
        image_count, height, width = image.shape
        return self.empty((image_count, height, -(-width // 32)), _WORD)

    def _run_tiles(self, tiling: plans.Tiling, image: Array, fields: Fields) -> None:
        image_count, height, width = image.shape
        blocks = tiles = image_count * -(-height // tiling.rows) * -(-width // tiling.cols)
        fields |= {"pixels": self._to_stack(image), "height": height, "width": width, "tiles": tiles}
        if tiling.spills:
            blocks = min(tiles, _SPILL_BLOCKS, max(_SPILL_BYTES // tiling.scratch_bytes, 1))
            spill = self.empty((blocks, tiling.scratch_bytes), _U8)
            fields["spill"] = self.get_address(spill)
        shared_bytes = 0 if tiling.spills else tiling.scratch_bytes
        self.launch_kernel(
            tiling.program,
            tiling.name,
            blocks,
            tiling.threads,
            shared_bytes,
            tiling.program.pack_params(fields),
        )

    def _run_tasks(
        self, kernels: Program, name: str, out: Array, tasks_per_image: int, fields: Fields
    ) -> None:
        image_count, height, width = out.shape
        fields |= {"tasks": image_count * tasks_per_image, "height": height, "width": width}
        self.launch_kernel(
            kernels,
            name,
            -(-image_count * tasks_per_image // _THREADS),
            _THREADS,
            0,
            kernels.pack_params(fields),
        )

    def _apply_steps(self, bits: Array, steps: footprints.Steps, valid: Array, out: Array) -> None:
        """Apply `steps` to `bits` and unpack into `out`. Trailing cross steps are fused with unpacking."""
        crosses, erodes = plans.count_trailing_crosses(steps)
        kernels, (_, height, width) = _build_bits_program(_U8, crosses), out.shape
        for step in steps[: len(steps) - crosses]:
            target, (runs,) = self._allocate_bits(out), self.get_table_addresses(step.runs, _build_run_table)
            fields: Fields = {
                "source": self.get_address(bits),
                "target": self.get_address(target),
                "erodes": step.erodes,
            }
            self._run_tasks(
                kernels,
                "apply_footprint",
                out,
                height * bits.shape[2],
                fields | {"runs": runs, "run_count": len(step.runs)},
            )
            bits = target
        unpack_fields: Fields = {
            "source": self.get_address(bits),
            "bytes": self._to_stack(out),
            "erodes": erodes,
        }
        unpack_fields["valid"] = 0 if valid is None else self.get_address(valid)
        self._run_tasks(
            kernels, "unpack_bits", out, -(-height // plans.PATCH_ROWS) * -(-width // 16), unpack_fields
        )


def _has_32_bit_strides(strides: tuple[int, ...]) -> bool:
    return abs(strides[1]) < 2**31 and abs(strides[2]) < 2**31


@functools.lru_cache(maxsize=256)
def _plan_sliding_window(
    job: Cfar,
    pixel_type: np.dtype,
    stack_shape: tuple[int, int, int],
    strides: plans.Strides,
    mask_strides: plans.Strides | None,
    aligned: bool,
    gpu: plans.Gpu,
) -> tuple[sliding_window.SlidingWindowPlan, int, plans.Strides, tuple[float, ...]] | None:
    """Return the plan, its block count, the output strides, and the scalar fields of `Params`."""
    if not _has_32_bit_strides(strides) or (mask_strides and not _has_32_bit_strides(mask_strides)):
        return None
    plan = sliding_window.plan_launch(job, pixel_type, stack_shape, strides, mask_strides, aligned, gpu)
    if plan is None:
        return None
    image_count, height, width = stack_shape
    scalars = (
        job.pixel_format.nodata or 0.0,
        height,
        width,
        plan.band_rows,
        plan.bands,
        plan.strips,
        plan.halo,
    )
    return plan, image_count * plan.bands * plan.strips, (height * width, width, 1), scalars


@functools.cache
def _build_bits_program(pixel_type: np.dtype, crosses: int) -> Program:
    return build_program(
        ("crosses", "bits"), PIXEL=_U8 if pixel_type.itemsize == 1 else pixel_type, CROSSES=crosses
    )


def _build_rule_tables(rule: Rule) -> list[np.ndarray]:
    with np.errstate(over="ignore"):
        return [rule.table, rule.table.astype(np.float32), rule.node, rule.grid]


def _build_run_table(runs: tuple[footprints.Run, ...]) -> list[np.ndarray]:
    return [np.array(runs, np.int32)]
