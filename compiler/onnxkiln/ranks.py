"""A compile needs the rank of every input. A session can wait for a run to give it."""

from collections.abc import Sequence

from onnxkiln_runtime.errors import Unsupported
from onnxkiln_runtime.format.manifest import Port


class UnknownRank(Unsupported):
    """Neither the model nor the option `shapes` gives the rank of an input."""


def require_ranks(inputs: Sequence[Port]) -> None:
    for name in (port.name for port in inputs if port.kind == "unranked"):
        raise UnknownRank(
            f"input {name!r} has no declared shape. Give it one, as in "
            f"--shape '{name}=batch,?,3' or shapes={{{name!r}: ['batch', None, 3]}}"
        )
