"""How an index that is out of range is reported. The compiler words most such errors."""

from __future__ import annotations

from collections.abc import Iterable

from ..format.manifest import Step


def indexing_nodes(nodes: Iterable[tuple[str, str]]) -> str:
    """Among some names and types of nodes that were computed as one, those that take indices."""
    nodes = list(nodes)
    suspects = [node for node in nodes if "Gather" in node[1] or "Scatter" in node[1]]
    return " or ".join(f"{op_type} node {name!r}" for name, op_type in suspects or nodes)


def bad_index_in(step: Step) -> str:
    """For a kernel that does not say which index it was, as on a GPU."""
    where = indexing_nodes(zip(step.nodes, step.op_types)) or repr(step.name)
    return f"{where}: an index is out of range"
