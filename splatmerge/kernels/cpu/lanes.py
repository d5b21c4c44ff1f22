"""Numba types for sixteen numbers that are computed on at once, one in each "lane".

    Lanes   sixteen float32, with + − * / and comparisons. A plain number counts as the same in every lane
    Mask    the sixteen results of a comparison, with & | ~
    Vec3    three Lanes, `x`, `y` and `z`, with elementwise arithmetic

LLVM maps them to the widest registers that the processor has. Kernels use them in place of loops that the
compiler may or may not vectorise. Nothing here can be called from plain Python.
"""

import operator
from collections.abc import Callable
from itertools import product
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import (
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
    type_callable,
)

WIDTH = 16

intrinsic: Any = extending.intrinsic  # callers leave out the first argument, which its annotations miss

# For annotations. A Batch points to the WIDTH int64 rows that the lanes stand for.
Lanes: TypeAlias = Any
Mask: TypeAlias = Any
Vec3: TypeAlias = Any
Batch: TypeAlias = Any

_FLOATS, _INTS, _BOOLS = (ir.VectorType(t, WIDTH) for t in (ir.FloatType(), ir.IntType(32), ir.IntType(1)))
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # of float32


class _LanesType(types.Type):
    pass


class _MaskType(types.Type):
    pass


class _Vec3Type(types.Type):
    pass


_lanes, _mask, _vec3 = _LanesType("Lanes"), _MaskType("Mask"), _Vec3Type("Vec3")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
register_model(_MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BOOLS))
register_model(_Vec3Type)(
    lambda manager, kind: models.StructModel(manager, kind, [(a, _lanes) for a in "xyz"])
)
for _axis in "xyz":
    make_attribute_wrapper(_Vec3Type, _axis, _axis)


def _call(builder: Any, name: str, result: ir.Type, *values: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values, **flags)


def _spread(builder: Any, value: Any) -> Any:
    """One LLVM scalar in every lane."""
    blank = ir.VectorType(value.type, WIDTH)(ir.Undefined)
    return builder.shuffle_vector(
        builder.insert_element(blank, value, cgutils.int32_t(0)), blank, _INTS(None)
    )


def _component(context: Any, builder: Any, kind: Any, value: Any, axis: int) -> Any:
    """An operand as an LLVM vector: one `axis` of a Vec3, or a number in every lane."""
    if kind == _vec3:
        return builder.extract_value(value, axis)
    if kind in (_lanes, _mask):
        return value
    return _spread(builder, context.cast(builder, value, kind, types.float32))


def _elementwise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """The code generator that applies `emit(builder, *vectors)` once, or to each axis of a Vec3."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def along(axis: int) -> Any:
            operands = zip(signature.args, values, strict=True)
            return emit(builder, *(_component(context, builder, *operand, axis) for operand in operands))

        if signature.return_type == _vec3:
            return cgutils.make_anonymous_struct(builder, [along(axis) for axis in range(3)])
        return along(0)

    return generate


def _widest(*kinds: Any) -> Any:
    return _vec3 if _vec3 in kinds else _lanes


def _define(function: Any, emit: Callable[..., Any], *operands: tuple[type, ...], result: Any = None) -> None:
    """Give one of Python's operators a meaning for these classes of operands, unless all are numbers."""

    def typed(*kinds: Any) -> Any:
        if all(map(isinstance, kinds, operands)) and any(kind in (_lanes, _mask, _vec3) for kind in kinds):
            return result or _widest(*kinds)
        return None

    type_callable(function)(
        lambda _: (lambda a: typed(a)) if len(operands) == 1 else lambda a, b: typed(a, b)
    )
    for classes in product(*operands):
        if set(classes) != {types.Number}:
            lower_builtin(function, *classes)(_elementwise(emit))


def _define_operators() -> None:
    flat, masks = (_LanesType, types.Number), (_MaskType,)
    for name, instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
        for function in (getattr(operator, name), getattr(operator, "i" + name)):
            _define(
                function,  # "contract" lets a product and a sum become one instruction
                lambda builder, a, b, op=instruction: getattr(builder, op)(a, b, flags=("contract",)),
                *[(_Vec3Type, *flat)] * 2,
            )
    for name, sign in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "==")):
        compare = lambda builder, a, b, sign=sign: builder.fcmp_ordered(sign, a, b)  # noqa: E731
        _define(getattr(operator, name), compare, flat, flat, result=_mask)
    _define(operator.neg, ir.IRBuilder.fneg, (_LanesType, _Vec3Type))
    _define(abs, lambda builder, a: _call(builder, "llvm.fabs.v16f32", _FLOATS, a), (_LanesType, _Vec3Type))
    _define(operator.and_, ir.IRBuilder.and_, masks, masks, result=_mask)
    _define(operator.or_, ir.IRBuilder.or_, masks, masks, result=_mask)
    _define(operator.invert, lambda builder, a: builder.xor(a, _BOOLS([1] * WIDTH)), masks, result=_mask)


