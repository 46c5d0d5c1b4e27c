"""Long unrolled graphs and wide concats take no more code than short ones."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.codegen.kernel import Kernel
from onnxkiln.driver import Generator
from onnxkiln.options import CompileOptions
from onnxkiln.records.matching import kernel_nodes
from onnxkiln_passes.fusion import share
from tests.frontend.model_runs import assert_close, compiled, interpreted, normal, parse, reference

LEVELS = [*(pytest.param(k, marks=pytest.mark.long) for k in range(3)), 3]

# Each makes `h{u}` from `h{t}`. `i{t}` is the step's number, and the others follow from it.
STEPS = {
    "rnn": """x{t} = Gather<axis = 1>(x, i{t}) a{t} = MatMul(x{t}, w) r{t} = MatMul(h{t}, v)
              s{t} = Add(a{t}, r{t}) h{u} = Tanh(s{t})""",
    "backwards": """x{t} = Gather<axis = 1>(x, back{t}) r{t} = MatMul(h{t}, v)
                    h{u} = Sub(x{t}, r{t})""",
    "sliced": """cut{t} = Slice(x, start{t}, start{u}, axis) x{t} = Squeeze(cut{t}, axis)
                 r{t} = MatMul(h{t}, v) h{u} = Add(x{t}, r{t})""",
    "placed": """r{t} = ReduceMax(h{t}, axis) p{t} = Pad(r{t}, pads{t})
                 s{t} = MatMul(p{t}, tall) h{u} = Add(h{t}, s{t})""",
    "scaled": "r{t} = MatMul(h{t}, v) s{t} = Mul(h{t}, rate{t}) h{u} = Add(r{t}, s{t})",
    "masked": """r{t} = MatMul(h{t}, v) live{t} = Less(i{t}, lengths)
                 h{u} = Where(live{t}, r{t}, h{t})""",
    "written": "r{t} = Tanh(h{t}) h{u} = ScatterND(r{t}, cell{t}, one)",
    "gated": """x{t} = Gather<axis = 1>(x, i{t}) z{t} = MatMul(h{t}, wide)
                f{t}, g{t} = Split<axis = 1, num_outputs = 2>(z{t})
                k{t} = Sigmoid(f{t}) m{t} = Mul(k{t}, g{t}) h{u} = Add(m{t}, x{t})""",
}


def unrolled(kind, steps, batch="3", time="time"):
    constants = {"w": normal(16, 16) / 4, "v": normal(16, 16, seed=1) / 4}
    constants |= {"wide": normal(16, 32) / 4, "one": np.ones(1, np.float32)}
    constants |= {"tall": normal(40, 16) / 9, "axis": [1]}
    for t in range(steps + 1):
        constants |= {f"start{t}": [t], f"pads{t}": [0, t, 0, 39 - t]}
        constants |= {f"i{t}": t, f"back{t}": -1 - t, f"rate{t}": np.float32(1 / (t + 3))}
        constants[f"cell{t}"] = [[t % 3, t // 3]]
    body = "\n".join(STEPS[kind].format(t=t, u=t + 1) for t in range(steps))
    inputs = f"float[{batch},{time},16] x, float[{batch},16] h0, int64[{batch},1] lengths"
    model = parse(f"g ({inputs}) => (float[] h{steps}) {{ {body} }}", **constants)
    return model, {"x": normal(3, steps, 16), "h0": normal(3, 16), "lengths": [[0], [5], [99]]}


def kernel_texts(model, level=3):
    imported, _ = Generator(CompileOptions(opt_level=level)).lower(model)
    return {Kernel(node).text for node in kernel_nodes(imported.function.body)}


@pytest.mark.parametrize(
    ("kind", "level"),
    [
        pytest.param(kind, level, marks=() if (kind, level) == ("rnn", 3) else pytest.mark.long)
        for kind in STEPS
        for level in (range(4) if kind == "rnn" else (0, 3))
    ],
)
def test_more_steps_need_no_more_kernels(kind, level):
    # At level 0, nothing learns that a slice of a free axis has the size that is squeezed.
    (short, feeds), (long, _) = (unrolled(kind, n, "n", "time" if level else n) for n in (12, 36))
    assert len(kernel_texts(long, level)) == len(kernel_texts(short, level))
    assert_close(interpreted(short, level)(feeds), reference(short)(feeds))


@pytest.mark.parametrize("kind", STEPS)
def test_each_step_gets_its_own_constants(kind):
    model, feeds = unrolled(kind, 12)
    assert_close(compiled(model)(feeds), reference(model)(feeds))


def test_a_few_steps_keep_their_constants():
    texts = kernel_texts(unrolled("rnn", 4)[0])
    assert all(any(f"starts=[0, {t}, 0]" in text for text in texts) for t in range(4))


@pytest.mark.parametrize("kind", STEPS)
def test_sharing_changes_no_schedule(kind, monkeypatch):
    def schedules():
        imported, _ = (generator := Generator(CompileOptions())).lower(unrolled(kind, 12)[0])
        nodes = kernel_nodes(imported.function.body)
        return [generator.backend.plan(node, {}).schedule for node in nodes]

    shared = schedules()
    monkeypatch.setattr(share, "_FEWEST_VARIANTS", 100)
    assert shared == schedules()


@pytest.mark.parametrize("level", LEVELS)
def test_slices_with_different_steps_share_a_kernel(level):
    pairs = {f"i{k}": pair for k, pair in enumerate(np.transpose(np.triu_indices(20)))}
    body = "".join(f"g{i} = Gather<axis = 1>(x, {i}) p{i} = ReduceProd(g{i}, one) " for i in pairs)
    joined = f"y = Concat<axis = 1>({', '.join(f'p{i}' for i in pairs)})"
    model = parse(f"g (float[n,20] x) => (float[] y) {{ {body} {joined} }}", one=[1], **pairs)
    assert len(kernel_texts(model, level)) < 10


@pytest.mark.parametrize(
    ("name", "dtype", "axis", "shape"),
    [
        ("float", "f4", 1, (70, 0, 3)),
        ("float", "f4", 0, (0, 5)),
        pytest.param("bool", "?", 1, (2, 0), marks=pytest.mark.long),
        pytest.param("int64", "i8", 2, (2, 3, 0), marks=pytest.mark.long),
        pytest.param("float16", "f2", 0, (0,), marks=pytest.mark.long),
    ],
)
def test_a_wide_concat_takes_parts_of_any_kind(name, dtype, axis, shape):
    rng = np.random.default_rng(axis)

    def part(length):
        return rng.integers(0, 2 if dtype == "?" else 999, [n or length for n in shape]).astype(
            dtype
        )

    feeds = {f"x{k}": part(rng.integers(20)) for k in range(12)}
    constants = {"c": part(1), "d": part(1), "e": part(4)}
    declared = f"{name}[{','.join(str(n or '?') for n in shape)}]"
    names = rng.choice([*feeds, *constants, "repeated"], 90)
    model = parse(
        f"""g ({", ".join(f"{declared} {x}" for x in feeds)}) => ({name}[] y) {{
            repeated = Expand(number, sizes)
            y = Concat<axis = {axis}>({", ".join(names)})
        }}""",
        number=np.ones((), dtype),
        sizes=part(3).shape,
        **constants,
    )
    session = onnxkiln.InferenceSession(model.SerializeToString())
    assert "wide_concat" in {step.schedule for step in session.manifest.steps}
    assert_close(session.run(None, feeds), reference(model)(feeds), 0, 0)


@pytest.mark.long
@pytest.mark.parametrize("level", range(4))
def test_a_concat_takes_a_thousand_inputs_with_a_free_batch(level):
    feeds = {f"x{k}": normal(4, 1, seed=k) for k in range(1000)}
    inputs = ", ".join(f"float[n,1] {name}" for name in feeds)
    model = parse(f"g ({inputs}) => (float[] y) {{ y = Concat<axis = 1>({', '.join(feeds)}) }}")
    assert_close(compiled(model, opt_level=level)(feeds), [np.hstack(list(feeds.values()))], 0, 0)
