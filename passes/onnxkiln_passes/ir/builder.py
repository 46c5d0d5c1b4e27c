"""Where ops put their nodes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from .dtypes import Array
from .graph import Block, Function, Node, Origin, Type, Value
from .sizes import Size, Symbol
from .term import free_symbols


@dataclass
class Builder:
    function: Function
    nodes: list[Node]
    origins: tuple[Origin, ...] = ()
    # Sizes made of these symbols alone may be taken as equal. Whoever allows that must guard the
    # code with `assumptions`, and supply other code for when they fail.
    assumable: frozenset[Symbol] = frozenset()
    assumptions: list[tuple[Size, Size]] = field(default_factory=list)
    # The symbols that have been read from data so far, by what each was read from.
    readings: ChainMap[Hashable, Size] = field(default_factory=ChainMap)
    # What ops gave for operands that they had before. A model's layers repeat the same few.
    types: dict[Hashable, Type] = field(default_factory=dict)
    folded: dict[Hashable, Array] = field(default_factory=dict)

    def once(self, source: Hashable, read: Callable[[], Size]) -> Size:
        """One symbol for every use of one number, so that they are provably equal."""
        if source not in self.readings:
            self.readings[source] = read()
        return self.readings[source]

    def assume_equal(self, a: Size, b: Size) -> bool:
        allowed = free_symbols((a, b)) <= self.assumable
        if allowed and (a, b) not in self.assumptions:
            self.assumptions.append((a, b))
        return allowed


_CURRENT: ContextVar[Builder] = ContextVar("builder")


def current() -> Builder:
    return _CURRENT.get()


@contextmanager
def building(function: Function, nodes: list[Node] | None = None) -> Iterator[Builder]:
    """Ops called inside append to `nodes`, by default those of the function's body."""
    token = _CURRENT.set(Builder(function, function.body.nodes if nodes is None else nodes))
    try:
        yield current()
    finally:
        _CURRENT.reset(token)


@contextmanager
def extending(block: Block, readings: ChainMap[Hashable, Size]) -> Iterator[None]:
    """Ops called inside append to `block`. An error unlinks it."""
    builder = current()
    outer = builder.nodes, builder.readings
    builder.nodes, builder.readings = block.nodes, readings
    try:
        yield
    except BaseException:
        block.unlink()
        raise
    finally:
        builder.nodes, builder.readings = outer


def trace(body: Callable[..., Sequence[Value]], params: Sequence[Type] = ()) -> Block:
    """The block that `body` builds from its parameters. Unlink it if it goes unused."""
    block = Block([Value(type_) for type_ in params])
    with extending(block, current().readings.new_child()):
        block.use(body(*block.params))
    return block
