"""Rebuilds a stream on the tokens that are kept, laid end to end as if they were one long text."""

from __future__ import annotations

from functools import cache

from ..ir import composites as c
from ..ir import control, irregular, ops
from ..ir import primitives as p
from ..ir.builder import building
from ..ir.dtypes import I64
from ..ir.graph import Block, Function, Node, Value
from ..ir.uses import uses
from ..patterns import is_scalar, remake, repeated, reshaped, with_rank
from .layouts import Layout, has_tokens, relabelled
from .needed import Needs, Proof
from .stream import Stream


def pack_stream(function: Function, stream: Stream, proof: Proof) -> None:
    block = stream.block
    late = [node for node in block.nodes if node in stream.late]
    block.nodes[:] = [node for node in block.nodes if node not in stream.late]
    with building(function, block.nodes) as builder:
        builder.origins = next(iter(stream.attentions)).origins[-1:]
        needs = Needs(stream, proof)
        packer = _Packer(stream, needs.kept())
        for node in late:
            builder.origins = node.origins
            if node in stream.nodes:
                packer.rebuild(node)
            else:
                packer.restore(node)
                block.nodes.append(node)
        block.use([packer.result(x, needs.real) for x in block.results])
    for node in stream.nodes:
        node.unlink()


class _Packer:
    def __init__(self, stream: Stream, kept: Value) -> None:
        self.stream, self.kept, self.grid = stream, kept, (stream.texts, stream.positions)
        self.packed: dict[Value, Value] = {}
        self.pack, self.unpack = cache(self._pack), cache(self._unpack)
        texts, positions = self.grid
        flags = reshaped(kept, (texts * positions,))
        before = ops.pad_axis(ops.cumulate(flags.astype(I64), "add", 0), 0, 1, 0)
        self.starts = p.slice(before, starts=(0,), steps=(positions,), shape=(texts + 1,))
        firsts, ends = (ops.narrow(self.starts, 0, k, texts) for k in (0, 1))
        self.count = control.bind_dim(ops.narrow(self.starts, 0, texts, 1), signed=False)
        longest = ops.maximum(ops.reduce(ends - firsts, "max", [0]), 0)
        self.longest = control.bind_dim(longest, signed=False)
        last_row = ops.from_size(self.count - 1)
        # The row of each token, and the token of each row.
        self.row = ops.minimum(reshaped(ops.narrow(before, 0, 0, flags.count), self.grid), last_row)
        tokens = irregular.nonzero(flags, count=self.count)
        self.text = tokens / ops.from_size(positions)
        self.position = tokens - self.text * ops.from_size(positions)
        rows = reshaped(firsts, (texts, 1)) + ops.iota([self.longest])
        self.positions_by_text = ops.gather(self.position, ops.minimum(rows, last_row))

    def _pack(self, x: Value, layout: Layout, reader: Layout) -> Value:
        """An operand of a node whose result has the layout `reader`."""
        if x in self.packed or not layout.roles:
            return self.packed.get(x, x)
        if layout.roles != reader.roles:
            # It repeats, as rotary angles do for each text.
            shape = with_rank(x, len(reader.axes)).shape
            whole = zip(shape, reader.axes, reader.shape(*self.grid))
            x = repeated(x, [size if has_tokens(axis) else own for own, axis, size in whole])
            layout = reader.like(x.shape) or layout
        rows = p.gather(layout.split(x, *self.grid), self.text, self.position, axis=0)
        return layout.join(rows, 1, self.count)

    def _unpack(self, x: Value, real: Value) -> Value:
        """With zeros where a token is not `real`."""
        layout = self.stream.layouts[x]
        parts = layout.split(self.packed[x], 1, self.count)
        spread = p.gather(reshaped(parts, parts.shape[1:]), self.row, axis=0)
        real = reshaped(real, (*real.shape, *[1] * (spread.rank - 2)))
        spread = p.elementwise(real, spread, ops.constant(0, x.dtype), fn="select")
        return relabelled(layout.join(spread, *self.grid), x.shape)

    def rebuild(self, node: Node) -> None:
        if node.op is c.attention:
            self._attend(node)
            return
        result = self.stream.layouts[node.result]
        layouts = self.stream.nodes[node]
        if node.op is p.gather:  # Its indices broadcast against each other, and not the result.
            start, rank = node.attrs["axis"], max(index.rank for index in node.operands[1:])
            result = Layout(result.axes[start : start + rank])
        operands = [self.pack(x, own, result) for x, own in zip(node.operands, layouts)]
        shape = {"shape": result.shape(1, self.count)} if "shape" in node.attrs else {}
        self.packed[node.result] = remake(node, *operands, **shape)

    def _attend(self, node: Node) -> None:
        stream, layout = self.stream, self.stream.attentions[node]
        q, k, v = node.operands[:3]
        k, v = (self.pack(x, own, own) for x, own in zip((k, v), stream.nodes[node][1:]))
        among_tokens = "position" in layout.roles
        masks = [self._mask(node, mask, among_tokens) for mask in node.operands[3:]]
        attrs = {**node.attrs, "most_keys": self.longest}
        if among_tokens:
            q = self.pack(q, stream.nodes[node][0], stream.nodes[node][0])
            self.packed[node.result] = c.ragged_attention(
                q, k, v, *masks, self.starts, self.starts, most_queries=self.longest, **attrs
            )
            return
        queries = q.shape[-2]
        q = ops.move_axis(stream.by_text(node, q), 0, -3)
        q = reshaped(q, (*q.shape[:-3], stream.texts * queries, q.shape[-1]))
        starts = ops.iota([stream.texts + 1]) * ops.from_size(queries)
        mixed = c.ragged_attention(
            q, k, v, *masks, starts, self.starts, most_queries=queries, **attrs
        )
        mixed = reshaped(mixed, (*mixed.shape[:-2], stream.texts, queries, mixed.shape[-1]))
        mixed = layout.join(ops.move_axis(mixed, -3, 0), stream.texts, 1)
        node.result.replace_with(relabelled(mixed, node.result.shape))

    def _mask(self, attention: Node, mask: Value, among_tokens: bool) -> Value:
        """As `ragged_attention` takes it."""
        if is_scalar(mask):
            return reshaped(mask, ())
        mask = ops.move_axis(self.stream.by_text(attention, mask), 0, -3)
        (texts, queries, keys), kept = mask.shape[-3:], self.positions_by_text
        as_queries = reshaped(kept, (*kept.shape, 1))
        as_keys = reshaped(kept, (kept.shape[0], 1, kept.shape[1]))
        indices = (
            ops.iota([texts, 1, 1], 0),
            as_queries if among_tokens and queries != 1 else ops.iota([1, queries, 1], 1),
            as_keys if keys != 1 else ops.iota([1, 1, 1], 2),
        )
        return p.gather(mask, *indices, axis=mask.rank - 3)

    def restore(self, node: Node) -> None:
        """Gives a node outside the stream its operands at their full size."""
        for x in dict.fromkeys(uses(node)):
            if x in self.packed:
                whole = self.unpack(x, self.kept)
                inner = (user for region in node.regions for user in _users_in(region))
                for user in (node, *inner):
                    user.use([whole if y is x else y for y in user.operands])

    def result(self, x: Value, real: Value) -> Value:
        return self.unpack(x, real) if x in self.packed else x


def _users_in(region: Block) -> list[Node | Block]:
    return [user for block in region.blocks() for user in (block, *block.nodes)]
