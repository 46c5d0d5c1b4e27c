"""MatMulNBits with accuracy_level 4, which rounds each block of its activations to bytes."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper
from test_schedules import Case
from test_targets import emulated

import onnxkiln
from onnxkiln.codegen.schedules.matmul.byte_rows import instruction_for
from onnxkiln.codegen.target import find_target
from onnxkiln_runtime import InferenceSession


class Weights:
    def __init__(self, c, k, n, bits=4, block=32, zeros=None, scales="float32", level=4):
        self.case, self.block, blocks = c, block, -(-k // block)
        levels = c.rng.integers(0, 2**bits, (n, blocks * block))
        scale = (c.values((n, blocks), "float32") / 2**bits).astype(scales).astype(np.float32)
        center = np.full((n, blocks), 2 ** (bits - 1))
        self.inputs = [c.constant(packed(levels, bits).reshape(n, blocks, -1)), c.constant(scale)]
        if zeros:
            center = c.rng.integers(0, 2**bits, (n, blocks)) + (0.25 if zeros == "float" else 0)
            stored = center.astype(np.float32) if zeros == "float" else packed(center, bits)
            self.inputs.append(c.constant(stored))
        self.matrix = ((levels - center.repeat(block, 1)) * scale.repeat(block, 1))[:, :k].T
        self.attrs = {"K": k, "N": n, "bits": bits, "block_size": block, "accuracy_level": level}

    def times(self, x):
        return self.case.op("MatMulNBits", x, *self.inputs, domain="com.microsoft", **self.attrs)

    def of_rounded(self, x):
        k = x.shape[-1]
        blocks = np.pad(x, [(0, 0), (0, -k % self.block)]).reshape(len(x), -1, self.block)
        unit = np.maximum(np.abs(blocks).max(-1, keepdims=True).astype(np.float64), 1e-99) / 127
        return (np.rint(blocks / unit) * unit).reshape(len(x), -1)[:, :k] @ self.matrix


def packed(levels, bits):
    fields = np.pad(levels, [(0, 0), (0, -levels.shape[1] % (8 // bits))])
    fields = fields.reshape(len(levels), -1, 8 // bits)
    return (fields << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def session_of(case, folder, **options):
    onnxkiln.compile(case.model(), folder / "layer.kiln", **options)
    return InferenceSession(folder / "layer.kiln")


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize("cpu", [None, long("x86-64-v2")])
@pytest.mark.parametrize(
    ("k", "n", "bits", "block", "zeros", "scales"),
    [
        (576, 256, 4, 32, None, "float16"),
        (200, 77, 4, 16, "packed", "float32"),
        long(300, 40, 4, 128, "float", "float32"),
        long(2048, 4500, 4, 64, "packed", "float16"),
        long(256, 33, 2, 16, None, "float32"),
        long(250, 64, 2, 64, "packed", "float32"),
    ],
)
def test_each_block_of_a_row_is_rounded_to_bytes(k, n, bits, block, zeros, scales, cpu, tmp_path):
    case = Case(k)
    weights = Weights(case, k, n, bits, block, zeros, scales)
    weights.times(case.input("n", k))
    session = session_of(case, tmp_path, cpu=cpu)
    for rows in (1, 2, 5, 7, 100):
        x = case.values((rows, k), "float32")
        x[:, 5] *= 50
        x[-1, block : 2 * block] = 0
        found, exact = session.run(None, {"x0": x})[0], x @ weights.matrix
        assert error(found, weights.of_rounded(x)) < error(found, exact) / 20
        assert found[-1].tobytes() == session.run(None, {"x0": x[-1:]})[0].tobytes()


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 32, "packed"), long(4, 256, None), long(8, 32, None), long(8, 64, "packed")],
)
def test_a_gated_layer_is_as_near_float32_as_onnx_runtime(bits, block, zeros, tmp_path):
    def layer(level):
        case = Case(0)
        x = case.input(2, "n", 256)
        gate, up, down = (
            Weights(case, 256, 256, bits, block, zeros, level=level) for _ in range(3)
        )
        down.times(case.op("Mul", case.op("Tanh", gate.times(x)), up.times(x)))
        return case

    def peer(level):
        return onnxruntime.InferenceSession(layer(level).model().SerializeToString())

    feeds = {"x0": Case(1).values((2, 40, 256), "float32") / 8}
    exact, theirs = (peer(level).run(None, feeds)[0] for level in (1, 4))
    ours = session_of(layer(4), tmp_path).run(None, feeds)[0]
    # Where ONNX Runtime has no kernel for bytes, it stays in float32.
    assert error(ours, exact) < (1.1 * error(theirs, exact) if (theirs != exact).any() else 0.03)
    assert error(session_of(layer(3), tmp_path).run(None, feeds)[0], exact) < 1e-5


def test_odd_rows_leave_the_others_alone(tmp_path):
    case = Case(0)
    weights = Weights(case, 96, 40)
    weights.times(case.input("n", 96))
    x = case.values((7, 96), "float32") * np.float32([1e-30, 1e30, 0, 1, 1, 1, 1])[:, None]
    x[4:, 70] = np.nan, np.inf, -np.inf
    (found,) = session_of(case, tmp_path).run(None, {"x0": x})
    assert not found[2].any() and not np.isfinite(found[4:]).any()
    for row in (0, 1, 3):
        assert error(found[row].astype(np.float64), x[row] @ weights.matrix) < 0.01


@pytest.mark.parametrize(("bits", "level"), [(4, 4), long(4, 0), long(2, 4)])
def test_a_quantised_table_and_its_output_matrix_are_stored_once(bits, level, tmp_path):
    case = Case(0)
    weights = Weights(case, 256, 5120, bits, level=level)
    table = case.op("Reshape", weights.inputs[0], case.constant([5120, -1]))
    ids = case.input("n", dtype="int64")
    attrs = {"bits": bits, "block_size": 32, "domain": "com.microsoft"}
    weights.times(case.op("GatherBlockQuantized", table, ids, weights.inputs[1], **attrs))
    session, ids = session_of(case, tmp_path), np.array([0, 5119, -5, 33, 700])
    assert session.manifest.weights_size < 1.01 * 5120 * (256 * bits // 8 + 2 * 8 * 4)
    wanted = weights.matrix.T[ids] @ weights.matrix
    assert error(session.run(None, {"x0": ids})[0], wanted) < (0.01 if level else 1e-5)


@pytest.mark.parametrize(
    ("cpu", "bits", "block", "instruction"),
    [
        ("x86-64-v3", 4, 32, "pmaddubsw_8"),
        ("x86-64-v3", 4, 16, "pmaddubsw_4"),
        ("x86-64-v3", 8, 32, None),
        ("alderlake", 8, 32, "vpdpbusd"),
        ("znver4", 4, 32, "vpdpbusd"),
        ("neoverse-v1", 4, 32, "sdot"),
        ("aarch64", 4, 32, None),
    ],
)
def test_the_instruction_is_the_fastest_that_cannot_overflow(cpu, bits, block, instruction):
    found = instruction_for(find_target(cpu), bits, block)
    assert (found and found.name) == instruction


@pytest.mark.long
@pytest.mark.parametrize(
    ("cpu", "machine", "emulator", "bits", "zeros"),
    [
        ("neoverse-n1", "aarch64", "cortex-a76", 4, None),
        ("neoverse-n1", "aarch64", "cortex-a76", 8, None),
        ("neoverse-n1", "aarch64", "cortex-a76", 8, "packed"),
        ("x86-64-v3", "x86_64", "max", 4, "packed"),
    ],
)
def test_other_cpus_multiply_bytes(cpu, machine, emulator, bits, zeros, tmp_path):
    case = Case(0)
    weights = Weights(case, 200, 77, bits, zeros=zeros)
    weights.times(case.input("n", 200))
    x = case.values((9, 200), "float32")
    x[0] = 1  # The largest sums.
    onnxkiln.compile(case.model(), path := tmp_path / "model.kiln", cpu=cpu)
    wanted = weights.of_rounded(x).astype(np.float32)
    (found,) = emulated(path, machine, "-cpu", emulator, case=lambda: (None, {"x0": x}, [wanted]))
    assert error(found, wanted) < error(found, x @ weights.matrix) / 20


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "shape"), [("float16", ("n", 128)), ("float32", (20,))])
def test_halves_and_vectors_of_one_block_take_a_bias(dtype, shape, tmp_path):
    case = Case(0)
    weights = Weights(case, shape[-1], 50, zeros="packed", scales="float16")
    scales = numpy_helper.to_array(case.weights[1]).astype(dtype)
    bias = case.values(50, dtype)
    weights.inputs[1] = case.constant(scales)
    weights.inputs += ["", case.constant(bias)]
    weights.times(case.input(*shape, dtype=dtype))
    x = case.values([3 if n == "n" else n for n in shape], dtype)
    (found,) = session_of(case, tmp_path).run(None, {"x0": x})
    assert found.dtype == dtype
    assert error(found, weights.of_rounded(np.atleast_2d(x)) + bias) < 1e-3
