"""Inputs, values, options and providers, where onnxkiln does more than ONNX Runtime."""

import logging
import pickle
import warnings

import numpy as np
import pytest
import stand_in
from stand_in import WEIGHT, feed, open_session

import onnxkiln_runtime as rt
from onnxkiln_runtime import OrtValue, Provider, errors
from onnxkiln_runtime.format.manifest import Port

X = np.arange(6)
CONTROL = feed()["control"]
CPU = "CPUExecutionProvider"


@pytest.fixture(scope="module")
def session(artifact):
    return rt.InferenceSession(artifact)


@pytest.mark.parametrize(
    "x",
    [
        np.frombuffer(X.tobytes(), np.int64),
        X.repeat(2)[::2],
        X[::-1].copy()[::-1],
        np.frombuffer(b"\0" + X.tobytes(), np.int64, offset=1),
        X.astype(">i8"),
        X.astype(np.longlong),
        pickle.loads(pickle.dumps(X)),
        X.view(np.memmap),
        X.tolist(),
        tuple(map(float, X)),
        OrtValue.ortvalue_from_numpy(X),
    ],
)
def test_any_layout_gives_the_right_result(session, x):
    [y] = session.run(None, {"x": x, "control": CONTROL})
    np.testing.assert_array_equal(y, X + WEIGHT, strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, r"Required inputs \['control'\] are missing"),
        ({"z": X, "control": CONTROL}, "Invalid input name 'z'"),
        (feed() | {"z": X}, "Invalid input name 'z'"),
        (feed() | {"x": X.astype("i4")}, r"'x' has type tensor\(int32\), .* tensor\(int64\)"),
        (feed() | {"x": X[None]}, "'x' has rank 2"),
        (feed() | {"control": X}, r"'control' has shape \[6\].* must have size 3"),
        (feed() | {"x": [1.5]}, "'x' has type"),
        (feed() | {"x": ["1"]}, "'x' has type"),
        (feed() | {"x": [2**70]}, "'x' has type"),
        (feed() | {"x": [[1], [2, 3]]}, "'x' is not a tensor"),
        (feed() | {"x": None}, "'x' must be an array or a list"),
        ([X, CONTROL], "must be a dict"),
    ],
)
def test_wrong_inputs(session, inputs, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        session.run(None, inputs)


def test_types_of_the_same_width_are_told_apart(tmp_path):
    import ml_dtypes

    x = Port(name="x", dtype="float8_e4m3fn", rank=1)
    path = stand_in.write(tmp_path / "m.kiln", inputs=[x, stand_in.MANIFEST.inputs[1]])
    session = rt.InferenceSession(path)
    assert session.run(None, feed() | {"x": np.zeros(0, ml_dtypes.float8_e4m3fn)})[0].size == 0
    for wrong in (ml_dtypes.float8_e4m3fnuz, ml_dtypes.int4, np.uint8, "V1"):
        with pytest.raises(errors.InvalidArgument, match="'x' has type"):
            session.run(None, feed() | {"x": np.zeros(0, wrong)})


def test_values_from_buffers_lists_scalars_and_strings():
    memory = bytearray(X.tobytes())
    shared = OrtValue.from_buffer(memory, [2, 3], np.int64)
    memory[0] = 9
    assert shared.numpy().tolist() == [[9, 1, 2], [3, 4, 5]]
    made = [OrtValue.from_data(data) for data in ([[1.5], [2]], 3, "text", [True])]
    assert [(value.data_type(), value.shape()) for value in made] == [
        ("tensor(float)", [2, 1]),
        ("tensor(int64)", []),
        ("tensor(string)", []),
        ("tensor(bool)", [1]),
    ]
    assert OrtValue.from_data([1, 2], np.uint8).numpy().tobytes() == b"\1\2"
    assert np.from_dlpack(shared).ctypes.data == shared.data_ptr()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: OrtValue.from_buffer(bytes(7), [2], np.float32),
        lambda: OrtValue.from_buffer(bytes(8), [2], np.float32).update_inplace(np.ones(2, "f")),
        lambda: OrtValue.from_data([300], np.uint8),
        lambda: OrtValue.from_data([[1], [2, 3]]),
        lambda: OrtValue.from_dlpack("text"),
        lambda: OrtValue.ortvalue_from_shape_and_type([-1], np.float32),
        lambda: OrtValue.ortvalue_from_shape_and_type([1], 999),
        lambda: OrtValue.ortvalue_from_numpy(X, "cuda"),
        lambda: stand_in.options(intra_op_num_threads=-2),
        lambda: stand_in.options(graph_optimization_level=7),
        lambda: rt.SessionOptions().add_free_dimension_override_by_name("n", 1.5),
        lambda: rt.InferenceSession(7),
    ],
)
def test_misuse_is_our_error(misuse):
    with pytest.raises(rt.OnnxKilnError):
        misuse()


