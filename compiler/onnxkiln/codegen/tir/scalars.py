"""Element types, constants and the simplest scalar functions, in TIR."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
from tvm import tirx

from onnxkiln_passes.ir.dtypes import BF16, BOOL, F16, F32, DType
from onnxkiln_passes.ir.expr import Apply, Const

from .. import tir
from . import Tir
from .builder import FunctionBuilder

_NODES = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "rem": tirx.Mod,
    "max": tirx.Max,
    "min": tirx.Min,
    "equal": tirx.EQ,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "and": tirx.BitwiseAnd,
    "or": tirx.BitwiseOr,
    "xor": tirx.BitwiseXor,
    "not": tirx.BitwiseNot,
    "shift_left": tirx.LShift,
    "shift_right": tirx.RShift,
    "select": tirx.Select,
}
_LOGICAL = {"and": tirx.And, "or": tirx.Or, "not": tirx.Not, "xor": tirx.NE}
_INTRINSICS = {
    "abs": "fabs",
    "round": "roundeven",
    "floor": "floor",
    "ceil": "ceil",
    "sqrt": "sqrt",
}


def register_type(dtype: DType) -> str:
    return "bool" if dtype is BOOL else memory_type(dtype)


@cache
def memory_type(dtype: DType) -> str:
    return "uint8" if dtype is BOOL else "uint16" if dtype is F16 else dtype.storage.name


def constant(term: Const) -> Tir:
    scalar = register_type(term.dtype)
    value = np.frombuffer(term.bits, scalar).item()
    return tirx.FloatImm(scalar, value) if term.dtype.kind == "float" else tirx.const(value, scalar)


def operator(name: str, source: DType) -> Tir:
    """The kind of TIR node for a function that has one."""
    return _LOGICAL[name] if source is BOOL and name in _LOGICAL else _NODES[name]


def lower(term: Apply, operands: Sequence[Tir], lanes: int) -> Tir:
    """The operands are variables, all of `lanes` lanes."""
    name, source = term.name, term.operands[-1].dtype
    result = tir.typed(register_type(term.dtype), lanes)
    half = tir.typed("float16", lanes)
    match name:
        case "bitcast":
            return tir.reinterpret(result, *operands)
        case "cast" if source is F16:
            return tirx.Cast(result, tir.reinterpret(half, *operands))
        case "cast" if term.dtype is F16:
            return tir.reinterpret(result, tirx.Cast(half, *operands))
        case "cast":
            return tirx.Cast(result, *operands)
        case "add" | "sub" | "mul" if source.is_integer and source.itemsize >= 4:
            # TVM tells LLVM that these never wrap, even unsigned. At twice the width they do not,
            # and LLVM narrows them again.
            signed, wide = (tir.typed(f"int{n * source.itemsize}", lanes) for n in (8, 16))
            a, b = (tirx.Cast(wide, tir.reinterpret(signed, x)) for x in operands)
            return tir.reinterpret(result, tirx.Cast(signed, _NODES[name](a, b)))
        case "mul" if source.is_float:
            # TVM lets LLVM fuse any product into a sum, which would skip the product's rounding.
            return tir.intrinsic(result, "llvm.arithmetic.fence", tirx.Mul(*operands))
        case "multiply_add":
            return tir.intrinsic(result, "llvm.fmuladd", *operands)
        case "widen_pair":
            pairs = tir.reinterpret(tir.typed("int8", 2 * lanes), *operands)
            return tir.reinterpret(result, tirx.Cast(tir.typed("int16", 2 * lanes), pairs))
        case "add_pairs":
            return tir.reinterpret(result, tirx.Add(*_split(operands, 16)))
    if name in _NODES and not (name == "rem" and source.is_float):
        return operator(name, source)(*operands)
    if name in _INTRINSICS:
        return tir.intrinsic(result, f"llvm.{_INTRINSICS[name]}", *operands)
    function = ("fmod" if name == "rem" else name) + ("f" if source is F32 else "")
    if lanes == 1:
        return tirx.call_pure_extern(result, function, *operands)
    calls = [
        tirx.call_pure_extern(source.name, function, *(tir.shuffle([x], [k]) for x in operands))
        for k in range(lanes)
    ]
    return tir.shuffle(calls, range(lanes))


def call_on_words(
    function: FunctionBuilder, name: str, elements: Sequence[DType], words: Sequence[Tir]
) -> Tir:
    """An LLVM intrinsic that sees these `elements` in the int32 of its result and its operands."""
    lanes = tir.lanes_of(words[0])
    if BF16 in elements:  # TVM crashes on vectors of bfloat16.
        function.import_llvm(_wrapper(name, elements, lanes))
        return tirx.call_pure_extern(tir.typed("int32", lanes), f"words.{name}", *words)
    result, *views = (tir.typed(x.name, 4 // x.itemsize * lanes) for x in elements)
    call = tir.intrinsic(result, name, *map(tir.reinterpret, views, words))
    return tir.reinterpret(tir.typed("int32", lanes), call)


def _wrapper(name: str, elements: Sequence[DType], lanes: int) -> str:
    """The same call as a function in LLVM's text form, which is always inlined."""
    words, kinds = f"<{lanes} x i32>", {F32: f"<{lanes} x float>", BF16: f"<{2 * lanes} x bfloat>"}
    result, *views = (kinds[x] for x in elements)
    parameters = ", ".join(f"{words} %word{k}" for k in range(len(views)))
    arguments = ", ".join(f"{view} %view{k}" for k, view in enumerate(views))
    lines = [
        f"declare {result} @{name}({', '.join(views)})",
        f"define linkonce_odr hidden {words} @words.{name}({parameters}) alwaysinline {{",
        *(f"%view{k} = bitcast {words} %word{k} to {view}" for k, view in enumerate(views)),
        f"%result = call {result} @{name}({arguments})",
        f"%words = bitcast {result} %result to {words}",
        f"ret {words} %words",
        "}",
    ]
    return "\n".join(lines)


def _split(words: Sequence[Tir], bits: int) -> list[Tir]:
    return [
        tir.reinterpret(tir.typed(f"int{bits}", 32 // bits * tir.lanes_of(x)), x) for x in words
    ]
