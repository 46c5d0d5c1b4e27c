"""Each test shows a fault of TVM's. When one fails, delete it and the work-around that it names."""

import inspect
import math
import os
import subprocess
import sys

import pytest
import tvm
import tvm_ffi
from tvm import rpc, tirx

from onnxkiln.codegen import tir
from onnxkiln.codegen.target import find_target
from onnxkiln.codegen.tir import llvm
from onnxkiln.codegen.tir.builder import FunctionBuilder
from onnxkiln.codegen.tir.device import DeviceBuilder

ZERO = tir.integer(0)


def module(function, opt_level=0):
    return llvm.build_module([function], find_target("x86-64-v3").llvm_options(opt_level))


def storing(compute, scalar="int64"):
    """A function that stores `compute(builder, x, y)`, of two elements of this type."""
    f = FunctionBuilder("f", 2)
    source = f.array_at(f.parameters[0], scalar)
    value = compute(f, f.bind(tir.load(source, 0)), f.bind(tir.load(source, 1)))
    element, _, lanes = tir.type_of(value).partition("x")
    position = tir.ramp(ZERO, int(lanes)) if lanes else ZERO
    f.store(f.array_at(f.parameters[1], element), position, value)
    return f.finish()


def llvm_text(compute, scalar="int64"):
    return module(storing(compute, scalar)).inspect_source("ll")


def on_device(compute):
    f = DeviceBuilder("f")
    with f.grid(32) as (block, _):
        f.call("use", compute(f, block))
    return f


def divided_by_zero(bind, x):
    return bind(tir.divide(x, bind(tir.subtract(x, x))))


def test_the_analyser_writes_out_earlier_variables():
    """`FunctionBuilder.bind`."""
    with pytest.raises(Exception, match="Divide by zero"):
        llvm_text(lambda f, x, _: divided_by_zero(f._variable, x))
    assert "sdiv" in llvm_text(lambda f, x, _: divided_by_zero(f.bind, x))


@pytest.mark.long
def test_a_vector_of_bfloat16_crashes_the_code_generator():
    """`scalars._wrapper`."""
    program = """if True:
        from test_tvm_workarounds import llvm_text, tir
        halves = lambda word: tir.reinterpret("bfloat16x8", tir.splat(word, 4))
        absolute = lambda word: tir.intrinsic("bfloat16x8", "llvm.fabs", halves(word))
        print("building", flush=True)
        llvm_text(lambda _, x, __: tir.reinterpret("int32x4", absolute(x)), "int32")
    """
    command = [sys.executable, "-c", program]
    ended = subprocess.run(command, cwd=os.path.dirname(__file__), capture_output=True, text=True)
    assert ended.stdout == "building\n" and ended.returncode < 0


def test_the_analyser_reads_device_code_too():
    """`DeviceBuilder._hidden`."""
    with pytest.raises(Exception, match="Divide by zero"):
        on_device(lambda f, x: divided_by_zero(f._variable, x)).wgsl([])
    assert " / " in on_device(lambda f, x: divided_by_zero(f.bind, x)).wgsl([])


def test_the_analyser_fails_on_a_vector_of_conditions():
    """`FunctionBuilder._hidden`, which holds conditions as bytes."""

    def selected(bind, x, y):
        a, b = tir.ramp(x, 4), tir.splat(y, 4)
        return tir.select(bind(tir.less(a, b)), a, b)

    with pytest.raises(Exception, match="Check failed"):
        llvm_text(lambda f, x, y: selected(f._variable, x, y))
    assert "select <4 x i1>" in llvm_text(lambda f, x, y: selected(f.bind, x, y))


def test_a_product_is_fused_into_a_sum():
    """The fence in `scalars.lower`."""
    function = storing(lambda _, x, y: tir.add(tir.multiply(x, y), y), "float32")
    assert "vfmadd" in module(function, opt_level=2).inspect_source("asm")


def test_unsigned_sums_are_said_never_to_wrap():
    """The widening in `scalars.lower`."""
    assert "add nuw i32" in llvm_text(lambda _, x, y: tir.add(x, y), "uint32")


def test_conditions_are_compared_as_floats():
    """The bool `xor` and `equal` of `expansions.expand`."""
    with pytest.raises(Exception, match="FCmp"):
        llvm_text(lambda _, x, y: tir.cast("uint8", tir.equal(tir.less(x, y), tir.less(y, x))))


def test_a_reinterpreted_zero_is_a_null_pointer():
    """`tir.reinterpret`."""

    def zero(reinterpret):
        return llvm_text(lambda *_: reinterpret("float32", tir.integer(0, "int32")))

    with pytest.raises(Exception, match="requires pointer"):
        zero(tirx.reinterpret)
    assert "store float 0" in zero(tir.reinterpret)


def test_a_function_returns_only_zero():
    """`FunctionBuilder.fail`, and the word before a record that says why a kernel failed."""
    f = FunctionBuilder("f", 1)
    with f.if_(tir.less(f.parameters[0], ZERO)):
        f.emit(tirx.Return(tir.integer(1, "int32")))
    with pytest.raises(Exception, match="return"):
        module(f.finish())


def test_the_simplifier_is_not_ieee_safe():
    """`llvm.build_module`, which runs no pass. Infinity minus itself is not zero."""
    x = tir.variable("x", "float32")
    assert isinstance(tvm.sym.Analyzer().simplify(tir.subtract(x, x)), tirx.FloatImm)


def test_wgsl_floats_are_printed_inexactly():
    """`Scalars.constant` of the GPU, which writes a float by its bits."""

    def printed(value):
        return on_device(lambda *_: tirx.FloatImm("float32", value)).wgsl([])

    assert printed(1.0) == printed(1 + 2**-23)
    assert "use(inff)" in printed(math.inf)


def test_cuda_source_is_compiled_where_there_is_a_driver():
    """`device._source_only`. A driver registers the function that stands in here."""
    name = "ffi.Module.create.cuda"
    driver = tvm_ffi.get_global_func(name, allow_missing=True)

    def create(*_):
        raise RuntimeError("compiling")

    tvm_ffi.register_global_func(name, create, override=True)
    try:
        with pytest.raises(RuntimeError, match="compiling"):
            on_device(lambda _, x: x)._build([], kind="cuda", arch="sm_80")
        environment = dict(os.environ)
        assert on_device(lambda _, x: x).cuda([]).startswith('extern "C" __global__')
        assert os.environ == environment
    finally:
        tvm_ffi.remove_global_func(name)
        if driver:
            tvm_ffi.register_global_func(name, driver)


def test_cuda_source_has_a_preamble(monkeypatch):
    """`DeviceBuilder.cuda`, which cuts it off."""
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    built = on_device(lambda _, x: x)._build([], kind="cuda", arch="sm_80")
    assert "#include" in built.inspect_source("cuda")


def test_the_tracker_client_has_no_time_limit():
    """`rpc.count_workers`, which speaks the tracker's wire format."""
    assert list(inspect.signature(rpc.connect_tracker).parameters) == ["url", "port"]


def test_the_server_listens_in_another_process():
    """`rpc.serve_worker`, which starts the server's inner state by itself."""
    assert "PopenWorker(" in inspect.getsource(rpc.Server.__init__)