def test_use_after_close_is_an_error(artifact):
    with rt.InferenceSession(artifact) as session, OrtValue.ortvalue_from_numpy(X) as value:
        inputs = {"x": value, "control": CONTROL}
        assert session.run(None, inputs)[0][0] == WEIGHT
    for use in (
        value.numpy,
        value.data_ptr,
        lambda: session.run(None, feed()),
        lambda: rt.InferenceSession(artifact).run(None, inputs),
    ):
        with pytest.raises(errors.OnnxKilnError, match="has been closed"):
            use()


def test_one_buffer_can_be_both_input_and_output(session):
    state, binding = OrtValue.ortvalue_from_numpy(X.copy()), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_cpu_input("control", CONTROL)
    binding.bind_ortvalue_output("y", state)
    for _ in range(3):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(state.numpy(), X + 3 * WEIGHT)


def test_a_small_output_buffer_is_never_overrun(session):
    memory, binding = np.zeros(6, np.int64), session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("control", CONTROL)
    binding.bind_output("y", "cpu", 0, np.int64, [5], memory.ctypes.data)
    with pytest.raises(errors.InvalidArgument, match=r"shape \[6\], but its buffer"):
        session.run_with_iobinding(binding)
    assert not memory.any()


def test_options_are_copied(artifact):
    options = stand_in.options(intra_op_num_threads=1)
    options.add_session_config_entry("key", "first")
    session = rt.InferenceSession(artifact, options)
    options.intra_op_num_threads = 2
    options.add_session_config_entry("key", "second")
    kept = session.get_session_options()
    assert (kept.intra_op_num_threads, kept.session_config_entries()) == (1, {"key": "first"})


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"graph_optimization_level": 1}, "opt_level=1"),
        ({"execution_mode": 1}, "parallel=True"),
        ({"enable_mem_pattern": False}, "mem_pattern=False"),
    ],
)
def test_options_must_agree_with_an_artifact(artifact, settings, advice):
    open_session(artifact, graph_optimization_level=99, execution_mode=0, enable_mem_pattern=True)
    with pytest.raises(errors.InvalidArgument, match=f"{next(iter(settings))} .*{advice}"):
        open_session(artifact, **settings)


def test_fixed_sizes_must_agree_with_an_artifact(artifact, tmp_path):
    def load(path, method, name, size):
        options = rt.SessionOptions()
        getattr(options, f"add_free_dimension_override_by_{method}")(name, size)
        rt.InferenceSession(path, options)

    fixed = stand_in.write(tmp_path / "m.kiln", options={"dims": {"n": 4}})
    load(fixed, "name", "n", 4)
    load(artifact, "name", "absent", 4)
    for wrong in [
        (fixed, "name", "n"),
        (artifact, "name", "n"),
        (artifact, "denotation", "data_batch"),
    ]:
        with pytest.raises(errors.InvalidArgument, match="recompile"):
            load(*wrong, 5)


@pytest.mark.parametrize(
    ("severity", "verbosity", "beginnings"),
    [(2, 0, []), (1, 0, ["Loaded"]), (0, 0, ["Loaded", "Ran"]), (0, 1, ["Loaded", "Ran", "add:"])],
)
def test_logging(artifact, caplog, severity, verbosity, beginnings):
    settings = {"log_severity_level": severity, "log_verbosity_level": verbosity}
    open_session(artifact, logid="mine", **settings).run(None, feed([1]))
    assert [record.message.split()[0] for record in caplog.records] == beginnings
    assert {record.name for record in caplog.records} <= {"onnxkiln.mine"}


def test_a_run_can_have_its_own_log(session, caplog):
    options = rt.RunOptions()
    options.logid, options.log_severity_level = "request", 0
    session.run(None, feed([1]), options)
    assert [(r.name, r.levelno) for r in caplog.records] == [("onnxkiln.request", logging.DEBUG)]


def test_profile_gives_each_execution_of_a_step(session):
    times = session.profile(feed(X, a=3))
    assert [(t.step.name, t.flops, t.bytes) for t in times] == [("add", 12, 96)] * 3
    assert times[0].start_ns == 0 and times[1].start_ns >= times[0].duration_ns > 0


@pytest.mark.parametrize("provider", list(Provider))
def test_every_provider_is_recognised_and_none_is_claimed(artifact, caplog, provider):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        session = rt.InferenceSession(artifact, providers=[(provider.value, {"device_id": 0})])
    assert session.get_provider_options() == {CPU: {}}
    stands_in = provider.name in {"DNNL", "OPENVINO", "XNNPACK", "ACL", "ARMNN", "TVM"}
    assert (provider.value in caplog.text) == stands_in
    assert len(warned) == (not stands_in and provider is not Provider.CPU)


def test_devices_are_the_real_hardware():
    first = rt.get_ep_devices()[0]
    assert (first.ep_name, first.device.type) == (CPU, rt.OrtHardwareDeviceType.CPU)
    assert first.device.vendor and {"sse2", "neon"} & set(first.device.metadata["features"].split())
    gpus = [d for d in rt.get_ep_devices() if d.device.type == rt.OrtHardwareDeviceType.GPU]
    assert {device.ep_name for device in (first, *gpus)} == set(rt.get_available_providers())
