"""Fixed-width vectors for Numba kernels.

LLVM's loop vectoriser cannot form prefix sums or pack comparisons into bits, so the kernels use
vectors directly. These are portable LLVM vectors: they become AVX-512, AVX2 or NEON code as the CPU
allows. Python's operators work on them lane by lane, and a scalar operand takes the vector's type.

Loads and stores take a 1-D array with unit stride, and check no bounds.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from llvmlite import binding, ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
"""The default lane count of a vector."""

# Numba targets the host CPU, unless `NUMBA_CPU_FEATURES` overrides its features.
_FEATURES = getattr(config, "CPU_FEATURES", None)
_AVX512 = "+avx512bw" in (binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES)

WORDS = 16 if _AVX512 else 8
"""The number of 32-bit words in a vector register of the target CPU."""

BLOCK = 4 * WORDS
"""The number of bytes in a vector register."""

ROUNDING_BIAS = 1.5 * 2**52
"""Adding this to a float64 leaves the nearest integer in its low bits."""

_I32 = ir.IntType(32)

Definition = tuple[Signature, Callable[..., ir.Value]]
"""The signature of an intrinsic, and its code generator."""

Intrinsic = Callable[..., Any]

type Typed = Vector | types.Array | types.NumberClass
"""Any Numba type that has a `dtype`."""

# Callers omit an intrinsic's first argument, which Numba's type stubs do not express.
intrinsic: Callable[[Callable[..., Definition]], Intrinsic] = extending.intrinsic


class Lanes(Protocol):
    """The static type of a vector of numbers or booleans in kernel code. `Vector` is its Numba type."""

    def __add__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __radd__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __sub__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __rsub__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __mul__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __rmul__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __truediv__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __rtruediv__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __and__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __or__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __xor__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __lshift__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __rshift__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __lt__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __le__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __gt__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __ge__(self, if_false: "Lanes | float") -> "Lanes": ...
    def __eq__(self, if_false: "Lanes | float") -> "Lanes": ...  # type: ignore[override]
    def __ne__(self, if_false: "Lanes | float") -> "Lanes": ...  # type: ignore[override]


class Vector(types.Type):
    """The Numba type of `lanes` numbers or booleans."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")

    @property
    def llvm(self) -> ir.VectorType:
        if isinstance(self.dtype, types.Float):
            return ir.VectorType(ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)
        return ir.VectorType(ir.IntType(getattr(self.dtype, "bitwidth", 1)), self.lanes)

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, types.Float)

    @property
    def mask(self) -> "Vector":
        return Vector(types.boolean, self.lanes)

    @property
    def suffix(self) -> str:
        """This type in the name of an LLVM intrinsic."""
        return f"v{self.lanes}{'f' if self.is_float else 'i'}{self.dtype.bitwidth}"


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


class _Emitter:
    """An IR builder with the operations that all intrinsics share."""

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        self.context, self.ir, self.types, self.args = context, builder, signature.args, args

    def get_scalar(self, index: int, dtype: types.Type = types.intp) -> ir.Value:
        return self.context.cast(self.ir, self.args[index], self.types[index], dtype)

    def get_vector(self, index: int, like: Vector) -> ir.Value:
        if isinstance(self.types[index], Vector):
            return self.args[index]
        first = self.ir.insert_element(like.llvm(ir.Undefined), self.get_scalar(index, like.dtype), _I32(0))
        return self.shuffle_lanes(first, first, [0] * like.lanes)

    def shuffle_lanes(self, first: ir.Value, second: ir.Value, order: list[int]) -> ir.Value:
        return self.ir.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(order))

    def get_address(self, offset: ir.Value, pointee: ir.Type) -> ir.Value:
        """Return a pointer to element `offset` of the first argument, an array."""
        data = self.context.make_array(self.types[0])(self.context, self.ir, self.args[0]).data
        return self.ir.bitcast(self.ir.gep(data, [offset]), pointee.as_pointer())

    def call_intrinsic(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(result, [arg.type for arg in args])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, function_type, name), args)

    def copy_elements(self, target: ir.Value, source: ir.Value, count: ir.Value, vector: Vector) -> None:
        cgutils.raw_memcpy(self.ir, target, source, count, vector.dtype.bitwidth // 8)

    def build_prefix_mask(self, count: ir.Value, lanes: int) -> ir.Value:
        """The mask of lanes below `count`, which is in [0, lanes)."""
        one = count.type(1)
        bits = self.ir.sub(self.ir.shl(one, count), one)
        return self.ir.bitcast(self.ir.trunc(bits, ir.IntType(lanes)), Vector(types.boolean, lanes).llvm)


def _define_intrinsic(
    result: types.Type, arguments: tuple[types.Type, ...], emit_ir: Callable[[_Emitter], ir.Value]
) -> Definition:
    def generate_code(*call: Any) -> ir.Value:
        emitter = _Emitter(*call)
        value = emit_ir(emitter)
        return emitter.context.get_dummy_value() if result is types.none else value

    return result(*arguments), generate_code


def _find_vector_type(*operands: Any) -> Any:
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _register_operator(
    functions: tuple[Any, ...], emit_ir: Callable[..., Any], is_comparison: bool = False
) -> None:
    def infer_result_type(left: types.Type, right: types.Type) -> Any:
        vector = _find_vector_type(left, right)
        return vector.mask if vector is not None and is_comparison else vector

    def lower_operator(*call: Any) -> ir.Value:
        e = _Emitter(*call)
        vector = _find_vector_type(*e.types)
        return emit_ir(e.ir, vector, e.get_vector(0, vector), e.get_vector(1, vector))

    for function in functions:
        type_callable(function)(lambda context: infer_result_type)
        for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *pair)(lower_operator)


