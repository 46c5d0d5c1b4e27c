"""Mixtures of experts and bitsandbytes weights, with random attributes."""

from itertools import product

import numpy as np
import pytest
from formats.engines import (
    MICROSOFT,
    Compiled,
    Reference,
    assert_close,
    each,
    integers,
    normal,
    one_node,
)

import onnxkiln


def free_tokens(model):
    for info in model.graph.input[:2]:
        info.type.tensor_type.shape.dim[-2].dim_param = info.name
    return model


def random_attributes(rng):
    activation = str(rng.choice(["relu", "gelu", "silu", "identity", "swiglu", "swiglu"]))
    attrs = {"activation_type": activation, "k": int(rng.integers(1, 4))}
    attrs["normalize_routing_weights"] = int(rng.integers(2))
    if activation == "swiglu":
        attrs |= {"swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": rng.random()}
        attrs |= {"swiglu_limit": 1.5} if rng.integers(2) else {}
    return attrs


def assert_mixes_alike(engine, model, feeds, tolerance=2e-5):
    ours, theirs = engine(free_tokens(model)), Reference(model)
    for tokens in (1, 3, 230):
        feeds = {
            # Rounded logits tie.
            name: np.round(normal(*x.shape[:-2], tokens, x.shape[-1]), 1).astype(x.dtype)
            if name in ("x0", "x1")
            else x
            for name, x in feeds.items()
        }
        assert_close(ours(feeds), theirs(feeds), tolerance=tolerance)


@each("seed", range(8), compiled=2)
def test_mixture(engine, seed):
    rng = np.random.default_rng(seed)
    attrs = random_attributes(rng)
    experts, hidden, inner = rng.integers(3, 7), *rng.choice([5, 16, 27, 48], 2)
    width = inner * (1 + ("swiglu_fusion" in attrs))
    biases = [normal(experts, n) if rng.integers(2) else None for n in (width, hidden)]
    up, down = normal(experts, width, hidden) / 4, normal(experts, hidden, inner) / 4
    inputs = (
        normal(*[1] * (seed % 2), 2, hidden),
        normal(2, experts),
        up,
        biases[0],
        down,
        biases[1],
    )
    fed = range(6 if seed % 4 == 3 else 2)
    assert_mixes_alike(engine, *one_node("MoE", *inputs, fed=fed, domain=MICROSOFT, **attrs))


