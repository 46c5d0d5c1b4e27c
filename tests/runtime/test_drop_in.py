"""Each test here runs, unchanged, under both onnxruntime and onnxkiln."""

import importlib
import json
import os
import queue
import threading
from pathlib import Path

import numpy as np
import pytest
from small_models import BIAS, check_dense, counter, dense_input, divide_and_pick, parse

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
CPU = "CPUExecutionProvider"
X = dense_input()


@pytest.fixture(params=["onnxruntime", "onnxkiln"])
def ort(request):
    return importlib.import_module(request.param)


@pytest.fixture
def session(ort, dense_path):
    return ort.InferenceSession(str(dense_path), providers=[CPU])


def open_text(ort, text):
    return ort.InferenceSession(parse(text).SerializeToString())


def error_name(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.type.__name__


def test_run(ort, dense_path):
    for source in (dense_path, dense_path.read_bytes()):
        session = ort.InferenceSession(source)
        for batch in (1, 5):
            outputs = session.run(None, {"x": dense_input(batch)})
            assert type(outputs) is list and all(type(out) is np.ndarray for out in outputs)
            check_dense(outputs, dense_input(batch))


def test_stray_keywords_and_telemetry(ort, dense_path):
    ort.disable_telemetry_events()
    check_dense(ort.InferenceSession(dense_path, device="cpu").run(None, {"x": X}), X)


def test_outputs_by_name(session):
    check_dense(session.run(["best", "y"], {"x": X})[::-1], X)
    check_dense(session.run([], {"x": X}), X)
    assert len(session.run(["best"], {"x": X})) == 1


def test_lists_strides_and_empty_batches(session):
    for x in (X.tolist(), np.asfortranarray(X)):
        check_dense(session.run(None, {"x": x}), X)
    assert session.run(["y"], {"x": X[:0]})[0].shape == (0, 3)


def test_descriptions(session):
    def described(args):
        return [(arg.name, arg.type, arg.shape) for arg in args]

    assert described(session.get_inputs()) == [("x", "tensor(float)", ["batch", 4])]
    assert described(session.get_overridable_initializers()) == [("bias", "tensor(float)", [3])]
    assert described(session.get_outputs()) == [
        ("y", "tensor(float)", ["batch", 3]),
        ("best", "tensor(int64)", ["batch"]),
    ]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.domain) == ("tests", "dense", "example")
    assert (meta.description, meta.graph_description) == ("One layer.", "Its graph.")
    assert (meta.version, meta.custom_metadata_map) == (7, {"colour": "red"})


def test_an_initializer_can_be_overridden(session):
    check_dense(session.run(None, {"x": X, "bias": 3 * BIAS}), X, bias=3 * BIAS)
    check_dense(session.run(None, {"x": X}), X)


def test_providers(ort, session, dense_path):
    assert session.get_providers() == [CPU] and session.get_provider_options() == {CPU: {}}
    assert CPU in ort.get_available_providers() and ort.get_device() in ("CPU", "GPU")
    assert "CUDAExecutionProvider" in ort.get_all_providers()
    assert ort.get_ep_devices()[0].device.type == ort.OrtHardwareDeviceType.CPU
    with pytest.warns(UserWarning, match="QNNExecutionProvider"):
        fallen = ort.InferenceSession(dense_path, providers=["QNNExecutionProvider", CPU])
    assert fallen.get_providers() == [CPU]
    session.set_providers([(CPU, {})])
    check_dense(session.run(None, {"x": X}), X)


@pytest.mark.filterwarnings("ignore:.* provider ")
@pytest.mark.parametrize(
    ("providers", "options"), [(CPU, None), ([CPU], [None]), ([CPU], [{}, {}]), ([[CPU, {}]], None)]
)
def test_malformed_providers_fall_back_to_the_cpu(ort, dense_path, providers, options):
    session = ort.InferenceSession(dense_path, None, providers, options)
    assert session.get_providers() == [CPU]
    with pytest.raises((ValueError, RuntimeError)):
        ort.InferenceSession(dense_path, None, providers, options, enable_fallback=False)


def test_providers_in_the_options(ort, dense_path):
    options = ort.SessionOptions()
    assert not options.has_providers()
    options.add_provider_for_devices(ort.get_ep_devices()[:1], {})
    assert options.has_providers()
    assert ort.InferenceSession(dense_path, options).get_providers() == [CPU]


def test_private_attributes_that_libraries_read(ort, session, dense_path):
    assert (session._model_path, session._model_bytes) == (str(dense_path), None)
    assert (session._providers, session._provider_options) == ([CPU], {CPU: {}})
    assert [arg.name for arg in session._inputs_meta + session._outputs_meta] == ["x", "y", "best"]
    assert session._model_meta.version == 7 and session._sess_options.enable_mem_pattern
    in_memory = ort.InferenceSession(content := dense_path.read_bytes())
    assert (in_memory._model_path, in_memory._model_bytes) == (None, content)


