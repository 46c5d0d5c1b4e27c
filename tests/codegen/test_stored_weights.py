"""Weights in fewer bits: exact ones by default, rounded ones where a form asks, tied ones once."""

import zipfile

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from test_schedules import Case

import onnxkiln
from onnxkiln.codegen import kernel
from onnxkiln.codegen.plan import Plan
from onnxkiln_passes import manager
from onnxkiln_passes.ir.control import FUSED
from onnxkiln_runtime import InferenceSession

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# The relative error of normal weights, and the share of float32's size.
FORMS = {"float16-weights": (4e-4, 0.5), "int8-weights": (8e-3, 0.29), "int4-weights": (0.12, 0.16)}


class Layer(Case):
    """Its large weights are `changed`."""

    def __init__(self, build, changed=lambda w: w, seed=0):
        super().__init__(seed)
        self.changed = changed
        self.sizes = [{"rows": n} for n in (1, 2, 3, 7, 50)]
        build(self)

    def large(self, *shape):
        return self.constant(self.changed(self.values(shape, "float32") / np.float32(8)))

    def values(self, shape, dtype):
        if dtype == "int64":
            return self.rng.integers(-300, 300, shape)
        return super().values(shape, dtype)


def linear(c):
    c.op("MatMul", c.input("rows", 333), c.large(333, 150))


def batched(c):
    c.op("MatMul", c.input(3, "rows", 96), c.large(3, 96, 128))


def joined(c):
    x = c.input("rows", 192)
    scaled = c.op("Mul", c.op("MatMul", x, c.large(192, 128)), c.constant(np.float32(0.3)))
    c.op("Mul", scaled, c.op("Gemm", x, c.large(128, 192), transB=1))


def layer_scale(c):
    c.op("Mul", c.op("MatMul", c.input("rows", 255), c.large(255, 128)), c.weight(128))


def pointwise(c):
    c.op("Conv", c.input(1, 256, "rows", 1), c.large(128, 256, 1, 1))


def grouped_taps(c):
    c.op("Conv", c.input(1, 60, "rows", 4), c.large(128, 30, 3, 3), group=2, pads=[1] * 4)


def lstm(c):
    x = c.input(3, "rows", 64)
    c.op("LSTM", x, c.large(1, 256, 64), c.large(1, 256, 64), hidden_size=64)


def embedding(c):
    c.op("Gather", c.large(300, 96), c.input("rows", dtype="int64"))


def normed_embedding(c):
    rows = c.op("Gather", c.large(300, 125), c.input(2, "rows", dtype="int64"))
    c.op("LayerNormalization", rows, c.weight(125))


LAYERS = [linear, joined, embedding, lstm] + [
    pytest.param(layer, marks=pytest.mark.long)
    for layer in (batched, layer_scale, pointwise, grouped_taps, normed_embedding)
]


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Gives a model's session, and the bytes of its weights."""
    passes, paths = manager.PASSES, (tmp_path / f"{n}.kiln" for n in range(99))

    def build(model, form=None):
        def ask(function):
            for node in (node for block in function.body.blocks() for node in block.nodes):
                if form and node.op is FUSED:
                    node.attrs = {**node.attrs, "form": form}

        monkeypatch.setattr(manager, "PASSES", (*passes, manager.Pass("ask", ask, manager.LEVELS)))
        onnxkiln.compile(model, path := next(paths))
        sizes = {x.filename: x.file_size for x in zipfile.ZipFile(path).infolist()}
        return InferenceSession(path), sizes["weights.bin"]

    return build


def reference(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def exactly(dtype):
    return lambda w: w.astype(HALVES[dtype]).astype(np.float32)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
def test_exact_weights_take_half_the_space_and_give_the_same_bits(
    layer, dtype, compiled, monkeypatch
):
    model = (case := Layer(layer, exactly(dtype))).model()
    narrow, narrow_bytes = compiled(model)
    monkeypatch.setattr(kernel, "choose_encoding", lambda *_: None)
    wide, wide_bytes = compiled(model)
    assert narrow_bytes < 0.53 * wide_bytes
    for feeds in case.feeds():
        found = narrow.run(None, feeds)[0]
        assert found.tobytes() == wide.run(None, feeds)[0].tobytes()
        assert error(found, reference(model, feeds)) < 1e-5


@pytest.mark.parametrize(
    ("odd", "is_narrow"),
    [
        *((x, True) for x in (np.inf, -0.0, 2.0**-24, 65504)),
        *((x, False) for x in (np.nan, 2.0**-25, 65536, 1 + 2.0**-11)),
    ],
)
def test_one_last_weight_decides_whether_a_table_is_exact(odd, is_narrow, compiled):
    case, table = Case(0), exactly("float16")(np.random.default_rng(0).random((300, 32)))
    table[-1, -1] = odd
    case.op("Gather", case.constant(table), case.input("n", dtype="int64"))
    session, size = compiled(case.model())
    assert size == table.nbytes // (1 + is_narrow)
    assert session.run(None, {"x0": np.arange(300)})[0].tobytes() == table.tobytes()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    "form", [*(pytest.param(f, marks=pytest.mark.long) for f in list(FORMS)[:2]), "int4-weights"]
)
def test_a_form_costs_its_rounding_and_saves_its_space(layer, form, compiled):
    (rounding, share), model = FORMS[form], (case := Layer(layer)).model()
    session, size = compiled(model, form)
    assert size < 1.1 * share * compiled(model)[1]
    for feeds in case.feeds():
        assert rounding / 20 < error(session.run(None, feeds)[0], reference(model, feeds))
        assert error(session.run(None, feeds)[0], reference(model, feeds)) < 1.5 * rounding


