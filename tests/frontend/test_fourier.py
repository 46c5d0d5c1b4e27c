"""Transforms of every kind of length, against NumPy."""

import numpy as np
import pytest

from onnxkiln.frontend import import_model
from onnxkiln_passes.ir import primitives
from onnxkiln_passes.ir.term import substitute

from .model_runs import assert_close, compiled, interpreted, normal, parse

# Short; split once and more often; with a long prime factor, alone and beside short ones.
LENGTHS = [1, 2, 7, 64, 251, 400, 4096, 251 * 6, 257, 1031, 1031 * 6, 16411]


def dft(length, parts, **attributes):
    listed = ", ".join(f"{name} = {value}" for name, value in ({"axis": 1} | attributes).items())
    return parse(f"g (float[b,{length},{parts}] x) => (float[] y) {{ y = DFT<{listed}>(x) }}", 17)


def check(run, length, parts, inverse):
    x = normal(3, length, parts)
    signal = x.astype(np.float64) @ [1, 1j][:parts]
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal)
    expected = np.stack([spectrum.real, spectrum.imag], axis=-1).astype(np.float32)
    assert_close(run({"x": x}), [expected], 0, 3e-6 * np.abs(spectrum).max())


@pytest.mark.parametrize("length", LENGTHS)
def test_a_fixed_length(length):
    for parts, inverse in [(1, 0), (2, 1)]:
        check(interpreted(dft(length, parts, inverse=inverse)), length, parts, inverse)


@pytest.mark.long
def test_a_fixed_length_with_a_long_factor_is_compiled():
    check(compiled(dft(2062, 2)), 2062, 2, 0)


@pytest.mark.parametrize("engine", [interpreted, pytest.param(compiled, marks=pytest.mark.long)])
@pytest.mark.parametrize(("parts", "inverse"), [(1, 0), (2, 1)])
def test_a_free_length(engine, parts, inverse):
    run = engine(dft("n", parts, inverse=inverse))
    for length in LENGTHS:
        check(run, length, parts, inverse)
    for shape in [(0, 257), (2, 0)]:
        assert run({"x": normal(*shape, parts)})[0].shape == (*shape, 2)


@pytest.mark.parametrize("fed", [False, True])
def test_frames_may_have_a_prime_length(fed):
    x, window = normal(2, 3000, 1), normal(1031)
    model = parse(
        f"""g (float[b,n,1] x {", float[k] window" * fed}) => (float[] y) {{
            y = STFT(x, hop, window)
        }}""",
        hop=500,
        **({} if fed else {"window": window}),
    )
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 1031, axis=1)[:, ::500]
    spectrum = np.fft.rfft(frames.astype(np.float64) * window)
    expected = np.stack([spectrum.real, spectrum.imag], axis=-1).astype(np.float32)
    feeds = {"x": x, "window": window}
    assert_close(interpreted(model)(feeds), [expected], 0, 3e-6 * np.abs(spectrum).max())


def test_the_work_for_a_prime_length_is_far_below_its_square():
    body = import_model(dft(300007, 1)).function.body
    products = [node for node in body.nodes if node.op is primitives.matmul]
    work = sum(node.result.count * node.operands[0].shape[-1] for node in products)
    assert 0 < substitute(work, dict.fromkeys(work.free, 1)) < 300007**2 / 20


@pytest.mark.parametrize(
    "length", [20, *(pytest.param(n, marks=pytest.mark.long) for n in (400, 2062))]
)
def test_the_first_and_middle_bins_of_a_real_signal_have_plus_zero_for_an_imaginary_part(length):
    (spectrum,) = compiled(dft(length, 1, onesided=1))({"x": normal(30, length, 1)})
    assert not spectrum[:, [0, -1], 1].view(np.uint32).any()
