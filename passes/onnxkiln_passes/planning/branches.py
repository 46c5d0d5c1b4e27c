"""Finds the chains of nodes that can run at the same time.

A block runs in waves. A wave's chains depend only on earlier waves, so one with several is a fork.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..ir.control import BIND_DIM, CHECK, SPLICE
from ..ir.graph import Block, Function, Node, Value
from ..ir.kinds import VIEWS
from ..ir.sizes import Symbol
from ..ir.term import free_symbols
from ..ir.uses import symbols_read, uses
from .memory import Fork, MemoryPlan

Chain = list[Node]

_BOOKKEEPING = (CHECK, BIND_DIM, SPLICE)  # Not worth a thread.


def plan_branches(function: Function, plan: MemoryPlan) -> None:
    """Gives each block of `plan` its order, and moves each release past the value's last user."""
    for block in function.body.blocks():
        if block not in plan.handed:  # The inside of a kernel.
            continue
        order: list[Node | Fork] = []
        for wave in _waves(_dependencies(block, plan)):
            busy = [c for c in wave if any(node.op not in _BOOKKEEPING for node in c)]
            forked = busy if len(busy) > 1 else []
            order += [node for chain in wave if chain not in forked for node in chain]
            order += [Fork(forked)] if forked else []
        plan.orders[block] = order
        _move_releases(order, plan)


def _symbols(user: Node | Block, plan: MemoryPlan) -> Iterator[Symbol]:
    yield from free_symbols(tuple((x.shape, plan.base(x).held_sizes) for x in user.operands))
    if isinstance(user, Node):
        yield from symbols_read(user)
        for region in user.regions:
            yield from _symbols(region, plan)
            for inner in region.nodes:
                yield from _symbols(inner, plan)


def _dependencies(block: Block, plan: MemoryPlan) -> dict[Node, set[Node]]:
    """What each node waits for, in an order they can run in. Kernels rely on earlier checks."""
    nodes = [node for node in block.nodes if node.op not in VIEWS]
    sources: dict[Value | Symbol, Node] = {x: node for node in nodes for x in node.results}
    sources |= {symbol: node for node in nodes for symbol in free_symbols(node.defines)}
    needs: dict[Node, set[Node]] = {}
    readers: dict[Value | Symbol, list[Node]] = defaultdict(list)
    for node in nodes:
        read: list[Value | Symbol] = [*map(plan.base, uses(node)), *_symbols(node, plan)]
        needs[node] = {sources[x] for x in read if x in sources} - {node}
        needs[node].update(*(readers[x] for x in (*plan.taken[node], *plan.spent[node])))
        for x in read:
            readers[x].append(node)
    # Checks that wait for nothing go first, or each would hold back all that follows it.
    nodes.sort(key=lambda node: node.op is not CHECK or bool(needs[node]))
    last_check: set[Node] = set()
    for node in nodes:
        needs[node] |= last_check
        last_check = {node} if node.op is CHECK else last_check
    return {node: needs[node] for node in nodes}


def _waves(needs: Mapping[Node, set[Node]]) -> list[list[Chain]]:
    """A node extends a chain if it is the only one to wait for that chain's end."""
    waiting = Counter(source for sources in needs.values() for source in sources)
    waves: dict[int, list[Chain]] = defaultdict(list)
    places: dict[Node, tuple[int, Chain]] = {}
    for node, sources in needs.items():
        wave = max((places[source][0] for source in sources), default=-1)
        latest = [places[source][1] for source in sources if places[source][0] == wave]
        chain = latest[0] if latest and all(other is latest[0] for other in latest) else []
        if not (chain and chain[-1] in sources and waiting[chain[-1]] == 1):
            wave, chain = wave + 1, []
            waves[wave].append(chain)
        chain.append(node)
        places[node] = wave, chain
    return [waves[wave] for wave in range(len(waves))]


def _move_releases(order: Sequence[Node | Fork], plan: MemoryPlan) -> None:
    released: list[Value] = []
    last_user: dict[Value, Node | Fork] = {}
    for item in order:
        first_chain: dict[Value, Chain] = {}
        for chain in item.chains if isinstance(item, Fork) else [[item]]:
            for node in chain:
                released += plan.releases.pop(node, [])
                for x in (*map(plan.base, uses(node)), *node.results):
                    last_user[x] = node if first_chain.setdefault(x, chain) is chain else item
    for x in released:
        plan.releases[last_user[x]].append(x)
