"""Attention with a state of fixed size, and the operators around it in such a layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from onnxkiln_passes.ir import composites, control, ops, recurrence, sizes
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import Unsupported

from ...registry import Site, converts
from ..indices import element
from ..tensors.arithmetic import softplus
from ..tensors.slicing import split_into
from . import DOMAIN, plus

_UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")
_L2_EPSILON = 1e-12


@dataclass(frozen=True)
class _Tokens:
    """Each is float32, [batch, length, heads, size]. `decay` and `rate` may have sizes of one."""

    q: Value
    k: Value
    v: Value
    decay: Value | None  # Its logarithm.
    rate: Value | None

    def for_rule(self, rule: str) -> _Tokens:
        require(rule in _UPDATE_RULES, f"{rule!r} is not an update rule")
        decays, retrieves = "gated" in rule, "delta" in rule
        require(self.decay or not decays, f"the rule {rule!r} needs a decay")
        require(self.rate or not retrieves, f"the rule {rule!r} needs a beta")
        decay, rate = self.decay if decays else None, self.rate if retrieves else None
        return replace(self, decay=decay, rate=rate)

    def some(self, start: Size, count: Size) -> _Tokens:
        return _Tokens(*(x and ops.narrow(x, 1, start, count) for x in vars(self).values()))

    def attend(self, state: Value | None, scale: float) -> tuple[Value, Value]:
        """The outputs, and the last state. A state is [batch, heads, key size, value size]."""
        (batch, length, heads, width), depth = self.v.shape, self.q.shape[3]
        shape = (batch, heads, depth, width)
        state = ops.require_shape(state or ops.full(shape, 0, F32), shape, "a size of the state")
        q, k = (
            ops.require_shape(x, (batch, length, x.shape[2], depth), "a size of the keys")
            for x in (self.q, self.k)
        )
        outputs = sizes.maximum(q.shape[2], heads)
        for few, many in ((k.shape[2], heads), (q.shape[2], outputs), (heads, outputs)):
            divides = sizes.all_of([sizes.less(0, few), sizes.equal(many % few, 0)])
            control.check(divides, "{1} heads cannot share {0}", few, many)

        def fitted(x: Value | None, size: Size) -> Value:
            x = x or ops.full([1] * 4, 1, F32)
            full = [1 if n == 1 else m for n, m in zip(x.shape, (batch, length, heads, size))]
            return ops.require_shape(ops.expand(x, full), full, "a size of the decay or beta")

        gates = fitted(self.decay and ops.exp(self.decay), depth), fitted(self.rate, 1)
        both = recurrence.linear_attention(
            q, k, self.v, *gates, ops.widen(state), retrieves=self.rate is not None
        )
        state, y = split_into(both, 2, [depth, both.shape[2] - depth])
        y = ops.move_axis(ops.reshape(y, (batch, heads, length, outputs // heads, width)), 1, 2)
        y = y * scale if scale else y / ops.sqrt(ops.from_size(depth, F32))
        return ops.reshape(y, (batch, length, outputs, width)), state


@converts("LinearAttention", domain=DOMAIN)
def linear_attention(
    q: Value,
    k: Value,
    v: Value,
    state: Value | None,
    decay: Value | None,
    beta: Value | None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> tuple[Value, Value]:
    _refuse(state_window=state_window)
    require(q.rank == k.rank == v.rank == 3, "queries, keys and values must have 3 axes")
    require(min(q_num_heads, kv_num_heads) > 0, "the numbers of heads must be positive")
    batch, length, width = q.shape

    def apart(x: Value, heads: Size) -> Value:
        return ops.reshape(ops.widen(x), (batch, length, heads, x.shape[2] // heads))

    tokens = _Tokens(
        apart(q, q_num_heads),
        apart(k, k.shape[2] // (width // q_num_heads)),
        apart(v, kv_num_heads),
        decay and apart(decay, kv_num_heads),
        beta and apart(beta, beta.shape[2]),
    )
    y, last = tokens.for_rule(update_rule).attend(state, scale)
    y = ops.reshape(y, (batch, length, y.shape[2] * y.shape[3]))
    return ops.demote(y, q.dtype), ops.demote(last, (state or q).dtype)


@converts("LinearAttention", since=27)
def standard_linear_attention(
    *inputs: Value | None, node: Site, kv_num_heads: int, v_num_heads: int = 0, **attributes: Any
) -> Any:
    """ONNX's own body serves a node that wants every state."""
    if node.wants(2):
        return NotImplemented
    given: Any = [*inputs, *[None] * (6 - len(inputs))]
    return linear_attention(*given, kv_num_heads=v_num_heads or kv_num_heads, **attributes)


