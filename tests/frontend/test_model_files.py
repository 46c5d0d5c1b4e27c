"""Files as people really have them, options that act on import, and what errors say."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxkiln import InferenceSession
from onnxkiln.frontend import import_model
from onnxkiln.frontend.reading.files import TensorReader
from onnxkiln.options import CompileOptions
from onnxkiln_runtime import OnnxKilnError
from onnxkiln_runtime.errors import InvalidGraph

from .model_runs import assert_close, interpreted, normal, parse

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9999\n"
X, W = normal(2, 8), normal(8, 8)


def product():
    return parse("g (float[n,8] x) => (float[n,8] y) { p = MatMul(x, w) y = Relu(p) }", w=W)


def assert_is_product(model):
    assert_close(interpreted(model)({"x": X}), [np.maximum(X @ W, 0)])


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "repository" / "model.onnx"
    path.parent.mkdir()
    onnx.save(product(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_external_data_is_mapped(external):
    assert_is_product(external)
    weights = import_model(external).function.body.nodes[0].operands[1].data
    assert not weights.flags.owndata and not weights.flags.writeable


def test_links_into_a_download_cache_work(external, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for name, blob in (("model.onnx", "1a"), ("weights", "2b")):
        (snapshot / name).symlink_to(external.with_name(name).rename(external.with_name(blob)))
    assert_is_product(snapshot / "model.onnx")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_must_stay_in_the_folder(external, tmp_path, way):
    outside = external.with_name("weights").rename(tmp_path / "weights")
    model = onnx.load(external, load_external_data=False)
    if way == "link":
        external.with_name("weights").symlink_to(outside)
    else:
        location = "../weights" if way == "relative" else str(outside)
        model.graph.initializer[0].external_data[0].value = location
    external.write_bytes(model.SerializeToString())
    with pytest.raises(OnnxKilnError, match="outside the model's folder"):
        import_model(external)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.onnx", None, "cannot read"),
        ("model.onnx", b"", "is empty"),
        ("model.onnx", LFS_POINTER, "git lfs pull"),
        ("model.onnx", b"<!DOCTYPE html>", "not an ONNX model"),
        ("model.onnx", product().SerializeToString()[:200], "cut short"),
        ("weights", None, "is missing"),
        ("weights", b"", "cut short"),
        ("weights", bytes(255), "cut short"),
        ("weights", LFS_POINTER, "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(external, name, content, message):
    external.with_name(name).unlink()
    if content is not None:
        external.with_name(name).write_bytes(content)
    with pytest.raises(OnnxKilnError, match=f"{name}.*{message}|{message}.*{name}"):
        import_model(external)


def test_bytes_cannot_have_external_data(external):
    with pytest.raises(OnnxKilnError, match="pass it as a path"):
        import_model(external.read_bytes())


def test_nodes_may_be_in_any_order_and_unused_ones_do_not_count():
    model = product()
    nodes = [*reversed(model.graph.node), helper.make_node("Mystery", ["p"], ["unused"])]
    model.graph.CopyFrom(
        helper.make_graph(
            nodes, "g", model.graph.input, model.graph.output, model.graph.initializer
        )
    )
    assert_is_product(model)


def test_weights_may_be_sparse():
    model = product()
    parts = [numpy_helper.from_array(x, "w") for x in (W.ravel(), np.arange(64))]
    model.graph.ClearField("initializer")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, W.shape))
    assert_is_product(model)


@pytest.mark.parametrize(("version", "inputs"), [(3, ["x"]), (4, ["x", "w"])])
def test_listed_weights_are_overridable_after_ir_version_3(version, inputs):
    model = product()
    model.ir_version = version
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, W.shape))
    assert [port.name for port in import_model(model).inputs] == inputs
    assert_is_product(model)


def test_one_message_lists_every_unsupported_operator():
    model = parse("""g (float[2] x, bool c) => (y) {
        a = First(x)
        b = First(a)
        y = If(c) <then_branch = t () => (d) { d = local.Second(b) },
                   else_branch = e () => (f) { f = Relu(b) }>
    }""")
    with pytest.raises(OnnxKilnError, match=r"First.*nodes 'a', 'b'\n.*local::Second.*node 'd'"):
        import_model(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = MatMul(x, x)", r"node 'y' \(MatMul\).*is 3 but must be 2"),
        ("y = Relu(nowhere)", "node 'y'.*nothing makes the value 'nowhere'"),
        ("y = Relu(z) z = Relu(y)", "cycle"),
        ("y = Relu(x) y = Neg(x)", "both make 'y'"),
        ("y = Relu<size = 1>(x)", "node 'y'.*no attribute 'size'"),
        ("y = Concat(x, x)", "node 'y'.*'axis' is missing"),
        ("y = Add(x)", "node 'y'.*is missing"),
        ("y = Softmax<axis = 2>(x)", "node 'y'.*axis 2 is out of range"),
        ("y = DepthToSpace<blocksize = 2>(x)", "node 'y'.*not valid"),
        ("y = Cast<to = 14>(x)", "node 'y'.*complex"),
    ],
)
def test_a_broken_graph_is_explained(nodes, message):
    with pytest.raises(OnnxKilnError, match=message):
        import_model(parse(f"g (float[2,3] x) => (y) {{ {nodes} }}"))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(OnnxKilnError, match=r"Relu \(opset 99\)"):
        import_model(parse("g (float[2] x) => (y) { y = Relu(x) }", opset=99))


def test_sizes_are_fixed_by_name_or_denotation():
    model = product()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    for options in ({"dims": {"n": 5}}, {"denotations": {"data_batch": 5}}):
        imported = import_model(model, CompileOptions(**options))
        assert imported.inputs[0].shape == imported.outputs[0].shape == [5, 8]
    with pytest.raises(OnnxKilnError, match=r"'m' \(named sizes: n\)"):
        import_model(model, CompileOptions(dims={"m": 5}))


def test_an_inner_tensor_can_be_kept():
    assert_close(interpreted(product(), keep=["p"])({"x": X}), [np.maximum(X @ W, 0), X @ W])
    with pytest.raises(OnnxKilnError, match="no tensor 'q' to keep"):
        import_model(product(), CompileOptions(keep=["q"]))


def test_a_long_chain_meets_no_recursion_limit():
    nodes = " ".join(f"x{k + 1} = Neg(x{k})" for k in range(3001))
    model = parse(f"g (float[n] x0) => (x3001) {{ {nodes} }}")
    assert len(import_model(model).function.body.nodes) == 3001


@pytest.mark.parametrize("length", [None, 0, "exact"])
@pytest.mark.parametrize("name", ["int4", "uint2", "float4_e2m1fn", "float6_e2m3fn", "int8"])
def test_packed_external_data_needs_no_length(tmp_path, name, length):
    expected = (np.arange(15) % 4).astype(name).reshape(3, 5)
    tensor = numpy_helper.from_array(expected, "w")
    (tmp_path / "data").write_bytes(b"\xff" * 3 + tensor.raw_data + b"\xff" * 20)
    length = len(tensor.raw_data) if length == "exact" else length
    onnx.external_data_helper.set_external_data(tensor, "data", 3, length)
    tensor.ClearField("raw_data")
    actual = TensorReader(tmp_path / "model.onnx").dense(tensor)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Softmax<axis = 1.0>(x)", "'axis' must be INT, not FLOAT"),
        ('Gemm<transB = "0">(x, x)', "'transB' must be INT, not STRING"),
        ("Transpose<perm = 1>(x)", "'perm' must be INTS, not INT"),
        ('com.microsoft.FusedMatMul<transB = "0">(x, x)', "'trans_b' must be of type int"),
    ],
)
def test_attributes_have_their_types(node, message):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 19, "com.microsoft" : 1]>'
        f"g (float[4, 4] x) => (float[4, 4] y) {{ y = {node} }}"
    )
    with pytest.raises(InvalidGraph, match=f"node 'y'.*{message}"):
        import_model(model)


def test_text_may_have_any_encoding():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 19], producer_name: "ZZ", doc_string: "ZZ",
         metadata_props: ["ZZ" : "ZZ", "a" : "b"]>
        gZZ (float[nZZ] x, int64[k] iZZ) => (float[k] yZZ) <float[1] wZZ = {2}> {
            [mZZ] tZZ = Mul(x, wZZ)
            yZZ = Gather(tZZ, iZZ)
        }""")
    model.graph.doc_string = model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "ZZ"
    session = InferenceSession(model.SerializeToString().replace(b"ZZ", b"\xe9."))
    assert session.get_modelmeta().custom_metadata_map == {"\ufffd.": "\ufffd.", "a": "b"}
    assert session.run(["y\ufffd."], {"x": [1, 2], "i\ufffd.": [1]}) == [4]
