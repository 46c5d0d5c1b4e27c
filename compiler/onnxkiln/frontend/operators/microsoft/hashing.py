"""Hashes of numbers and strings."""

from __future__ import annotations

from onnxkiln_passes.ir import control, ops
from onnxkiln_passes.ir.dtypes import I32, STRING, U32, U64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_runtime.execution.operators.murmur import murmur

from ...registry import converts
from . import DOMAIN


@converts("MurmurHash3", domain=DOMAIN)
def murmur_hash(x: Value, *, seed: int = 0, positive: int = 1) -> Value:
    seed, length = seed % 2**32, x.dtype.itemsize
    if x.dtype is STRING:
        (hashes,) = control.host("hash_strings", [x], [(U32, x.shape)], {"seed": seed})
    else:
        require(length in (4, 8), "keys are strings, or numbers of 32 or 64 bits")
        bits = x.bitcast(U32 if length == 4 else U64)
        words = [(bits >> shift).astype(U32) for shift in range(0, 8 * length, 32)]
        hashes = murmur(words, length, ops.constant(seed, U32))
    return hashes if positive else hashes.bitcast(I32)