def test_settings_that_change_no_result(ort, dense_path):
    ort.preload_dlls()
    assert ort.get_build_info() and not ort.has_collective_ops()
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = -1
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    run_options.only_execute_path_to_fetches = True
    session = ort.InferenceSession(dense_path, options)
    session.enable_fallback()
    check_dense(session.run(None, {"x": X}, run_options), X)


def test_devices_memory_and_capsules(ort):
    device = ort.OrtDevice.make("cpu", 0)
    assert (device.device_id(), device.device_type(), device.device_vendor_id()) == (0, 0, 0)
    allocator = ort.OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", allocator, 0, ort.OrtMemType.DEFAULT)
    assert (memory.name, memory.device_id, memory.allocator_type) == ("Cpu", 0, allocator)
    assert ort.OrtValue.ortvalue_from_numpy(X, "cpu", 0, vendor_id=-1).device_name() == "cpu"
    value = ort.OrtValue.from_dlpack(X.__dlpack__())
    assert value.data_ptr() == X.ctypes.data and value.shape() == [2, 4]


def test_option_defaults(ort):
    options = ort.SessionOptions()
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert options.execution_mode == ort.ExecutionMode.ORT_SEQUENTIAL
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (0, 0)
    assert options.enable_cpu_mem_arena and options.enable_mem_pattern
    assert options.use_per_session_threads and not options.enable_profiling
    assert (options.logid, options.log_severity_level, options.log_verbosity_level) == ("", -1, 0)
    assert options.profile_file_prefix == "onnxruntime_profile_"
    assert options.optimized_model_filepath == "" and not ort.RunOptions().terminate
    options.add_session_config_entry("key", "value")
    assert options.get_session_config_entry("key") == "value"
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("absent")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


@pytest.mark.filterwarnings("ignore:optimized_model_filepath")
@pytest.mark.parametrize("level", ["DISABLE_ALL", "ENABLE_BASIC", "ENABLE_EXTENDED"])
def test_levels_and_the_saved_model(ort, dense_path, tmp_path, level):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    check_dense(ort.InferenceSession(dense_path, options).run(None, {"x": X}), X)
    check_dense(ort.InferenceSession(tmp_path / "saved.onnx").run(None, {"x": X}), X)


def test_threads_and_memory_options(ort, dense_path):
    options = ort.SessionOptions()
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.intra_op_num_threads = options.inter_op_num_threads = 2
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    session = ort.InferenceSession(dense_path, sess_options=options)
    check_dense(session.run(None, {"x": X}), X)
    assert session.get_session_options().inter_op_num_threads == 2


@pytest.mark.parametrize(("method", "key"), [("name", "batch"), ("denotation", "DATA_BATCH")])
def test_fixed_sizes(ort, dense_path, method, key):
    options = ort.SessionOptions()
    getattr(options, f"add_free_dimension_override_by_{method}")(key, 2)
    session = ort.InferenceSession(dense_path, options)
    assert session.get_inputs()[0].shape == [2, 4]
    check_dense(session.run(None, {"x": X}), X)
    assert error_name(session.run, None, {"x": dense_input(3)}) == "InvalidArgument"


def test_profiling(ort, dense_path, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(dense_path, options)
    for _ in range(2):
        session.run(None, {"x": X})
    assert session.get_profiling_start_time_ns() > 0
    path = session.end_profiling()
    assert path.startswith(str(tmp_path / "trace_")) and path.endswith(".json")
    events = json.loads(Path(path).read_text())
    assert sum(event["name"] == "model_run" for event in events) == 2
    nodes = [event for event in events if event["cat"] == "Node"]
    assert all(node["ph"] == "X" and node["dur"] >= 0 for node in nodes)
    assert {node["args"]["provider"] for node in nodes} == {CPU}
    assert any(
        n["name"] == "argmax_3_kernel_time" and "ArgMax" in n["args"]["op_name"] for n in nodes
    )


def test_values(ort):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array, "cpu", 0)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 4], "tensor(float)", 1)
    assert (value.data_ptr(), value.device_name()) == (array.ctypes.data, "cpu")
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    assert value.tensor_size_in_bytes() == 32
    value.update_inplace(2 * X)
    np.testing.assert_array_equal(array, 2 * X)
    np.testing.assert_array_equal(ort.OrtValue.from_dlpack(array).numpy(), 2 * X)
    np.testing.assert_array_equal(np.from_dlpack(value), 2 * X)
    assert ort.OrtValue.ortvalue_from_shape_and_type([3], np.int32).data_type() == "tensor(int32)"
    halves = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.uint16), 16)
    assert halves.data_type() == "tensor(bfloat16)"


