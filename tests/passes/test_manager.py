"""Levels, dumps, origins, and the memory and time that passes take."""

import tracemalloc

import numpy as np
import pytest

from onnxkiln_passes import manager
from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir import primitives as p
from onnxkiln_passes.ir.builder import building, current, trace
from onnxkiln_passes.ir.control import FUSED, branch
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.graph import Function, Origin, Type
from onnxkiln_passes.ir.interpret import interpret
from onnxkiln_passes.ir.parse import parse_function
from onnxkiln_passes.ir.sizes import less
from onnxkiln_passes.ir.text import print_function
from onnxkiln_passes.rewrite import EndlessRewrite, rewrite, rule

from .programs import assert_same_results

ATTENTION = """
func main(%q: f32[s, 4], %k: f32[t, 4]) {
  %a = attention(%q, %k, %k, f32[](0.0), bool[](True), f32[](0.0), nan_to_zero=False, scale=0.5, softcap=0.0)
  %b = neg(%a)
  %c = neg(%b)
  return %c
}"""  # noqa: E501


def built(body, *shape):
    """A function of one float32 tensor. A size of None is symbolic."""
    function = Function()
    with building(function):
        sizes = tuple(function.fresh_symbol() if n is None else n for n in shape)
        function.body = trace(lambda x: [body(x)], [Type(F32, sizes)])
    return function


def nodes_of(function):
    return [node for block in function.body.blocks() for node in block.nodes]


@pytest.mark.parametrize(
    ("level", "expected"),
    [(0, {"matmul", "softmax", "neg"}), *((n, {"attention", "fused"}) for n in (1, 2, 3))],
)
def test_level_zero_only_spells_out_attention(level, expected):
    function, seen = parse_function(ATTENTION), []
    seconds = manager.run_passes(function, level=level, after=lambda name, _: seen.append(name))
    names = {node.attrs.get("fn", node.op.name) for node in nodes_of(function)}
    assert names & {"matmul", "softmax", "neg", "attention", "fused"} == expected
    assert seen == list(seconds)
    assert assert_same_results(ATTENTION, function)


def test_each_dump_parses_and_computes_the_same(tmp_path):
    seconds = manager.run_passes(parse_function(ATTENTION), level=3, dump=tmp_path / "ir")
    dumps = sorted((tmp_path / "ir").iterdir())
    assert [path.stem[3:] for path in dumps] == ["frontend", *seconds]
    for path in dumps:
        assert assert_same_results(ATTENTION, parse_function(path.read_text()))


def test_verification_names_the_pass_that_broke_the_program(monkeypatch):
    broken = manager.Pass("shuffle", lambda function: function.body.nodes.reverse(), manager.LEVELS)
    monkeypatch.setattr(manager, "PASSES", [broken])
    monkeypatch.setenv("ONNXKILN_VERIFY_IR", "1")
    with pytest.raises(IRError, match="ill-formed after shuffle"):
        manager.run_passes(parse_function(ATTENTION), level=1)


def test_a_kernel_names_every_node_that_was_folded_into_it():
    def body(x):
        for name, step in [
            ("product", lambda x: ops.matmul(x, ops.constant(np.eye(3, dtype="f")))),
            ("scale", lambda x: x * 3),
            ("bias", lambda x: x + 1),
        ]:
            current().origins = (Origin(name, "Op"),)
            x = step(x)
        return x

    function = built(body, None, 3)
    manager.run_passes(function, level=3)
    (kernel,) = function.body.nodes
    assert kernel.op is FUSED
    assert [origin.name for origin in kernel.origins] == ["product", "scale", "bias"]


def test_large_weights_are_never_copied_and_both_branches_share_them():
    weights = [ops.constant(np.full((2048, 1024), k, "f")) for k in range(3)]  # 8 MB each.

    def variant(x):
        products = [ops.matmul(x, ops.swap_last(w)) * 0.3 + 1 for w in weights]
        return [ops.concat(products, 0)]

    def body(x):
        return branch(less(x.shape[0], 2), trace(lambda: variant(x)), trace(lambda: variant(-x)))[0]

    function, operands = built(body, None, 1024), []

    def note(name, function):
        if name == "share_weights":
            operands.extend(node.operands[1] for node in nodes_of(function) if node.op is p.matmul)

    tracemalloc.start()
    manager.run_passes(function, level=3, after=note)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert len(operands) == 2 and operands[0] is operands[1]


def test_a_product_of_two_layers_weights_is_folded():
    a, b = np.random.default_rng(0).standard_normal((2, 384, 384), np.float32)
    function = built(lambda x: x + ops.matmul(ops.constant(a), ops.constant(b)), 384, 384)
    manager.canonicalize(function)
    (addition,) = nodes_of(function)
    np.testing.assert_allclose(addition.operands[1].data, a.astype(float) @ b, atol=1e-3)


def test_a_transpose_sinks_through_a_chain_longer_than_the_recursion_limit():
    def body(x):
        x = ops.swap_last(x)
        for _ in range(1500):
            x = abs(x)
        return ops.swap_last(x)

    function = built(body, None, 3)
    manager.choose_layouts(function)
    assert "transpose" not in print_function(function)
    x = np.array([[1, -2, 3], [-4, 5, 6]], "f")
    np.testing.assert_array_equal(interpret(function, [x])[0], np.abs(x))


def test_rules_that_undo_each_other_stop_with_a_warning():
    @rule("add")
    def swap(a, b):
        return b + a

    function = built(lambda x: x + 1, 2)
    with pytest.warns(EndlessRewrite):
        rewrite(function, [swap])
    assert interpret(function, [np.ones(2, "f")])[0].tolist() == [2, 2]


def test_a_rule_may_not_change_a_type():
    @rule("add")
    def compare(a, b):
        return a < b

    with pytest.raises(IRError, match="compare replaced"):
        rewrite(built(lambda x: x + 1, 2), [compare])
