"""Linear attention and its neighbours, with random attributes and free sizes."""

from functools import partial

import numpy as np
import pytest
from formats.engines import MICROSOFT, assert_agrees, each, normal, one_node

from onnxkiln_runtime.errors import Unsupported

node = partial(one_node, domain=MICROSOFT, fed=range(11))
RULES = ["linear", "gated", "delta", "gated_delta"]


def maybe(rng, x):
    return x if rng.integers(3) else None


@each("seed", range(12), compiled=4)
def test_linear_attention(engine, seed):
    rng, rule = np.random.default_rng(seed), RULES[seed % 4]
    queries, keys, heads = [(2, 2, 2), (4, 2, 2), (2, 2, 4), (4, 1, 2)][rng.integers(4)]
    batch, length, depth, width = (
        int(rng.choice(x)) for x in ([1, 2], [1, 7], [4, 9], [3, 32, 75])
    )
    tokens = partial(normal, batch, length)
    inputs = (
        tokens(queries * depth),
        tokens(keys * depth, seed=1) / 3,
        tokens(heads * width, seed=2),
        maybe(rng, normal(batch, heads, depth, width)),
        -abs(tokens(heads * rng.choice([1, depth]), seed=3)) if "gated" in rule else None,
        abs(tokens(rng.choice([1, heads]), seed=4)) / 2 if "delta" in rule else None,
    )
    attrs = {"q_num_heads": queries, "kv_num_heads": heads, "scale": rng.choice([0, 0.7])}
    model, feeds = node(
        "LinearAttention", *inputs, outputs=2, free=[0, 1], update_rule=rule, **attrs
    )
    assert_agrees(engine, model, feeds)


@each("seed", range(12))
def test_gated_delta_net(engine, seed):
    rng, rule = np.random.default_rng(seed), RULES[min(seed // 2, 3)]
    lead = [(2, 3), (6,), (6,)][seed % 3]
    offsets = np.array([0, 2, 2, 6], np.int32) if seed % 3 == 2 else None
    dtype, heads = "f2" if seed == 9 else "f4", rng.choice([2, 4])
    qkv = [
        normal(*lead, *shape, seed=k) / 3 for k, shape in enumerate([(2, 8), (2, 8), (heads, 5)])
    ]
    state = normal(2 if offsets is None else 3, heads, 5, 8)
    if rng.integers(2):
        qkv = [np.concatenate([x.reshape(*lead, -1) for x in qkv], -1).astype(dtype), None, None]
    else:
        qkv, state = [x.astype(dtype) for x in qkv], None if seed in (5, 8) else state
    gate = str(rng.choice(["none", "softplus", "kda"])) if "gated" in rule else "none"
    per_key = [8] * rng.integers(2)
    decay = -abs(normal(*lead, heads, *per_key)) if "gated" in rule else None
    beta = abs(normal(*lead, heads, seed=1)) if "delta" in rule else None
    gating = [normal(heads) / 2, normal(heads, *per_key, seed=1)] * (gate != "none")
    attrs = {"update_rule": rule, "gate_activation": gate, "qk_l2_norm": rng.integers(2)}
    attrs |= {"beta_activation": "sigmoid"} if "delta" in rule and rng.integers(2) else {}
    inputs = *qkv, offsets, decay, beta, state, *gating
    model, feeds = node("GatedDeltaNet", *inputs, outputs=2, free=[0], **attrs)
    assert_agrees(engine, model, feeds, tolerance=1e-3 if dtype == "f2" else 2e-5)


@each("seed", range(6))
def test_causal_convolution(engine, seed):
    rng, last = np.random.default_rng(seed), seed % 2
    taps, dilation, length = (int(rng.choice(x)) for x in ([1, 2, 4, 4], [1, 2], [1, 2, 19]))

    def series(n):
        return normal(2, n, 4, 5, seed=n) if last else normal(2, 20, n, seed=n)

    state = maybe(rng, series((taps - 1) * dilation))
    inputs = series(length), normal(20, 1, taps), maybe(rng, normal(20)), state
    attrs = {"dilation": dilation, "channels_last": last, "fed": (0, 3), "free": [0, 2 - last]}
    attrs["activation"] = str(rng.choice(["none", "silu"]))
    assert_agrees(engine, *node("CausalConvWithState", *inputs, outputs=2, **attrs))


X = normal(2, 3, 16)


@each(
    "op_type,inputs,attrs",
    [
        ("GatedRMSNorm", [X, normal(8), X[::-1]], {}),
        ("GatedRMSNorm", [X, normal(16), X[::-1]], {"activation": "sigmoid", "epsilon": 0.1}),
        ("LinearAttentionGate", [X * 9, normal(16), normal(16, seed=1), X], {"outputs": 2}),
        ("GatedAdd", [X, X[::-1], normal(2, 3, 1)], {}),
    ],
)
def test_gates(engine, op_type, inputs, attrs):
    assert_agrees(engine, *node(op_type, *inputs, free=[1], **attrs))


def test_a_window_of_states_is_refused(engine):
    with pytest.raises(Unsupported, match="state_window"):
        engine(node("CausalConvWithState", X, normal(3, 1, 2), state_window=2, outputs=2)[0])