@pytest.mark.long
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_a_form_is_right_with_any_knobs(form, seed, compiled, monkeypatch):
    case = Layer([linear, grouped_taps, lstm, batched][seed], seed=seed)
    monkeypatch.setattr(
        Plan, "knob", lambda plan, name, _, choices: KNOB(plan, name, case.pick(*choices), choices)
    )
    session, _ = compiled(model := case.model(), form)
    for feeds in case.feeds():
        assert error(session.run(None, feeds)[0], reference(model, feeds)) < 1.5 * FORMS[form][0]


KNOB = Plan.knob


@pytest.mark.parametrize(
    "form", ["float16-weights", *(pytest.param(f, marks=pytest.mark.long) for f in list(FORMS)[1:])]
)
@pytest.mark.parametrize("odd", [0, np.nan, np.inf, np.finfo(np.float32).max])
def test_columns_of_any_size_keep_their_accuracy(form, odd, compiled):
    case, scales = Case(0), np.float32([0, 1e-39, 1e-30, 1e-7, 1, 1e6, 1e30, 1])
    w = case.values((65, 8), "float32") * scales
    w[3, -1] = odd
    case.op("MatMul", case.input("n", 65), case.constant(w))
    session, _ = compiled(case.model(), form)
    x = np.eye(65, dtype=np.float32)
    with np.errstate(invalid="ignore"):
        wanted = x.astype(np.float64) @ w
    by_rows = np.concatenate([session.run(None, {"x0": row[None]})[0] for row in x])
    for found in (session.run(None, {"x0": x})[0], by_rows):
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(found[~finite], wanted[~finite])
        allowed = 1.5 * FORMS[form][0] * np.abs(wanted).max(0, initial=0, where=finite)
        assert (np.abs(found[finite] - wanted[finite]) <= np.tile(allowed, (65, 1))[finite]).all()


def language_model(spelling, dtype="float32"):
    def build(c):
        table = c.changed(c.values((320, 64), "float32")).astype(dtype)
        shared = c.constant(table)
        x = c.op("Tanh", c.op("Gather", shared, c.input("rows", dtype="int64")))
        if spelling == "gemm":
            return c.op("Gemm", x, shared, transB=1)
        if spelling == "transpose":
            return c.op("MatMul", x, c.op("Transpose", shared))
        other = table.T.copy()
        other[-1, -1] += spelling == "nearly"
        return c.op("MatMul", x, c.constant(other))

    return build


@pytest.mark.parametrize(
    ("layer", "form", "bytes_a_weight", "allowed"),
    [
        (Layer(language_model("gemm")), None, 4, 1e-5),
        (Layer(language_model("transpose")), None, 4, 1e-5),
        (Layer(language_model("copy")), None, 4, 1e-5),
        (Layer(language_model("nearly")), None, 8, 1e-5),
        (Layer(language_model("copy"), exactly("bfloat16")), None, 2, 1e-5),
        (Layer(language_model("copy", "float16")), None, 2, 2e-3),
        (Layer(language_model("copy")), "int8-weights", 1.125, 2e-2),
        (Layer(language_model("gemm", "float16")), "int4-weights", 0.625, 0.2),
    ],
)
def test_tied_matrices_are_stored_once(layer, form, bytes_a_weight, allowed, compiled):
    session, size = compiled(model := layer.model(), form)
    assert size == 320 * 64 * bytes_a_weight
    for feeds in layer.feeds():
        found, wanted = session.run(None, feeds)[0], reference(model, feeds)
        assert error(found.astype(np.float32), wanted.astype(np.float32)) < allowed
    with pytest.raises(Exception, match="320"):
        session.run(None, {"x0": np.array([320])})