def quantised(experts, rows, depth, bits, block, zeros, dtype):
    """Weights, scales, a bias and zero points."""
    blocks = (depth // block,) if block else ()
    *lead, last = shape = (experts, rows, *blocks)
    scales = (abs(normal(*shape)) / 2**bits).astype(dtype)
    points = integers(np.uint8, *lead, -(-last * bits // 8)) if zeros else None
    weights = integers(np.uint8, experts, rows, depth * bits // 8)
    return weights, scales, normal(experts, rows).astype(dtype), points


def quantised_mixture(bits, block, zeros, dtype="f4", experts=4, hidden=64, inner=96, **attrs):
    up = quantised(
        experts, inner * (1 + ("swiglu_fusion" in attrs)), hidden, bits, block, zeros, dtype
    )
    down = quantised(experts, hidden, inner, bits, block, zeros, dtype)
    tokens = [normal(2, n).astype(dtype) for n in (hidden, experts)]
    inputs = *tokens, *up[:3], *down[:3], None, None, None, up[3], down[3]
    attrs |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    return one_node("QMoE", *inputs, fed=(0, 1), domain=MICROSOFT, **attrs)


@each("bits,block,zeros", product([2, 8, 4], [0, 32], [False, True]), compiled=3)
def test_quantised_mixture(engine, bits, block, zeros):
    attrs = random_attributes(np.random.default_rng([bits, block, zeros]))
    # ONNX Runtime rounds the activations to 8 bits for blocks of 8-bit weights.
    tolerance = 3e-2 if bits == 8 and block else 2e-5
    assert_mixes_alike(engine, *quantised_mixture(bits, block, zeros, **attrs), tolerance)


@each("bits", [3, 4])
def test_quantised_mixture_in_half_precision(engine, bits):
    attrs = {"activation_type": "swiglu", "swiglu_fusion": 1, "weights_prepacked": 0, "k": 2}
    assert_mixes_alike(engine, *quantised_mixture(bits, 32, False, "f2", **attrs), 2e-3)


@each("normalize", [0, 1])
def test_separate_weights_for_mixing(engine, normalize):
    model, feeds = quantised_mixture(4, 16, False, k=2, normalize_routing_weights=normalize)
    model.graph.node[0].input.extend(["", "shares"])
    model.graph.input.append(model.graph.input[1])
    model.graph.input[-1].name = "shares"
    feeds["shares"] = normal(2, 4, seed=1) + 0.5
    assert_close(engine(model)(feeds), Reference(model)(feeds))


@each("form", ["fc3", "halves", "silu"])
def test_gates_that_are_not_interleaved(engine, form):
    """ONNX Runtime's CPU kernel takes only interleaved ones."""
    tokens, gates, down = (normal(7, 16), normal(7, 3)), normal(3, 24, 16), normal(3, 16, 12)
    bias = normal(3, 24)
    attrs = {"domain": MICROSOFT, "fed": (0, 1), "k": 2, "activation_type": "swiglu"}
    woven, feeds = one_node("MoE", *tokens, gates, bias, down, swiglu_fusion=1, **attrs)
    gate, linear = ((gates[:, k::2], bias[:, k::2]) for k in (0, 1))
    if form == "halves":
        joined = (np.concatenate(pair, 1) for pair in zip(gate, linear))
        model, _ = one_node("MoE", *tokens, *joined, down, swiglu_fusion=2, **attrs)
    else:
        attrs |= {"activation_type": "silu"} if form == "silu" else {}
        model, _ = one_node("MoE", *tokens, *gate, down, None, *linear, **attrs)
    assert_close(engine(model)(feeds), Reference(woven)(feeds))


def bnb4(n, k, block, quant_type=1, transposed=1):
    inputs = integers(np.uint8, -(-n * k // 2)), normal(-(-n * k // block))
    attrs = {"K": k, "N": n, "block_size": block, "quant_type": quant_type, "transB": transposed}
    x = normal(2, 3, k if transposed else n)
    return one_node("MatMulBnb4", x, *inputs, domain=MICROSOFT, free=[0, 1], **attrs)


@each("sizes", [(40, 128, 64, 0), (19, 96, 64, 1), (5, 21, 16, 0), (1, 16, 16, 1)])
def test_bitsandbytes_product(engine, sizes):
    model, feeds = bnb4(*sizes)
    ours, theirs = engine(model), Reference(model)
    for x in (feeds["x0"], feeds["x0"][:1, :1]):
        assert_close(ours({"x0": x}), theirs({"x0": x}))


def test_bitsandbytes_product_with_the_matrix_untransposed(engine):
    """ONNX Runtime ignores transB, so it only decodes the weights here."""
    (weights,) = Reference(bnb4(24, 32, 16)[0])({"x0": np.eye(32, dtype="f4")[None]})
    model, feeds = bnb4(24, 32, 16, transposed=0)
    assert_close(engine(model)(feeds), [feeds["x0"] @ weights[0].T])


@pytest.mark.long
@pytest.mark.parametrize(
    "make",
    [
        lambda: bnb4(1024, 2048, 64),
        lambda: bnb4(2048, 1056, 64, 0),
        lambda: quantised_mixture(4, 32, True, experts=8, hidden=256, inner=512),
        lambda: quantised_mixture(4, 0, True, experts=8, hidden=256, inner=512),
        lambda: quantised_mixture(8, 0, False, experts=8, hidden=250, inner=500),
    ],
)
def test_weights_stay_packed(make, tmp_path):
    model, _ = make()
    onnxkiln.compile(model, tmp_path / "model.kiln")
    assert (tmp_path / "model.kiln").stat().st_size < 1.2 * model.ByteSize() + 200_000


def test_experts_have_their_own_schedule():
    model, feeds = quantised_mixture(4, 32, False, k=2)
    ours = Compiled(free_tokens(model))
    assert [step.schedule for step in ours.session.manifest.steps].count("grouped") == 2
    assert ours({name: x[:0] for name, x in feeds.items()})[0].shape == (0, 64)
