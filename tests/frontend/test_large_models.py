"""The memory and work that a compile takes grow no faster than the model."""

import cProfile
import pstats
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxkiln_runtime

from .model_runs import assert_close, compiled, normal, parse

pytestmark = pytest.mark.long

COMPILE = """
import resource, sys, onnxkiln
onnxkiln.compile(*sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def test_a_model_over_2_gb_compiles_in_little_more_memory(tmp_path):
    layers, width = 36, 4096
    nodes = " ".join(f"x{k + 1} = MatMul(x{k}, w{k})" for k in range(layers))
    model = parse(f"g (float[n,{width}] x0) => (x{layers}) {{ {nodes} }}")
    x = expected = normal(2, width)
    base = normal(width, width) / np.float32(width**0.5)
    with open(tmp_path / "weights", "wb") as file:
        for k in range(layers):
            weights = np.roll(base, k, 0)
            tensor = model.graph.initializer.add(
                name=f"w{k}", dims=weights.shape, data_type=onnx.TensorProto.FLOAT
            )
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            weights.tofile(file)
            expected = expected @ weights
        size = file.tell()
    onnx.save(model, tmp_path / "model.onnx")
    paths = [tmp_path / "model.onnx", tmp_path / "model.kiln"]
    try:
        peak = int(subprocess.check_output([sys.executable, "-c", COMPILE, *paths]))
        assert size > 2**31 and peak < 1.5 * size + 1e9
        session = onnxkiln_runtime.InferenceSession(paths[1])
        assert_close(session.run(None, {"x0": x}), [expected], atol=1e-3)
    finally:
        for path in tmp_path.iterdir():
            path.unlink()


def residual_blocks(nodes):
    lines = (
        f"m{k} = MatMul(x{k}, w{k}) b{k} = Add(m{k}, bias) t{k} = Tanh(b{k}) "
        f"s{k} = Add(t{k}, x{k}) x{k + 1} = LayerNormalization(s{k}, bias)"
        for k in range(nodes // 5)
    )
    weights = {f"w{k}": normal(8, 8, seed=k) for k in range(nodes // 5)}
    graph = f"g (float[n,8] x0) => (x{nodes // 5}) {{ {' '.join(lines)} }}"
    return parse(graph, bias=normal(8), **weights)


def elementwise_chain(nodes):
    lines = (f"t{k} = Tanh(x{k}) x{k + 1} = Sub(x{k}, t{k})" for k in range(nodes // 2))
    return parse(f"g (float[n,8] x0) => (x{nodes // 2}) {{ {' '.join(lines)} }}")


@pytest.mark.parametrize("build", [residual_blocks, elementwise_chain])
def test_the_work_of_a_compile_is_linear_in_the_nodes(build):
    """Function calls stand for time, because their number does not vary with the machine."""

    def calls(nodes):
        model = build(nodes)
        with cProfile.Profile() as profile:
            run = compiled(model)
        assert np.isfinite(run({"x0": normal(3, 8) / 1e3})[0]).all()
        return pstats.Stats(profile).total_calls

    calls(100)  # Imports and caches.
    assert calls(10_000) < 12 * calls(1_000)
