"""Values, nodes and blocks, with use-def links."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from . import sizes
from .dtypes import Array, DType
from .scalars import Arithmetic
from .sizes import Poly, Shape, Size

if TYPE_CHECKING:
    from .op import Op


class Type(NamedTuple):
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Origin(NamedTuple):
    """A node of the source model."""

    name: str
    op_type: str


class Value(Arithmetic):
    """A node's result, a block's parameter, or a constant. Constants belong to no block.

    A constant's `data` is in its dtype's storage type, or holds sizes as objects.
    """

    def __init__(self, type_: Type, producer: Node | None = None, data: Array | None = None):
        self.dtype, self.shape = type_
        self.producer, self.data = producer, data
        self.users: dict[Node | Block, None] = {}  # An ordered set. A block uses its results.

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return sizes.product(self.shape)

    @property
    def held_sizes(self) -> Shape:
        """The elements of a constant that holds sizes. Any other value has none."""
        data = self.data
        return tuple(data.flat) if data is not None and data.dtype == object else ()

    def apply(self, name: str, *operands: Any, to: DType | None = None) -> Self:
        from .ops import apply

        return apply(name, *operands, to=to)  # type: ignore[return-value]

    def replace_with(self, other: Value) -> None:
        for user in self.users:
            user.operands = tuple(other if x is self else x for x in user.operands)
            other.users[user] = None
        self.users = {}

    def __repr__(self) -> str:
        source = self.producer.op if self.producer else "input" if self.data is None else "constant"
        return f"<{source}: {self.type}>"


class _User:
    operands: tuple[Value, ...] = ()

    def use(self: Any, operands: Sequence[Value]) -> None:
        """Set the operands, keeping their lists of users right."""
        for value in self.operands:
            value.users.pop(self, None)
        self.operands = tuple(operands)
        for value in operands:
            value.users[self] = None


class Node(_User):
    __match_args__ = ("op", "operands", "attrs")

    def __init__(
        self,
        op: Op,
        operands: Sequence[Value],
        attrs: Mapping[str, Any],
        types: Sequence[Type],
        regions: Sequence[Block] = (),
        origins: tuple[Origin, ...] = (),
    ) -> None:
        self.op, self.attrs, self.regions, self.origins = op, attrs, tuple(regions), origins
        self.results = tuple(Value(type_, self) for type_ in types)
        self.use(operands)

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def defines(self) -> tuple[Poly, ...]:
        """The symbols that get their values when this node runs."""
        return tuple(self.attrs.get("defines", ()))

    def unlink(self) -> None:
        """Stop using any value. The caller takes the node out of its block."""
        self.use(())
        for region in self.regions:
            region.unlink()


class Block(_User):
    """Nodes in order. They may use the values and symbols of the blocks around them."""

    def __init__(self, params: Sequence[Value] = ()) -> None:
        self.params = tuple(params)
        self.nodes: list[Node] = []

    @property
    def results(self) -> tuple[Value, ...]:
        return self.operands

    def blocks(self) -> Iterator[Block]:
        """This block and every block inside it."""
        yield self
        for node in self.nodes:
            for region in node.regions:
                yield from region.blocks()

    def unlink(self) -> None:
        self.use(())
        for node in self.nodes:
            node.unlink()


@dataclass
class Function:
    """A program. Each size of a parameter is an integer or a symbol, which that defines."""

    body: Block = field(default_factory=Block)
    symbols: int = 0  # How many `fresh_symbol` has made.
    # Why a run computes the padded positions of its texts. None once a pass has left them out.
    padding_computed: str | None = "only the CPU target skips it, at -O3"

    def fresh_symbol(self, *, signed: bool = False) -> Poly:
        self.symbols += 1
        return sizes.symbol(f"{'z' if signed else 'd'}{self.symbols}", signed=signed)