def test_runs_with_values(ort, session):
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    check_dense([out.numpy() for out in session.run_with_ort_values(["y", "best"], feed)], X)
    check_dense(session.run(None, feed), X)


def test_io_binding(ort, session):
    x, y, binding = X.copy(), np.empty((2, 3), np.float32), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_output("best")
    for _ in range(2):
        x *= -2
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        check_dense([y, binding.get_outputs()[1].numpy()], x)
        check_dense(binding.copy_outputs_to_cpu(), x)
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    check_dense([y, session.run(["best"], {"x": X})[0]], X)


def test_run_async(ort, dense_path):
    options, done = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(dense_path, options)
    session.run_async(["y", "best"], {"x": X}, lambda *reply: done.put(reply), "mine")
    outputs, data, error = done.get()
    assert (data, error) == ("mine", "")
    check_dense(outputs, X)
    session.run_async(["y"], {"x": X[:, :3].copy()}, lambda *reply: done.put(reply), None)
    assert "x" in done.get()[2]


def test_terminate_stops_an_endless_loop(ort):
    session, options = ort.InferenceSession(counter().SerializeToString()), ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    assert error_name(session.run, None, {"n": np.array(2**62)}, options) == "Fail"
    options.terminate = False
    assert session.run(None, {"n": np.array(5)}, options) == [5]


def test_errors_have_the_same_names(ort, session, tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    assert error_name(ort.InferenceSession, tmp_path / "absent.onnx") == "NoSuchFile"
    assert error_name(ort.InferenceSession, tmp_path / "text.onnx") == "InvalidProtobuf"
    for feed in ({"x": X.astype(np.float64)}, {"x": X[0]}, {"x": X, "z": X}):
        assert error_name(session.run, None, feed) == "InvalidArgument"
    assert error_name(session.run, ["z"], {"x": X}) == "InvalidArgument"
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {})
    picker, ones = ort.InferenceSession(divide_and_pick().SerializeToString()), np.ones(2, "i4")
    assert error_name(picker.run, None, {"a": ones, "b": ones, "places": [2]}) == "InvalidArgument"
    assert error_name(picker.run, None, {"a": ones, "b": 0 * ones, "places": [0]}) == "Fail"


def test_a_global_seed(ort, monkeypatch):
    monkeypatch.setattr("onnxkiln_runtime.api.options.default_seed", None)

    def noise(seed):
        ort.set_seed(seed)
        session = open_text(
            ort,
            """noise (float[n] x) => (float[n] a, float[n] b) {
                a = RandomUniformLike(x)
                b = RandomUniformLike(x)
            }""",
        )
        return [out.tolist() for out in session.run(None, {"x": BIAS})]

    assert noise(1) == noise(1) != noise(2) and noise(1)[0] != noise(1)[1]


def test_strings(ort):
    session = open_text(
        ort,
        """words (string[n] a, string[n] b) => (bool[n] same, string[m] both) {
            same = Equal(a, b)
            both = Concat<axis = 0>(a, b)
        }""",
    )
    assert session.get_inputs()[0].type == "tensor(string)"
    same, both = session.run(None, {"a": np.array(["é", "b"]), "b": np.array(["é", ""], object)})
    assert (same.tolist(), both.tolist(), both.dtype) == (
        [True, False],
        ["é", "b", "é", ""],
        object,
    )


def test_sequences_and_optionals(ort):
    session = open_text(
        ort,
        """append (seq(float[?, 2]) items, float[n, 2] item, optional(float[k]) maybe)
            => (seq(float[?, 2]) longer, bool given) {
            longer = SequenceInsert(items, item)
            given = OptionalHasElement(maybe)
        }""",
    )
    types = [arg.type for arg in session.get_inputs()]
    assert types == ["seq(tensor(float))", "tensor(float)", "optional(tensor(float))"]
    items = [np.arange(2 * n, dtype=np.float32).reshape(n, 2) for n in (1, 3, 2)]
    feed = {"items": items[:2], "item": items[2]}
    longer, given = session.run(None, feed)
    assert [item.tolist() for item in longer] == [item.tolist() for item in items] and not given
    assert session.run(["given"], feed | {"maybe": BIAS}) == [True]


def test_maps(ort):
    session = open_text(
        ort,
        """relabel (map(string, float) counts) => (seq(map(int64, float)) scores) {
            row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts)
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [5, 7]>(row)
        }""",
    )
    assert session.get_inputs()[0].type == "map(string,tensor(float))"
    assert session.get_outputs()[0].type == "seq(map(int64,tensor(float)))"
    assert session.run(None, {"counts": {"b": 2.0}}) == [[{5: 0.0, 7: 2.0}]]
