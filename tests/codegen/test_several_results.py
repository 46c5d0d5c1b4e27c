"""A recurrent step is one kernel, whose results are the states."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.frontend import import_model
from onnxkiln.options import CompileOptions
from onnxkiln_passes.ir.control import FUSED
from onnxkiln_passes.manager import run_passes
from tests.frontend.model_runs import assert_close, normal, parse, reference


def layer(kind, units, *, steps="t", ways=1, lengths=False, **attrs):
    gates, states = {"LSTM": (4, "hc"), "GRU": (3, "h")}[kind]
    attrs |= {"hidden_size": units, "direction": '"bidirectional"' if ways == 2 else '"forward"'}
    outputs = ", ".join(f"float[?, ?, ?] {state}" for state in states)
    return parse(
        f"""g (float[{steps}, b, 5] x, int32[b] n, float[{ways}, b, {units}] start)
            => (float[?, ?, ?, ?] y, {outputs}) {{
            y, {", ".join(states)} = {kind}<{", ".join(f"{k} = {v}" for k, v in attrs.items())}>
                (x, w, r, "", {"n" if lengths else '""'}, {", ".join(["start"] * len(states))})
        }}""",
        w=normal(ways, gates * units, 5),
        r=normal(ways, gates * units, units) / units,
    )


LAYERS = {
    "LSTM": lambda: layer("LSTM", 192),
    "both directions": lambda: layer("LSTM", 192, ways=2),
    "one step": lambda: layer("LSTM", 192, steps=1),
    "lengths": lambda: layer("LSTM", 192, lengths=True),
    "units that fill no panel": lambda: layer("LSTM", 7),
    "GRU": lambda: layer("GRU", 192, linear_before_reset=1),
}


def run_and_check(model, path, **options):
    """The program's steps."""
    session = onnxkiln.InferenceSession(onnxkiln.compile(model, path, **options).path)
    (steps, *_), _, (ways, _, units) = (port.shape for port in session.get_inputs())
    steps = steps if steps == 1 else 4
    for batch in (1, 9):
        lengths = np.arange(batch, dtype=np.int32) % steps + 1
        feeds = {"x": normal(steps, batch, 5), "n": lengths, "start": normal(ways, batch, units)}
        assert_close(session.run(None, feeds), reference(model)(feeds))
    return session.manifest.steps


@pytest.mark.parametrize("name", LAYERS)
def test_a_step_is_one_gated_kernel(name, tmp_path):
    model = LAYERS[name]()
    assert "gated" in [step.schedule for step in run_and_check(model, tmp_path / "m.kiln")]
    function = import_model(model, CompileOptions()).function
    run_passes(function, level=3)
    kernels = [node for block in function.body.blocks() for node in block.nodes if node.op is FUSED]
    cells = [k for k in kernels if any(n.attrs.get("fn") == "tanh" for n in k.regions[0].nodes)]
    assert {len(cell.results) for cell in cells} == {len(model.graph.output) - 1}


@pytest.mark.long
@pytest.mark.parametrize("options", [{"opt_level": k} for k in range(3)] + [{"parallel": True}])
@pytest.mark.parametrize("name", ["both directions", "lengths"])
def test_the_states_are_right_with_other_options(name, options, tmp_path):
    run_and_check(LAYERS[name](), tmp_path / "m.kiln", **options)
