import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnx import numpy_helper

from onnxkiln.feeds.files import read_feeds, write_npz
from onnxkiln.feeds.fitting import fit_feeds
from onnxkiln.feeds.generate import generate_feeds
from onnxkiln_runtime import OnnxKilnError
from onnxkiln_runtime.errors import InvalidArgument
from onnxkiln_runtime.execution.ports import StringTable, to_native
from onnxkiln_runtime.format.element_types import ONNX_NUMBERS
from onnxkiln_runtime.format.manifest import Port


def port(name, dtype="float32", shape=(2,), **fields):
    return Port(name=name, dtype=dtype, rank=len(shape), shape=shape, **fields)


A, B = np.float32([1, 2]), np.float32([3, 4])
PORTS = [port("a"), port("weight", default={"offset": 0, "shape": [2]}), port("b=c")]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("both.npz", **{"a": A, "b=c": B})
    np.savez("unnamed.npz", A, B)
    np.savez("only-b.npz", **{"b=c": B})
    data = tmp_path / "case" / "test_data_set_0"
    data.mkdir(parents=True)
    (data / "input_2.pb").write_bytes(numpy_helper.from_array(A).SerializeToString())
    (data / "input_10.pb").write_bytes(numpy_helper.from_array(B).SerializeToString())
    (data / "output_0.pb").write_bytes(b"not read")
    (tmp_path / "b.pb").write_bytes(numpy_helper.from_array(B, "b=c").SerializeToString())
    (tmp_path / "empty").mkdir()
    for suffix in ("npz", "npy", "pb"):
        (tmp_path / f"junk.{suffix}").write_text("these are not tensors")
    np.save("pickled.npy", np.array([{}], object), allow_pickle=True)
    np.savez("pickled.npz", a=np.array([{}], object))


@pytest.mark.parametrize(
    "sources",
    [
        ["both.npz"],
        ["unnamed.npz"],
        ["a.npy", "b.npy"],
        ["b=c=b.npy", "a=a.npy"],
        ["only-b.npz", "a.npy"],
        ["b.pb", "a.npy"],
        ["case"],
        ["case/test_data_set_0"],
    ],
)
def test_every_form_gives_the_same_inputs(files, sources):
    np.testing.assert_equal(read_feeds(sources, PORTS), {"a": A, "b=c": B})


def test_an_initializer_is_overridden_only_by_name(files):
    np.testing.assert_equal(read_feeds(["weight=b.npy"], PORTS), {"weight": B})


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["missing.npz"], "Cannot read missing.npz"),
        (["a=missing.npy"], "Cannot read missing.npy"),
        (["z=a.npy"], "no input 'z'"),
        (["both.npz", "a=a.npy"], "given twice"),
        (["both.npz", "a.npy"], "takes only 2"),
        (["empty"], "no input_N.pb"),
        *(([f"junk.{suffix}"], "does not hold tensors") for suffix in ("npz", "npy", "pb")),
        *(([f"pickled.{suffix}"], "does not hold tensors") for suffix in ("npz", "npy")),
    ],
)
def test_bad_sources_are_named(files, sources, message):
    with pytest.raises(OnnxKilnError, match=message):
        read_feeds(sources, PORTS)


def test_a_sequence_is_read_from_test_data(tmp_path):
    (tmp_path / "input_0.pb").write_bytes(numpy_helper.from_list([A, B]).SerializeToString())
    feeds = read_feeds([str(tmp_path)], [port("items", kind="sequence")])
    np.testing.assert_equal(feeds, {"items": [A, B]})


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    name=st.sampled_from(["file", "allow_pickle", "/layer.0/out:0", "../up", "ü"]),
    array=arrays(np.uint8, array_shapes(min_dims=0, min_side=0, max_side=3)),
    dtype=st.sampled_from([np.float32, np.int64, bool, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]),
)
def test_saved_outputs_can_be_read_as_inputs(tmp_path_factory, name, array, dtype):
    path, array = tmp_path_factory.getbasetemp() / "round-trip.npz", array.astype(dtype)
    write_npz(path, {name: array})
    read = read_feeds([str(path)], [port(name, array.dtype.name, array.shape)])[name]
    assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_lists_maps_and_strings_are_saved_without_pickle(tmp_path):
    values = {"s": np.array(["é", ""], object), "l": [A, B], "m": [{7: 0.5}, {7: 1.0}], "n": None}
    write_npz(tmp_path / "out.npz", values)
    expected = {"s": ["é", ""], "l.0": [1, 2], "l.1": [3, 4], "m.7": [0.5, 1.0]}
    assert {k: v.tolist() for k, v in np.load(tmp_path / "out.npz").items()} == expected


@pytest.mark.parametrize("dtype", ONNX_NUMBERS)
@pytest.mark.parametrize("shape", [(), ("batch", None, 3)])
def test_the_runtime_accepts_seeded_inputs_of_every_type(dtype, shape):
    for kind in ("tensor", "sequence", "map"):
        wanted = port("x", dtype, shape, kind=kind)
        if kind != "map" or dtype == "float32":
            assert to_native(wanted, generate_feeds([wanted], {})["x"], StringTable([]))


def test_seeded_inputs_suit_a_decoder_and_an_image_model():
    ports = [
        port("input_ids", "int64", ("batch_size", "sequence_length")),
        port("attention_mask", "int64", ("batch_size", "past_sequence_length + 1")),
        port("position_ids", "int64", ("batch_size", "sequence_length")),
        port("past.0.key", shape=("batch_size", 4, "past_sequence_length", 8)),
        port("pixels", shape=("batch_size", "num_channels", "height", "width")),
        port("channels_last", shape=(None, None, None, 3)),
        port("state", shape=(2, None, 8)),
    ]
    feeds = generate_feeds(ports, {"batch_size": 2})
    shapes = [(2, 64), (2, 64), (2, 64), (2, 4, 0, 8), (2, 3, 224, 224), (1, 224, 224, 3)]
    assert [value.shape for value in feeds.values()] == [*shapes, (2, 1, 8)]
    assert feeds["attention_mask"].all() and feeds["position_ids"][1].tolist() == [*range(64)]
    np.testing.assert_equal(generate_feeds(ports, {"batch_size": 2}), feeds)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 30), st.sampled_from([1, 2, 4])), min_size=3, max_size=3))
def test_sizes_are_fitted_to_checks_of_their_multiples(checks):
    def run(feeds):
        for axis, (wanted, factor) in enumerate(checks):
            if (found := feeds["x"].shape[1 + axis]) != wanted:
                error = InvalidArgument("refused")
                error.check = axis, found * factor, wanted * factor
                raise error
        return "ran"

    ports = [port("x", shape=("batch", "seq_a", "seq_b", "seq_c"))]
    feeds, result = fit_feeds(ports, {"batch": 2}, run)
    assert result == "ran" and feeds["x"].shape == (2, *(wanted for wanted, _ in checks))


def test_an_impossible_size_is_refused():
    with pytest.raises(OnnxKilnError, match="Cannot make input 'x'"):
        generate_feeds([port("x", shape=("n", "n"))], {"n": 10**12})