def _register_arithmetic(name: str, integer_instruction: str, float_instruction: str = "") -> None:
    functions = (getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"))
    _register_operator(
        functions,
        lambda b, vector, x, y: getattr(b, float_instruction if vector.is_float else integer_instruction)(
            x, y
        ),
    )


def _register_comparison(function: Any, symbol: str) -> None:
    def emit_ir(b: ir.IRBuilder, vector: Vector, x: ir.Value, y: ir.Value) -> ir.Value:
        if vector.is_float:
            return (b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered)(symbol, x, y)
        return (b.icmp_signed if vector.dtype.signed else b.icmp_unsigned)(symbol, x, y)

    _register_operator((function,), emit_ir, is_comparison=True)


_register_arithmetic("add", "add", "fadd")
_register_arithmetic("sub", "sub", "fsub")
_register_arithmetic("mul", "mul", "fmul")
_register_arithmetic("truediv", "", "fdiv")
_register_arithmetic("and", "and_")
_register_arithmetic("or", "or_")
_register_arithmetic("xor", "xor")
_register_arithmetic("lshift", "shl")
_register_arithmetic("rshift", "lshr")
_register_comparison(operator.lt, "<")
_register_comparison(operator.le, "<=")
_register_comparison(operator.gt, ">")
_register_comparison(operator.ge, ">=")
_register_comparison(operator.eq, "==")
_register_comparison(operator.ne, "!=")


def _define_loads(lanes: int) -> tuple[Intrinsic, Intrinsic, Intrinsic]:
    @intrinsic
    def load(_: object, row: types.Array, x: types.Integer) -> Definition:
        """``row[x : x + lanes]``."""
        vector = Vector(row.dtype, lanes)
        return _define_intrinsic(
            vector, (row, x), lambda e: e.ir.load(e.get_address(e.get_scalar(1), vector.llvm), align=1)
        )

    @intrinsic
    def load_within(_: object, row: types.Array, x: types.Integer, stop: types.Integer) -> Definition:
        """As `load`, but lanes from `stop` on are zero and their memory is not touched."""
        vector = Vector(row.dtype, lanes)

        def emit_ir(e: _Emitter) -> ir.Value:
            pointer = e.get_address(e.get_scalar(1), vector.llvm)
            remaining = e.ir.sub(e.get_scalar(2), e.get_scalar(1))
            slot = cgutils.alloca_once(e.ir, vector.llvm)
            with e.ir.if_else(e.ir.icmp_signed(">=", remaining, remaining.type(lanes)), likely=True) as (
                full,
                partial,
            ):
                with full:
                    e.ir.store(e.ir.load(pointer, align=1), slot)
                with partial:
                    if _AVX512:  # has byte-granular masked loads; elsewhere a copy is faster
                        arguments = pointer, _I32(1), e.build_prefix_mask(remaining, lanes), vector.llvm(None)
                        name = f"llvm.masked.load.{vector.suffix}.p0"
                        e.ir.store(e.call_intrinsic(name, vector.llvm, *arguments), slot)
                    else:
                        padded = cgutils.alloca_once_value(e.ir, vector.llvm(None))
                        e.copy_elements(padded, pointer, remaining, vector)
                        e.ir.store(e.ir.load(padded), slot)
            return e.ir.load(slot)

        return _define_intrinsic(vector, (row, x, stop), emit_ir)

    @intrinsic
    def load_bits(_: object, row: types.Array, x: types.Integer) -> Definition:
        """The mask in bits ``x : x + lanes`` of a row of bytes; `x` is a multiple of 8."""
        mask = Vector(types.boolean, lanes)

        def emit_ir(e: _Emitter) -> ir.Value:
            pointer = e.get_address(e.ir.ashr(e.get_scalar(1), ir.IntType(64)(3)), ir.IntType(lanes))
            return e.ir.bitcast(e.ir.load(pointer, align=1), mask.llvm)

        return _define_intrinsic(mask, (row, x), emit_ir)

    return load, load_within, load_bits


load, load_within, load_bits = _define_loads(LANES)
load_words, load_words_within, _ = _define_loads(WORDS)
load_half_block, _, _ = _define_loads(BLOCK // 2)
load_block, load_block_within, load_block_bits = _define_loads(BLOCK)


@intrinsic
def store(_: object, row: types.Array, x: types.Integer, value: Vector) -> Definition:
    """``row[x : x + lanes] = value``."""
    assert value.dtype == row.dtype
    return _define_intrinsic(
        types.none,
        (row, x, value),
        lambda e: e.ir.store(e.args[2], e.get_address(e.get_scalar(1), value.llvm), align=1),
    )


@intrinsic
def store_within(
    _: object, row: types.Array, x: types.Integer, value: Vector, stop: types.Integer
) -> Definition:
    """As `store`, but nothing from `stop` on is written."""
    assert value.dtype == row.dtype

    def emit_ir(e: _Emitter) -> None:
        pointer = e.get_address(e.get_scalar(1), value.llvm)
        remaining = e.ir.sub(e.get_scalar(3), e.get_scalar(1))
        with e.ir.if_else(e.ir.icmp_signed(">=", remaining, remaining.type(value.lanes)), likely=True) as (
            full,
            partial,
        ):
            with full:
                e.ir.store(e.args[2], pointer, align=1)
            with partial:
                if _AVX512:
                    arguments = e.args[2], pointer, _I32(1), e.build_prefix_mask(remaining, value.lanes)
                    e.call_intrinsic(f"llvm.masked.store.{value.suffix}.p0", ir.VoidType(), *arguments)
                else:
                    e.copy_elements(pointer, cgutils.alloca_once_value(e.ir, e.args[2]), remaining, value)

    return _define_intrinsic(types.none, (row, x, value, stop), emit_ir)


@intrinsic
def store_bits(_: object, row: types.Array, x: types.Integer, mask: Vector) -> Definition:
    """Write a mask to bits ``x : x + lanes`` of a row of bytes; `x` is a multiple of 8."""

    def emit_ir(e: _Emitter) -> None:
        word = ir.IntType(mask.lanes)
        pointer = e.get_address(e.ir.ashr(e.get_scalar(1), ir.IntType(64)(3)), word)
        e.ir.store(e.ir.bitcast(e.args[2], word), pointer, align=1)

    return _define_intrinsic(types.none, (row, x, mask), emit_ir)


@intrinsic
def gather(_: object, table: types.Array, index: Vector) -> Definition:
    """``table[index]`` for each lane."""
    vector = Vector(table.dtype, index.lanes)

    def emit_ir(e: _Emitter) -> ir.Value:
        value = vector.llvm(None)
        for lane in map(_I32, range(index.lanes)):
            pointer = e.get_address(e.ir.extract_element(e.args[1], lane), vector.llvm.element)
            value = e.ir.insert_element(value, e.ir.load(pointer), lane)
        return value

    return _define_intrinsic(vector, (table, index), emit_ir)


@intrinsic
def cast(_: object, value: Vector, like: Typed) -> Definition:
    """Convert a vector, or broadcast a scalar, to the dtype of `like`: a NumPy type, array or vector."""
    vector = Vector(like.dtype, getattr(value, "lanes", getattr(like, "lanes", LANES)))

    def emit_ir(e: _Emitter) -> ir.Value:
        if not isinstance(value, Vector) or value.llvm == vector.llvm:
            return e.get_vector(0, vector)
        signed = getattr(value.dtype, "signed", False)
        widens = getattr(value.dtype, "bitwidth", 1) < vector.dtype.bitwidth
        if value.is_float:
            name = ("fpext" if widens else "fptrunc") if vector.is_float else "fptosi"
        elif vector.is_float:
            name = "sitofp" if signed else "uitofp"
        else:
            name = ("sext" if signed else "zext") if widens else "trunc"
        return getattr(e.ir, name)(e.args[0], vector.llvm)

    return _define_intrinsic(vector, (value, like), emit_ir)


@intrinsic
def reinterpret(_: object, value: Vector, like: Typed) -> Definition:
    """Bit-cast `value` to the dtype of `like`, keeping the total bit width."""
    vector = Vector(like.dtype, value.lanes * value.dtype.bitwidth // like.dtype.bitwidth)  # type: ignore[union-attr]
    return _define_intrinsic(vector, (value, like), lambda e: e.ir.bitcast(e.args[0], vector.llvm))


@intrinsic
def where(_: object, mask: Vector, if_true: types.Type, if_false: types.Type) -> Definition:
    """Select `if_true` in the lanes where `mask` is set, else `if_false`."""
    vector = _find_vector_type(if_true, if_false)
    return _define_intrinsic(
        vector,
        (mask, if_true, if_false),
        lambda e: e.ir.select(e.args[0], e.get_vector(1, vector), e.get_vector(2, vector)),
    )


@intrinsic
def is_any_lane_set(_: object, mask: Vector) -> Definition:
    """Whether any lane of a mask is set."""
    word = ir.IntType(mask.lanes)
    return _define_intrinsic(
        types.boolean, (mask,), lambda e: e.ir.icmp_unsigned("!=", e.ir.bitcast(e.args[0], word), word(0))
    )


@intrinsic
def to_bits(_: object, mask: Vector) -> Definition:
    """A mask as the low bits of one integer."""
    word = ir.IntType(mask.lanes)
    return _define_intrinsic(
        types.int64, (mask,), lambda e: e.ir.zext(e.ir.bitcast(e.args[0], word), ir.IntType(64))
    )


@intrinsic
def count_trailing_zeros(_: object, word: types.Integer) -> Definition:
    """Return the index of the lowest set bit of `word`, which must not be 0."""
    return _define_intrinsic(word, (word,), lambda e: e.ir.cttz(e.args[0], ir.IntType(1)(1)))


@intrinsic
def expect_false(_: object, condition: types.Type) -> Definition:
    """Return `condition` with the hint that it is unlikely, which moves its branch out of the loop."""
    return _define_intrinsic(
        condition,
        (condition,),
        lambda e: e.call_intrinsic("llvm.expect.i1", ir.IntType(1), e.args[0], ir.IntType(1)(0)),
    )


def _define_deinterleave(vector_count: int) -> Intrinsic:
    @intrinsic
    def deinterleave_lanes(_: object, value: Vector) -> Definition:
        """Deinterleave `value` into `vector_count` vectors."""
        result = types.UniTuple(Vector(value.dtype, value.lanes // vector_count), vector_count)

        def emit_ir(e: _Emitter) -> ir.Value:
            orders = [list(range(first, value.lanes, vector_count)) for first in range(vector_count)]
            return e.context.make_tuple(
                e.ir, result, [e.shuffle_lanes(e.args[0], e.args[0], order) for order in orders]
            )

        return _define_intrinsic(result, (value,), emit_ir)

    return deinterleave_lanes


deinterleave_by_2, deinterleave_by_4 = _define_deinterleave(2), _define_deinterleave(4)


def _define_lane_shift(lanes: int) -> Intrinsic:
    @intrinsic
    def shift_lanes(_: object, previous: Vector, value: Vector) -> Definition:
        """Shift `value` up by `lanes` lanes, shifting in the last lanes of `previous`."""
        order = list(range(value.lanes - lanes, 2 * value.lanes - lanes))
        return _define_intrinsic(
            value, (previous, value), lambda e: e.shuffle_lanes(e.args[0], e.args[1], order)
        )

    return shift_lanes


shift_lanes_by_1, shift_lanes_by_2, shift_lanes_by_4, shift_lanes_by_8 = map(_define_lane_shift, (1, 2, 4, 8))


@intrinsic
def extract_first_lane(_: object, value: Vector) -> Definition:
    """Lane 0 as a scalar."""
    return _define_intrinsic(value.dtype, (value,), lambda e: e.ir.extract_element(e.args[0], _I32(0)))


def _define_prefix_sums(channels: int) -> tuple[Intrinsic, Intrinsic]:
    @intrinsic
    def compute_prefix_sum(_: object, value: Vector) -> Definition:
        """The inclusive prefix sum across the lanes of each channel."""

        def emit_ir(e: _Emitter) -> ir.Value:
            total, step = e.args[0], channels
            while step < value.lanes:
                order = [value.lanes + i - step for i in range(value.lanes)]
                shifted = e.shuffle_lanes(value.llvm(None), total, order)
                total = (e.ir.fadd if value.is_float else e.ir.add)(total, shifted)
                step *= 2
            return total

        return _define_intrinsic(value, (value,), emit_ir)

    @intrinsic
    def broadcast_last_lane(_: object, value: Vector) -> Definition:
        """Broadcast each channel's last lane to all lanes of that channel."""
        order = [value.lanes - channels + i % channels for i in range(value.lanes)]
        return _define_intrinsic(value, (value,), lambda e: e.shuffle_lanes(e.args[0], e.args[0], order))

    return compute_prefix_sum, broadcast_last_lane


compute_prefix_sum, broadcast_last_lane = _define_prefix_sums(1)
compute_pair_prefix_sum, broadcast_last_pair = _define_prefix_sums(2)


@intrinsic
def transpose_block(_: object, source: types.Array, target: types.Array) -> Definition:
    """``target[:LANES, :LANES] = source[:LANES, :LANES].T``."""
    pointer, half = Vector(source.dtype, LANES).llvm.as_pointer(), LANES // 2

    def emit_ir(e: _Emitter) -> None:
        def get_row_pointers(index: int) -> list[Any]:
            array = e.context.make_array(e.types[index])(e.context, e.ir, e.args[index])
            pitch = e.ir.extract_value(array.strides, 0)
            offsets = (e.ir.mul(pitch, pitch.type(row)) for row in range(LANES))
            return [cgutils.pointer_add(e.ir, array.data, offset, pointer) for offset in offsets]

        # Interleaving the upper and lower halves' rows log2(LANES) times transposes the block.
        interleavings = [[first + i // 2 + i % 2 * LANES for i in range(LANES)] for first in (0, half)]
        block = [e.ir.load(row, align=1) for row in get_row_pointers(0)]
        for _ in range(half.bit_length()):
            block = [
                e.shuffle_lanes(block[i], block[i + half], order)
                for i in range(half)
                for order in interleavings
            ]
        for value, row in zip(block, get_row_pointers(1), strict=True):
            e.ir.store(value, row, align=1)

    return _define_intrinsic(types.none, (source, target), emit_ir)


@intrinsic
def sqrt(_: object, value: Vector) -> Definition:
    """The correctly rounded square root."""
    return _define_intrinsic(
        value, (value,), lambda e: e.call_intrinsic(f"llvm.sqrt.{value.suffix}", value.llvm, e.args[0])
    )


@intrinsic
def is_float(_: object, value: Vector) -> Definition:
    """Whether `value` has a floating-point dtype; a compile-time constant."""
    return _define_intrinsic(types.boolean, (value,), lambda e: ir.IntType(1)(value.is_float))


@intrinsic
def make_float_zeros(_: object, like: Typed) -> Definition:
    """Zeros in float64 if `like` holds float64, else in float32."""
    vector = Vector(types.float64 if like.dtype == types.float64 else types.float32, LANES)
    return _define_intrinsic(vector, (like,), lambda e: vector.llvm(None))


@intrinsic
def prefetch(_: object, row: types.Array, x: types.Integer) -> Definition:
    """Prefetch ``row[x]`` into the cache."""

    def emit_ir(e: _Emitter) -> None:
        e.call_intrinsic(
            "llvm.prefetch.p0",
            ir.VoidType(),
            e.get_address(e.get_scalar(1), ir.IntType(8)),
            _I32(0),
            _I32(2),
            _I32(1),
        )

    return _define_intrinsic(types.none, (row, x), emit_ir)


@intrinsic
def reduce_max(_: object, value: Vector) -> Definition:
    """Return the maximum lane of a floating-point vector."""
    name = f"llvm.vector.reduce.fmax.{value.suffix}"
    return _define_intrinsic(
        value.dtype, (value,), lambda e: e.call_intrinsic(name, value.llvm.element, e.args[0])
    )


@intrinsic
def multiply_add(_: object, first: Vector, second: types.Type, addend: types.Type) -> Definition:
    """``first * second + addend``, fused where the CPU can."""

    def emit_ir(e: _Emitter) -> ir.Value:
        return e.call_intrinsic(
            f"llvm.fmuladd.{first.suffix}", first.llvm, *(e.get_vector(index, first) for index in range(3))
        )

    return _define_intrinsic(first, (first, second, addend), emit_ir)