_define_operators()


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a: (_widest(a)(a), _elementwise(emit)))


def _picking(sign: str) -> Any:
    emit = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(sign, b, a), b, a))
    return intrinsic(lambda typing, a, b: (_widest(a, b)(a, b), emit))


def _power_of_two(builder: Any, whole: Any) -> Any:
    """Adding 2²³ leaves a whole number in the mantissa's low bits, which then move to the exponent's."""
    biased = builder.fadd(whole, _FLOATS([2.0**_MANTISSA_BITS + _EXPONENT_BIAS] * WIDTH))
    return builder.bitcast(
        builder.shl(builder.bitcast(biased, _INTS), _INTS([_MANTISSA_BITS] * WIDTH)), _FLOATS
    )


def _exponent(builder: Any, positive: Any) -> Any:
    biased = builder.lshr(builder.bitcast(positive, _INTS), _INTS([_MANTISSA_BITS] * WIDTH))
    return builder.sitofp(builder.sub(biased, _INTS([_EXPONENT_BIAS] * WIDTH)), _FLOATS)


lanes = _unary(lambda builder, a: a)  # a number in every lane
sqrt = _unary(lambda builder, a: _call(builder, "llvm.sqrt.v16f32", _FLOATS, a))
floor = _unary(lambda builder, a: _call(builder, "llvm.floor.v16f32", _FLOATS, a))
ceil = _unary(lambda builder, a: _call(builder, "llvm.ceil.v16f32", _FLOATS, a))
power_of_two = _unary(_power_of_two)  # of whole numbers from −126 to 127
exponent = _unary(_exponent)  # ⌊log₂⌋ of positive numbers
minimum, maximum = _picking("<"), _picking(">")  # a NaN in the first argument is kept


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    return _widest(chosen, other)(mask, chosen, other), _elementwise(ir.IRBuilder.select)


@intrinsic
def vec3(typing: Any, x: Any, y: Any, z: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = zip(signature.args, values, strict=True)
        return cgutils.make_anonymous_struct(builder, [_component(context, builder, *o, 0) for o in operands])

    return _vec3(x, y, z), generate


@intrinsic
def lane_numbers(typing: Any) -> Any:
    """0, 1, ... 15."""
    return _lanes(), lambda *_: _FLOATS([float(number) for number in range(WIDTH)])


@intrinsic
def bits(typing: Any, mask: Any) -> Any:
    """An integer with a bit for each lane that is true, the first lane's being the lowest."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(WIDTH)), ir.IntType(64))

    return types.int64(mask), generate


@intrinsic
def lowest_bit(typing: Any, number: Any) -> Any:
    """The place of the lowest bit that is set. There must be one."""
    return number(number), lambda context, builder, _, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """The sum over the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = ir.FloatType()(-0.0)
        return _call(
            builder, "llvm.vector.reduce.fadd.v16f32", zero.type, zero, *values, fastmath=("reassoc",)
        )

    return types.float32(value), generate


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, like: Any, count: Any) -> Any:
    """A pointer to room for a constant `count` of values such as `like`, until the caller returns."""
    kind = types.unliteral(like)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(kind), size=count.literal_value)

    return (types.CPointer(kind)(like, count), generate) if isinstance(count, types.IntegerLiteral) else None


def _address(context: Any, builder: Any, kind: Any, array: Any, row: Any, column: Any) -> Any:
    """Of a value in a C-contiguous array. `column` counts through all the axes after the first."""
    assert kind.layout == "C"
    view = context.make_array(kind)(context, builder, array)
    for size in cgutils.unpack_tuple(builder, view.shape)[1:]:
        row = builder.mul(row, size)
    return builder.gep(view.data, [builder.add(row, column)])


