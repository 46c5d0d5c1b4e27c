"""The AVX-512 and VNNI schedules on AVX2, with their intrinsics written from Intel's definitions.

LLVM splits the wide vectors. QEMU cannot serve here, because it lacks AVX-512.
"""

from dataclasses import replace
from functools import reduce
from operator import add

import pytest
from test_targets import (
    artifact_for,
    check,
    check_rounded,
    every_schedule,
    float_products,
    rounded_artifact_for,
)

from onnxkiln.codegen import instructions
from onnxkiln.codegen.instructions import x86
from onnxkiln.codegen.target import Target
from onnxkiln_passes.ir.dtypes import F32, I32
from onnxkiln_passes.ir.expr import apply
from onnxkiln_runtime import InferenceSession

pytestmark = pytest.mark.long


def signed(word, bits):
    return [(word << 32 - end) >> 32 - bits for end in range(bits, 33, bits)]


def byte_products(left, right):
    return [(left >> 8 * k & 255) * weight for k, weight in enumerate(signed(right, 8))]


def pmaddwd(left, right):
    return reduce(add, (a * b for a, b in zip(signed(left, 16), signed(right, 16))))


def pmaddubsw(left, right):
    a, b, c, d = byte_products(left, right)
    low, high = (apply("min", apply("max", pair, -32768), 32767) for pair in (a + b, c + d))
    return low & 0xFFFF | high << 16


def vpdpbusd(total, left, right):
    return reduce(add, byte_products(left, right), total)


def vdpbf16ps(total, left, right):
    def halves(word):
        return (word & -0x10000).bitcast(F32), (word << 16).bitcast(F32)

    products = (a * b for a, b in zip(halves(left), halves(right)))
    return reduce(add, products, total.bitcast(F32)).bitcast(I32)


EMULATED = {
    "x86.avx512.vpdpwssd.512": lambda total, left, right: total + pmaddwd(left, right),
    "x86.avx512bf16.dpbf16ps.512": vdpbf16ps,
    "x86.avx512.pmaddw.d.512": pmaddwd,
    "x86.avx512.pmaddubs.w.512": pmaddubsw,
    "x86.avx512.vpdpbusd.512": vpdpbusd,
    "x86.avx512.vpdpbusd.256": vpdpbusd,
}


def emulate(monkeypatch, folder, wide, further):
    """Returns a set that gains the names of the intrinsics that are used."""
    used, real = set(), x86.intrinsic

    def intrinsic(name, result, *operands):
        used.add(name)
        if name in EMULATED:
            return EMULATED[name](*(word for word, _ in operands))
        return real(name, result, *operands)

    monkeypatch.setenv("ONNXKILN_CACHE", str(folder / "cache"))
    monkeypatch.setattr(x86, "intrinsic", intrinsic)
    if wide:
        monkeypatch.setattr(Target, "vector_bytes", 64)
        monkeypatch.setattr(Target, "registers", 32)
    anywhere = [replace(each, features=frozenset()) for each in further]
    monkeypatch.setattr(instructions, "INSTRUCTIONS", (*anywhere, *instructions.INSTRUCTIONS))
    return used


@pytest.mark.parametrize(
    ("wide", "vnni", "wanted"),
    [(True, False, "pmaddubs.w.512"), (True, True, "vpdpbusd.512"), (False, True, "vpdpbusd.256")],
)
def test_every_schedule_is_right(wide, vnni, wanted, tmp_path, monkeypatch):
    used = emulate(monkeypatch, tmp_path, wide, x86.VPDPBUSD[:vnni])
    check(InferenceSession(artifact_for("x86-64-v3", tmp_path)).run(None, every_schedule()[1]))
    assert f"x86.avx512.{wanted}" in used


@pytest.mark.parametrize(
    ("wide", "form", "instruction", "wanted"),
    [
        (True, "int16", x86.VPDPWSSD[0], "avx512.vpdpwssd.512"),
        (False, "int8", x86.VPDPBUSD[0], "avx512.vpdpbusd.256"),
        (True, "bfloat16", x86.VDPBF16PS, "avx512bf16.dpbf16ps.512"),
    ],
)
def test_rounded_products_are_right(wide, form, instruction, wanted, tmp_path, monkeypatch):
    used = emulate(monkeypatch, tmp_path, wide, [instruction])
    path = rounded_artifact_for("x86-64-v3", form, tmp_path)
    check_rounded(InferenceSession(path).run(None, float_products()[1]), form)
    assert f"x86.{wanted}" in used
