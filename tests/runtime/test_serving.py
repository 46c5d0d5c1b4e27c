"""Compiled models under a server's load, and options whose effect shows only in a real run."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stand_in
from small_models import check_dense, counter, dense_input, parse
from stand_in import resident_mb

import onnxkiln
from onnxkiln_runtime import errors


@pytest.mark.parametrize("runs", [4000, pytest.param(100_000, marks=pytest.mark.long)])
def test_eight_threads_share_a_session(dense_path, runs):
    session = onnxkiln.InferenceSession(dense_path, stand_in.options(intra_op_num_threads=4))
    inputs = [dense_input(batch) for batch in (1, 2, 3, 17, 100, 333, 1000, 4099, 12000)]
    expected = [session.run(None, {"x": x}) for x in inputs]
    for outputs, x in zip(expected, inputs):
        check_dense(outputs, x)

    def wrong_results(seed, count):
        picks = np.random.default_rng(seed).integers(len(inputs), size=count)
        return sum(
            not all(map(np.array_equal, session.run(None, {"x": inputs[pick]}), expected[pick]))
            for pick in picks
        )

    with ThreadPoolExecutor(8) as executor:
        assert not any(executor.map(wrong_results, range(8), [200] * 8))
        warm = resident_mb()
        assert not any(executor.map(wrong_results, range(8, 16), [runs // 8] * 8))
        assert resident_mb() - warm < 4


def test_ctrl_c_stops_an_endless_loop():
    session = onnxkiln.InferenceSession(counter().SerializeToString())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            session.run(None, {"n": 2**62})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert session.run(None, {"n": 3}) == [3]


@pytest.mark.parametrize("shape", [[2**40, 2**40], [2**32, 2**32], [2**22, 2**22], [-1, 2]])
def test_impossible_sizes(shape):
    model = parse("fill (int64[2] shape) => (float[a, b] y) { y = ConstantOfShape(shape) }")
    session = onnxkiln.InferenceSession(model.SerializeToString())
    with pytest.raises((errors.RuntimeException, errors.InvalidArgument)):
        session.run(None, {"shape": shape})
    assert session.run(None, {"shape": [1, 2]})[0].tolist() == [[0, 0]]


def chain(names, source):
    return "\n".join(f"{b} = CumSum({a}, axis)" for a, b in zip([source, *names], names))


def test_the_memory_pattern_reuses_memory():
    steps = chain([f"t{i}" for i in range(11)] + ["y"], "x")
    model = parse(f"sums (float[n] x) => (float[n] y) {{ {steps} }}", axis=np.array(0))
    x, growth = np.zeros(1 << 20, np.float32), {}
    for reuse in (True, False):
        options = stand_in.options(enable_mem_pattern=reuse)
        with onnxkiln.InferenceSession(model.SerializeToString(), options) as session:
            before = resident_mb()
            assert not session.run(None, {"x": x})[0].any()
            growth[reuse] = resident_mb() - before
    assert growth[True] < 20 and growth[False] > 40


def test_optimisation_levels_change_the_code(dense_path):
    def steps(level):
        options = stand_in.options(graph_optimization_level=level)
        return len(onnxkiln.InferenceSession(dense_path, options).manifest.steps)

    assert steps(onnxkiln.GraphOptimizationLevel.ORT_DISABLE_ALL) > steps(99)