@converts("GatedDeltaNet", domain=DOMAIN)
def gated_delta_net(
    q: Value,
    k: Value | None,
    v: Value | None,
    offsets: Value | None,
    decay: Value | None,
    beta: Value | None,
    state: Value | None,
    a_log: Value | None,
    dt_bias: Value | None,
    capture_count: Value | None,
    state_update_active: Value | None,
    *,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    chunk_size: int = 64,
    state_update_capacity: int = 0,
) -> tuple[Value, Value, Value]:
    """Its states are [batch, heads, value size, key size]."""
    _refuse(state_update_capacity=state_update_capacity)
    require(beta_activation in ("none", "sigmoid"), f"{beta_activation!r} is not an activation")
    if k is None or v is None:
        q, k, v = _unpacked(q, state)
    *lead, heads, _ = v.shape
    require(len(lead) == 1 or (len(lead) == 2 and not offsets), f"the values cannot be {v.type}")
    if len(lead) == 2:
        batch, length = lead
    else:
        require(offsets or state, "without cu_seqlens, initial_state must give the batch size")
        batch = state.shape[0] if state and not offsets else 1
        length = lead[0] // batch

    def by_request(x: Value) -> Value:
        own_heads, *size = x.shape[len(lead) :]
        return ops.reshape(ops.widen(x), (batch, length, own_heads, sizes.product(size)))

    queries, keys = by_request(q), by_request(k)
    if qk_l2_norm:
        queries, keys = (
            x / ops.sqrt(ops.reduce(x * x, "add", [3]) + _L2_EPSILON) for x in (queries, keys)
        )
    decay, beta = decay and by_request(decay), beta and by_request(beta)
    if decay and gate_activation != "none":
        require(a_log and dt_bias, "a gate_activation needs a_log and dt_bias")
        assert a_log and dt_bias
        steepness = ops.exp(ops.reshape(a_log, (heads, 1)))
        shifted = decay + ops.reshape(dt_bias, (heads, dt_bias.count // heads))
        if gate_activation in ("softplus", "qwen"):
            decay = -steepness * softplus(shifted)
        else:
            require(gate_activation in ("sigmoid", "kda"), f"{gate_activation!r} is not a gate")
            decay = gate_lower_bound * ops.sigmoid(steepness * shifted)
    beta = ops.sigmoid(beta) if beta and beta_activation == "sigmoid" else beta
    tokens = _Tokens(queries, keys, by_request(v), decay, beta).for_rule(update_rule)
    state = state and ops.swap_last(state)
    y, state = _ragged(tokens, offsets, state, scale) if offsets else tokens.attend(state, scale)
    y = ops.demote(ops.reshape(y, (*lead, *y.shape[2:])), q.dtype)
    return y, ops.swap_last(state), ops.full((state.shape[0], 0), 0, F32)


def _unpacked(packed: Value, state: Value | None) -> tuple[Value, ...]:
    require(state and state.rank == 4, "packed queries, keys and values need an initial_state")
    assert state
    _, heads, width, depth = state.shape
    key_heads = (packed.shape[-1] - heads * width) // (2 * depth)
    shapes = ((key_heads, depth), (key_heads, depth), (heads, width))
    parts = split_into(packed, -1, list(map(sizes.product, shapes)))
    return tuple(ops.reshape(x, (*x.shape[:-1], *shape)) for x, shape in zip(parts, shapes))


def _ragged(
    tokens: _Tokens, offsets: Value, states: Value | None, scale: float
) -> tuple[Value, Value]:
    """Requests that lie end to end in a batch of one."""
    _, length, heads, width = tokens.v.shape
    requests = ops.name_size(offsets.count - 1)
    if states:
        states = ops.require_shape(states, (requests, *states.shape[1:]), "the number of states")

    def request(number: Size, done: Value) -> control.Iteration:
        start, end = ops.to_sizes(ops.narrow(offsets, 0, number, 2))
        in_order = [sizes.equal(start, done.shape[1]), sizes.less_equal(end, length)]
        control.check(sizes.all_of(in_order), "cu_seqlens cannot go from {0} to {1}", start, end)
        own = tokens.some(done.shape[1], ops.name_size(end - start))
        y, state = own.attend(states and ops.narrow(states, 0, number, 1), scale)
        return control.Iteration([ops.concat([done, y], 1)], [element(state, 0)])

    y, last = control.loop(requests, [ops.full((1, 0, heads, width), 0, F32)], request)
    return ops.require_shape(y, tokens.v.shape, "the last of cu_seqlens"), last


def _refuse(**options: object) -> None:
    if given := [name for name, value in options.items() if value]:
        raise Unsupported(f"this value of {given[0]} is not supported")


@converts("CausalConvWithState", domain=DOMAIN)
def causal_conv_with_state(
    x: Value,
    weights: Value,
    bias: Value | None,
    state: Value | None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_channels_last: int = -1,
    **extensions: int,
) -> tuple[Value, Value]:
    own_layout = state_channels_last not in (-1, channels_last)
    _refuse(ndim=ndim != 1, state_channels_last=own_layout, **extensions)
    require(activation in ("none", "silu", "swish"), f"{activation!r} is not an activation")
    require(weights.rank == 3 and dilation > 0, "it needs weights of 3 axes and a dilation")
    require(x.rank == 3 or (channels_last and x.rank > 3), f"the input cannot be {x.type}")
    taps, axis = weights.shape[2], 1 if channels_last else 2
    length, history = x.shape[axis], (taps - 1) * dilation
    shape = put(x.shape, axis, history)
    state = ops.require_shape(state or ops.full(shape, 0, x.dtype), shape, "a size of the state")
    joined = ops.concat([state, x], axis)
    channels = put(x.shape, axis, 1)[1:]
    windows = ops.window(ops.widen(joined), axis, taps, dilation=dilation)
    y = ops.collapse(windows * ops.reshape(ops.widen(weights), (*channels, taps)), "add", [-1])
    y = plus(y, bias and ops.reshape(ops.widen(bias), channels))
    y = y if activation == "none" else y * ops.sigmoid(y)
    return ops.demote(y, x.dtype), ops.narrow(joined, axis, length, history)


@converts("LinearAttentionGate", domain=DOMAIN)
def linear_attention_gate(
    a: Value, dt_bias: Value, decay_scale: Value, b: Value | None
) -> tuple[Value, ...]:
    decay = ops.demote(decay_scale * softplus(ops.widen(a) + dt_bias), a.dtype)
    return (decay, ops.sigmoid(b)) if b else (decay,)


@converts("GatedRMSNorm", domain=DOMAIN)
def gated_rms_norm(
    x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    require(activation in ("silu", "swish", "sigmoid"), f"{activation!r} is not an activation")
    groups = (*x.shape[:-1], x.shape[-1] // scale.count, scale.count)
    y = composites.rms_norm(ops.reshape(ops.widen(x), groups), axes=(x.rank,), epsilon=epsilon)
    gate = ops.reshape(ops.widen(gate), groups)
    opening = ops.sigmoid(gate) if activation == "sigmoid" else gate * ops.sigmoid(gate)
    return ops.demote(ops.reshape(y * ops.widen(scale) * opening, x.shape), x.dtype)
