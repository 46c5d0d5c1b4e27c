"""Ways to run a model, each a callable from feeds to outputs, and small models to run."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnxkiln
from onnxkiln.frontend import import_model
from onnxkiln_passes.ir.interpret import interpret
from onnxkiln_passes.precision.quantized import quantized
from onnxkiln_runtime.execution import ports
from onnxkiln_runtime.execution.operators import re2_steps
from onnxkiln_runtime.execution.operators.random_keys import RandomKeys
from onnxkiln_runtime.execution.operators.string_steps import STEPS
from onnxkiln_runtime.format.element_types import native_type

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


class Compiled:
    def __init__(self, model):
        self.session = onnxkiln.InferenceSession(model.SerializeToString())

    def __call__(self, feeds):
        return self.session.run(None, feeds)


class Reference(Compiled):
    def __init__(self, model, optimize=False):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.x64quantprecision", "1")
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)


class Interpreted:
    def __init__(self, model):
        self.imported = import_model(model)
        quantized(self.imported.function)
        self.steps = STEPS | re2_steps.STEPS | {"random_key": RandomKeys(0)}

    def nodes(self):
        return [node for block in self.imported.function.body.blocks() for node in block.nodes]

    def __call__(self, feeds):
        table, body = ports.StringTable(self.imported.strings), self.imported.function.body

        def host(name, arrays, config):
            is_text = name != "format_numbers"
            results = self.steps[name](
                *(table.strings(x) if is_text else x for x in arrays), **config
            )
            results = results if isinstance(results, list) else [results]
            return [table.handles(x) if x.dtype == object else x for x in results]

        inputs = self.imported.inputs
        arrays = [x for port in inputs for x in ports.to_native(port, feeds[port.name], table)]
        arrays = [x.view(value.dtype.storage) for x, value in zip(arrays, body.params)]
        results = interpret(self.imported.function, arrays, host)
        typed = (x.view(native_type(value.dtype.name)) for x, value in zip(results, body.results))
        return [ports.from_native(port, typed, table) for port in self.imported.outputs]


def each(names, cases, compiled=1):
    """Interprets every case. The last few are also compiled, among the long tests."""
    rows = [case if "," in names else (case,) for case in cases]
    slow = [pytest.param(Compiled, *row, marks=pytest.mark.long) for row in rows[::-1][:compiled]]
    return pytest.mark.parametrize(f"engine,{names}", [(Interpreted, *row) for row in rows] + slow)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def integers(dtype, *shape, seed=0):
    info = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(info.min, info.max, shape, dtype, True)


def _info(name, array, free):
    shape = [None if axis in free else size for axis, size in enumerate(array.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def make_model(nodes, feeds, constants, outputs, opset=21, ml=3, free=()):
    """`free` lists the axes of the inputs whose sizes are left to run time."""
    graph = helper.make_graph(
        nodes,
        "test",
        [_info(name, array, free) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), (MICROSOFT, 1), (ML, ml))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def one_node(op_type, *inputs, fed=(0,), outputs=1, domain="", opset=21, ml=3, free=(), **attrs):
    """A model and its feeds. The inputs that are not `fed` are constants, or None."""
    names = ["" if x is None else f"x{k}" for k, x in enumerate(inputs)]
    given = {k: x for k, x in enumerate(inputs) if x is not None}
    feeds = {names[k]: x for k, x in given.items() if k in fed}
    constants = {names[k]: x for k, x in given.items() if k not in fed}
    results = [f"y{k}" for k in range(outputs)] if isinstance(outputs, int) else outputs
    node = helper.make_node(op_type, names, results, domain=domain, **attrs)
    return make_model([node], feeds, constants, filter(None, results), opset, ml, free), feeds


def assert_close(actual, expected, steps=0, tolerance=2e-5):
    """Integers may differ by `steps`, but only a few of them."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        if isinstance(theirs, list):
            assert [list(row) for row in ours] == [list(row) for row in theirs]
            ours, theirs = (np.array([[*row.values()] for row in x]) for x in (ours, theirs))
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)
        elif steps:
            np.testing.assert_allclose(ours.astype(int), theirs.astype(int), rtol=0, atol=steps)
            assert np.mean(ours != theirs) < 0.02
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_agrees(engine, model, feeds, **closeness):
    assert_close(engine(model)(feeds), Reference(model)(feeds), **closeness)
