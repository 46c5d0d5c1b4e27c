"""Fourier transforms of any length, as matrix products.

A transform runs along the axis before the last. The last holds a real and an imaginary part, or
only a real one. `sign` is that of the exponent.
"""

from __future__ import annotations

import math

import numpy as np

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.builder import trace
from onnxkiln_passes.ir.dtypes import F64, DType
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ..indices import ramp, size_of

_LARGEST_RADIX = 256
_LONGEST_DIRECT = 1024  # Up to this, one matrix is quicker than a chirp's three transforms.
_USUAL_RADIX = 64  # The most that a stage aims at, for a length that only a run knows.
_LARGEST_ODD_FACTOR = 16  # Of a chirp's padded length. It wastes under an eighth.
_MOST_DIGITS = sizes.LARGEST.bit_length()
_PRIMES = [n for n in range(2, _LARGEST_RADIX) if all(n % k for k in range(2, n))]


def transform(x: Value, sign: int) -> Value:
    """With no scaling."""
    if isinstance(x.shape[-2], int):
        return _split(x, sign)
    sides = trace(lambda: [_in_stages(x, sign)]), trace(lambda: [_by_chirp(x, sign)])
    return control.branch(_has_only_short_factors(x.shape[-2]), *sides)[0]


def _turns(steps: Value, length: Size, sign: int, dtype: DType) -> tuple[Value, Value]:
    """The cosine and sine of `steps / length` whole turns."""
    whole = ops.from_size(sizes.maximum(length, 1))
    angle = ops.apply("rem", steps, whole).astype(F64) / whole.astype(F64) * (sign * 2 * math.pi)
    return ops.apply("cos", angle).astype(dtype), ops.apply("sin", angle).astype(dtype)


def _parts(x: Value) -> tuple[Value, Value]:
    return ops.narrow(x, -1, 0, 1), ops.narrow(x, -1, 1, 1)


def _times(x: Value, real: Value, imaginary: Value) -> Value:
    a, b = _parts(x)
    return ops.concat([a * real - b * imaginary, a * imaginary + b * real], -1)


def _direct(x: Value, sign: int) -> Value:
    *batch, length, parts = x.shape
    cos, sin = _turns(ramp(length, 0, 4) * ramp(length, 2, 4), length, sign, F64)
    source, target = ramp(parts, 1, 4), ramp(2, 3, 4)
    matrix = ops.where(ops.equal(source, target), cos, ops.where(source < target, sin, -sin))
    rows = ops.reshape(x, [sizes.product(batch), length * parts])
    product = ops.matmul(rows, ops.reshape(matrix.astype(x.dtype), [length * parts, length * 2]))
    return ops.reshape(product, [*batch, length, 2])


def _butterflies(x: Value, sign: int) -> Value:
    """Cooley and Tukey's step on [..., radix, rest, parts], which leaves transforms of `rest`."""
    radix, rest = x.shape[-3:-1]
    y = _direct(ops.move_axis(x, -3, -2), sign)
    turns = _turns(ramp(rest, 0, 3) * ramp(radix, 1, 3), radix * rest, sign, x.dtype)
    return ops.move_axis(_times(y, *turns), -3, -2)


