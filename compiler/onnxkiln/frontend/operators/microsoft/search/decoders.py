"""The conventions by which a search feeds its graphs. A row is one beam of one prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.dtypes import F32, I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import Unsupported

from ....control.subgraph import Subgraph
from ...indices import element


class Decoded(NamedTuple):
    logits: Value  # Of the next token, [rows, vocabulary].
    caches: Sequence[Value]


def repeated(x: Value, beams: Size, axis: int = 0) -> Value:
    """Each prompt's row, once for each beam."""
    before, (batch, *after) = x.shape[:axis], x.shape[axis:]
    apart = ops.expand(ops.unsqueeze(x, [axis + 1]), (*before, batch, beams, *after))
    return ops.reshape(apart, (*before, batch * beams, *after))


def _call(graph: Subgraph, *inputs: Value) -> list[Value]:
    if "past_sequence_length" in graph.graph.inputs:
        raise Unsupported("a decoder whose past and present share a buffer is not supported")
    require(len(inputs) == len(graph.graph.inputs), f"its graph must take {len(inputs)} inputs")
    return [x for x in graph(*inputs) if isinstance(x, Value)]


def _decoded(logits: Value, *caches: Value) -> Decoded:
    require(logits.rank == 3, "logits must be [batch, length, vocabulary]")
    return Decoded(ops.widen(element(logits, logits.shape[1] - 1, 1)), caches)


def _empty_cache(graph: Subgraph, position: int, *lead: Size) -> Value:
    """[*lead, heads, 0, size], as the graph declares one of its inputs."""
    *_, heads, _, size = graph.graph.input_shapes[position]
    require(heads and size, "a past must declare its number of heads and their size")
    return ops.full((*lead, heads, 0, size), 0, F32)


def _last_token(tokens: Value) -> Value:
    return ops.narrow(tokens, 1, tokens.shape[1] - 1, 1)


class Decoder:
    """A model that has read its prompts. `first` and `tokens` have a row for each prompt."""

    first: Decoded
    tokens: Value
    batch_axis: int  # Of a cache.

    def step(self, tokens: Value, caches: Sequence[Value]) -> Decoded:
        """Reads the last of `tokens`."""
        raise NotImplementedError


class DecoderOnly(Decoder):
    """As GPT-2. It takes tokens, positions, a mask, and a past for each layer."""

    batch_axis = 1

    def __init__(
        self,
        graph: Subgraph,
        opening: Subgraph,
        ids: Value,
        mask: Value | None,
        pad: int,
        beams: Size,
    ) -> None:
        require(ids.rank == 2, "input_ids must be [batch, length]")
        is_token = (~ops.equal(ids, pad)).astype(I32)
        mask = ops.require_shape(mask or is_token, ids.shape, "a size of the mask")
        positions = (ops.cumulate(is_token, "add", 1) - 1) * is_token
        pasts = [_empty_cache(graph, k, 2, ids.shape[0]) for k in range(3, len(graph.graph.inputs))]
        self.first, self.tokens = _decoded(*_call(opening, ids, positions, mask, *pasts)), ids
        self._graph, self._mask = graph, repeated(mask, beams)
        self._padding = repeated(ops.reduce(1 - is_token, "add", [1]), beams)

    def step(self, tokens: Value, caches: Sequence[Value]) -> Decoded:
        length = tokens.shape[1]
        position = ops.from_size(length - 1, I32) - self._padding
        mask = ops.pad_to(self._mask, 1, length, 1)
        return _decoded(*_call(self._graph, _last_token(tokens), position, mask, *caches))


class EncoderDecoder(Decoder):
    """As T5 or Whisper. The encoder gives the cross-attention caches, and may decode once too."""

    batch_axis = 0

    def __init__(
        self, graph: Subgraph, encoder: Subgraph, source: Sequence[Value], ids: Value, beams: Size
    ) -> None:
        """`source` is what is encoded, and its mask if the encoder takes one."""
        self._graph, self.tokens = graph, ids
        count, names = len(graph.graph.outputs) - 1, graph.graph.inputs
        known = dict(zip(("encoder_input_ids", "encoder_attention_mask"), source))
        also_decodes = len(encoder.graph.inputs) > len(source)
        encoded = _call(encoder, *source, *[ids] * also_decodes)
        if also_decodes:
            known["encoder_hidden_states"] = encoded[1]
        require(len(encoded) == (2 + 2 * count if also_decodes else count), "the graphs do not fit")
        named = names[1 : len(names) - 2 * count]
        require(known.keys() >= set(named), f"the decoder cannot take {', '.join(named)}")
        context, cross = [known[name] for name in named], encoded[-count:]
        if also_decodes:
            self.first = _decoded(encoded[0], *encoded[2:-count])
        else:
            pasts = [_empty_cache(graph, 1 + len(named) + k, ids.shape[0]) for k in range(count)]
            self.first = _decoded(*_call(graph, ids, *context, *pasts, *cross))
        self._context, self._cross = ([repeated(x, beams) for x in xs] for xs in (context, cross))

    def step(self, tokens: Value, caches: Sequence[Value]) -> Decoded:
        takes_one = self._graph.graph.input_shapes[0][1] == 1
        ids = _last_token(tokens) if takes_one else tokens
        return _decoded(*_call(self._graph, ids, *self._context, *caches, *self._cross))