def _vector_at(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.bitcast(_address(context, builder, signature.args[0], *values[:3]), _FLOATS.as_pointer())


@intrinsic
def load(typing: Any, array: Any, row: Any, column: Any) -> Any:
    """Sixteen consecutive values of a float32 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_vector_at(context, builder, signature, values), align=4, typ=_FLOATS)

    return _lanes(array, types.intp, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _vector_at(context, builder, signature, values), align=4)

    return types.void(array, types.intp, types.intp, value), generate


def _if_all(builder: Any, mask: Any) -> Any:
    """Branches on a full mask, as many processors take a masked load or store one lane at a time."""
    every = ir.IntType(WIDTH)
    return builder.if_else(builder.icmp_unsigned("==", builder.bitcast(mask, every), every(-1)), likely=True)


@intrinsic
def load_some(typing: Any, array: Any, row: Any, column: Any, mask: Any) -> Any:
    """As `load`, but the other lanes get zeros, and may lie beyond the array's end."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place, result = _vector_at(context, builder, signature, values), cgutils.alloca_once(builder, _FLOATS)
        with _if_all(builder, values[3]) as (full, partial):
            with full:
                builder.store(builder.load(place, align=4, typ=_FLOATS), result)
            with partial:
                arguments = place, cgutils.int32_t(4), values[3], _FLOATS(None)
                builder.store(_call(builder, "llvm.masked.load.v16f32.p0", _FLOATS, *arguments), result)
        return builder.load(result)

    return _lanes(array, types.intp, types.intp, mask), generate


@intrinsic
def store_some(typing: Any, array: Any, row: Any, column: Any, mask: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = _vector_at(context, builder, signature, values)
        with _if_all(builder, values[3]) as (full, partial):
            with full:
                builder.store(values[4], place, align=4)
            with partial:
                arguments = values[4], place, cgutils.int32_t(4), values[3]
                _call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *arguments)

    return types.void(array, types.intp, types.intp, mask, value), generate


@intrinsic
def prefetch(typing: Any, array: Any, row: Any) -> Any:
    """Start to bring a row into the cache."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature.args[0], values[0], values[1], cgutils.intp_t(0))
        reading, keeping, data = map(cgutils.int32_t, (0, 3, 1))
        address = builder.bitcast(address, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, reading, keeping, data)

    return types.void(array, types.intp), generate


def _copy_rows(context: Any, builder: Any, signature: Any, values: Any, held: Any, gathering: bool) -> None:
    """Between Lanes or a Vec3 in memory at `held`, and the rows of a batch. The last lane goes first."""
    (array, batch, column), kind, number = values[:3], signature.args[0], cgutils.intp_t
    axes = 3 if _vec3 in (signature.return_type, *signature.args) else 1
    floats = builder.bitcast(held, ir.FloatType().as_pointer())
    with cgutils.for_range(builder, number(WIDTH)) as loop:
        lane = builder.sub(number(WIDTH - 1), loop.index)
        first = _address(context, builder, kind, array, builder.load(builder.gep(batch, [lane])), column)
        for axis in range(axes):
            ours = builder.gep(floats, [builder.add(lane, number(axis * WIDTH))])
            theirs = builder.gep(first, [number(axis)])
            if gathering:
                builder.store(context.cast(builder, builder.load(theirs), kind.dtype, types.float32), ours)
            else:
                builder.store(context.cast(builder, builder.load(ours), types.float32, kind.dtype), theirs)


def _gathering(result: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        held = cgutils.alloca_once(builder, context.get_data_type(result))
        _copy_rows(context, builder, signature, values, held, gathering=True)
        return builder.load(held)

    return intrinsic(lambda typing, array, batch, column: (result(array, batch, types.intp), generate))


gather = _gathering(_lanes)  # (array, batch, column): that column of the batch's rows
gather3 = _gathering(_vec3)  # likewise, with the next two columns


@intrinsic
def scatter(typing: Any, array: Any, batch: Any, column: Any, value: Any) -> Any:
    """The reverse of `gather` or `gather3`. Of lanes that stand for the same row, the first counts."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        held = cgutils.alloca_once(builder, values[3].type)
        builder.store(values[3], held)
        _copy_rows(context, builder, signature, values, held, gathering=False)

    return types.void(array, batch, types.intp, value), generate


@intrinsic
def lane_of(typing: Any, value: Any, lane: Any) -> Any:
    """The number in one lane."""
    return types.float32(value, types.intp), lambda context, builder, _, values: builder.extract_element(
        *values
    )