def _split(x: Value, sign: int) -> Value:
    """For a fixed length."""
    *batch, length, parts = x.shape
    assert isinstance(length, int)
    most = min(_LARGEST_RADIX, math.isqrt(length)) if length > _LARGEST_RADIX else 1
    radix = max(n for n in range(1, most + 1) if length % n == 0)
    if radix == 1:
        return _direct(x, sign) if length <= _LONGEST_DIRECT else _by_chirp(x, sign)
    y = _split(_butterflies(ops.reshape(x, [*batch, radix, length // radix, parts]), sign), sign)
    return ops.reshape(ops.move_axis(y, -3, -2), [*batch, length, 2])


def _divides(divisors: Value, length: Size) -> Value:
    """In float64, which holds every size exactly, as WebGPU's integers do not."""
    whole = ops.from_size(length, F64)
    return ops.equal(ops.apply("floor", whole / divisors) * divisors, whole)


def _has_only_short_factors(length: Size) -> Size:
    pairs = [(p, p**k) for p in _PRIMES for k in range(1, _MOST_DIGITS) if p**k <= sizes.LARGEST]
    primes, powers = (ops.constant(column, F64) for column in np.transpose(pairs))
    length = sizes.maximum(length, 1)
    factored = ops.reduce(ops.where(_divides(powers, length), primes, 1), "mul", [0])
    return sizes.equal(size_of(factored), length)


def _radix(length: Size) -> Size:
    """The short factor that comes nearest to sharing `length` evenly among the fewest stages."""
    trials = ramp(_LARGEST_RADIX - 1).astype(F64) + 2
    digits = ops.log(ops.from_size(length, F64))
    stages = ops.maximum(ops.apply("ceil", digits / math.log(_USUAL_RADIX + 0.5)), 1)
    divides = _divides(trials, length)
    miss = ops.where(divides, abs(ops.log(trials) - digits / stages), math.inf)
    nearest = divides & ops.equal(miss, ops.reduce(miss, "min", [0]))
    return size_of(ops.reduce(ops.where(nearest, trials, 1), "max", [0]))


def _in_stages(x: Value, sign: int) -> Value:
    """For a free length with only short factors. A loop takes one each time, as Stockham does."""
    *batch, length, _ = x.shape
    rows = sizes.product(batch)

    def stage(_: Size, y: Value, left: Value) -> control.Iteration:
        remaining = size_of(left)
        radix = _radix(remaining)
        done, rest = ops.name_size(length // remaining), ops.name_size(remaining // radix)
        z = _butterflies(ops.reshape(y, [rows, done, radix, rest, 2]), sign)
        z = ops.reshape(ops.move_axis(z, 2, 1), y.shape)
        return control.Iteration([z, ops.from_size(rest)], proceed=sizes.less(1, rest))

    first = ops.reshape(ops.pad_to(x, -1, 2), [rows, length, 2])
    y, _ = control.loop(_MOST_DIGITS, [first, ops.from_size(sizes.maximum(length, 1))], stage)
    return ops.reshape(y, [*batch, length, 2])


def _rounded_up(length: Size) -> Size:
    """To a power of two times a small factor."""
    units = ops.constant([2**k for k in range(_MOST_DIGITS)], F64)
    factors = ops.apply("ceil", ops.from_size(length, F64) / units)
    fitting = ops.where(factors <= _LARGEST_ODD_FACTOR, factors * units, math.inf)
    return size_of(ops.reduce(fitting, "min", [0]))


def _by_chirp(x: Value, sign: int) -> Value:
    """Bluestein's method: a convolution with a chirp, by transforms of an easier length."""
    *batch, length, parts = x.shape
    rows, padded = sizes.product(batch), _rounded_up(2 * length - 1)
    forward = _split if isinstance(padded, int) else _in_stages

    place = ramp(length, 0, 2)
    cos, sin = _turns(place * place, 2 * length, sign, x.dtype)
    signal = _times(ops.pad_to(ops.reshape(x, [rows, length, parts]), -1, 2), cos, sin)
    # The chirp is even, and the convolution is circular. No result reads the middle.
    place = ramp(padded)
    distance = ops.minimum(
        ops.minimum(place, ops.from_size(padded) - place), ops.from_size(length - 1)
    )
    chirp = ops.gather(ops.concat([cos, -sin], -1), ops.unsqueeze(distance, [0]))
    spectra = forward(ops.concat([chirp, ops.pad_to(signal, 1, padded)], 0), -1)
    product = _times(ops.narrow(spectra, 0, 1, rows), *_parts(ops.narrow(spectra, 0, 0, 1)))
    # Between conjugates, a forward transform is the inverse one.
    conjugate = ops.constant([1, -1], x.dtype)
    convolved = ops.narrow(forward(product * conjugate, -1), 1, 0, length)
    y = _times(convolved * (conjugate / ops.from_size(padded, x.dtype)), cos, sin)
    return ops.reshape(y, [*batch, length, 2])
