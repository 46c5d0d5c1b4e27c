"""Builds small models, and runs them compiled, interpreted or in ONNX Runtime."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import onnxkiln
import onnxkiln_runtime
from onnxkiln.frontend import import_model
from onnxkiln.options import CompileOptions
from onnxkiln_passes.ir.interpret import interpret
from onnxkiln_passes.manager import run_passes
from onnxkiln_runtime.execution.ports import StringTable, from_native, native_tensors, to_native
from onnxkiln_runtime.format.element_types import native_type


def parse(graph, opset=21, **weights):
    """A model from ONNX's text form."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{graph}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def compiled(model, **options):
    """A function from feeds to outputs."""
    with tempfile.TemporaryDirectory() as folder:
        onnxkiln.compile(model, Path(folder) / "model.kiln", **options)
        session = onnxkiln_runtime.InferenceSession(Path(folder) / "model.kiln")
    return lambda feeds: session.run(None, feeds)


def interpreted(model, opt_level=None, **options):
    """The same with no code generated, which is much quicker for small inputs."""
    imported = import_model(model, CompileOptions(**options))
    if opt_level is not None:
        run_passes(imported.function, level=opt_level)
    types = [tensor.dtype for port in imported.outputs for tensor in native_tensors(port)]

    def run(feeds):
        table, arrays = StringTable(imported.strings), []
        for port in imported.inputs:
            if port.name in feeds:
                arrays += to_native(port, feeds[port.name], table)
            else:
                arrays.append(imported.defaults[port.name].view(native_type(port.dtype)))
        stored = [a.view(x.dtype.storage) for a, x in zip(arrays, imported.function.body.params)]
        results = interpret(imported.function, stored)
        tensors = (np.array(result).view(dtype) for result, dtype in zip(results, types))
        return [from_native(port, tensors, table) for port in imported.outputs]

    return run


def reference(model):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return lambda feeds: session.run(None, feeds)


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    """Tensors, or lists of them: with equal shapes and types, and exact unless they are floats."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple) and len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_close(*pair, rtol, atol)
    else:
        expected = np.asarray(expected)
        expected = expected.astype(object) if expected.dtype.kind == "U" else expected
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
            f"{actual.dtype}{actual.shape} is not {expected.dtype}{expected.shape}"
        )
        if "float" in expected.dtype.name:
            np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol, atol)
        else:
            np.testing.assert_array_equal(actual, expected)
