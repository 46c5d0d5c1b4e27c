"""The WebGPU provider's limits, and how it is chosen."""

import os
import sys

import numpy as np
import pytest

import onnxkiln
import onnxkiln_runtime as rt
from onnxkiln_runtime.errors import EPFail, Unsupported
from onnxkiln_runtime.gpu import webgpu
from tests.frontend.model_runs import assert_close, normal, parse

from .gpu_models import dense, dense_of

pytestmark = pytest.mark.long

WEBGPU, CPU = "WebGpuExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def limits(monkeypatch):
    return lambda name, value: monkeypatch.setitem(webgpu.shared_device(0).limits, name, value)


@pytest.fixture
def software(monkeypatch):
    adapters = [a for a in webgpu._adapters() if a.info["adapter_type"] == "CPU"]
    monkeypatch.setattr(webgpu, "_adapters", lambda: adapters)
    monkeypatch.setattr(webgpu, "shared_device", webgpu.Adapter)


def test_tensors_beyond_one_binding_and_blocks_beyond_one_axis_are_split(build, limits):
    limits("max-storage-buffer-binding-size", 2048)
    limits("max-compute-workgroups-per-dimension", 2)
    session, x = rt.InferenceSession(build(dense(), "webgpu")), normal(41, 24)
    assert_close(session.run(None, {"x": x})[0], dense_of(x))
    with pytest.raises(Unsupported, match="the adapter allows"):
        session.run(None, {"x": normal(9000, 24)})
    narrow = parse("g (int64[n] a) => (int8[n] y) { y = Cast<to = 3>(a) }")
    a = np.arange(-1000, 1501)
    (y,) = rt.InferenceSession(build(narrow, "webgpu")).run(None, {"a": a})
    assert_close(y, a.astype("i1"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_does_not_hang(build):
    session = rt.InferenceSession(build(dense(), "webgpu"))
    if not (child := os.fork()):
        try:
            session.run(None, {"x": normal(1, 24)})
        finally:
            os._exit(0 if isinstance(sys.exception(), EPFail) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_software_adapter_is_used_only_when_the_target_is_named(software):
    model, x = dense().SerializeToString(), normal(2, 24)
    assert WEBGPU not in rt.get_available_providers()
    with pytest.warns(UserWarning, match="software"):
        assert onnxkiln.InferenceSession(model, providers=[WEBGPU]).get_providers() == [CPU]
    session = onnxkiln.InferenceSession(model, compile_options={"target": "webgpu"})
    assert session.get_providers() == [WEBGPU, CPU]
    assert_close(session.run(None, {"x": x})[0], dense_of(x))


def test_a_loop_that_the_adapter_cuts_short_is_an_error(build, software):
    graph = """g (float[2, 64] x, int64[n, 1] i, float[n, 64] u) => (float[2, 64] y) {
        y = ScatterND<reduction = "add">(x, i, u) }"""
    session, count = rt.InferenceSession(build(parse(graph), "webgpu")), 70_000
    feed = {"x": np.zeros((2, 64), "f4"), "i": np.zeros((count, 1), "i8")}
    try:
        (y,) = session.run(None, feed | {"u": np.ones((count, 64), "f4")})
    except Unsupported as error:
        assert "cut short" in str(error)
    else:
        assert (y[0] == count).all()
