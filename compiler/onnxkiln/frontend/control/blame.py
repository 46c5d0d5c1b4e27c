"""Says which node of the model made some IR, or an error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxkiln_passes.ir import control
from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.graph import Origin
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import Unsupported

from ..reading.graphs import SourceNode

# What Python raises when a converter is given attributes or ranks that make no sense.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _NodeError(IRError):
    """An error that already names its node."""

    def __init__(self, node: SourceNode, reason: str) -> None:
        super().__init__(f"{node}: {reason}")
        self.node, self.reason = node, reason


class UnsupportedNode(Unsupported):
    """A refusal that already names its node."""


@contextmanager
def blaming(node: SourceNode) -> Iterator[None]:
    """Attribute what is built, and what goes wrong, to `node`."""
    builder = current()
    outer, builder.origins = builder.origins, (Origin(node.name, node.op_type),)
    try:
        yield
    except (_NodeError, UnsupportedNode):
        raise
    except Unsupported as error:
        raise UnsupportedNode(f"{node}: {error}") from error
    except IRError as error:
        raise _NodeError(node, str(error)) from error
    except _MALFORMED as error:
        raise _NodeError(node, f"its inputs or attributes are not valid ({error})") from error
    finally:
        builder.origins = outer


def fail_runs(condition: Size, error: IRError) -> None:
    """Leaves an error for the runs in which `condition` holds."""
    if isinstance(error, _NodeError):
        with blaming(error.node):
            control.check(1 - condition, error.reason)
    else:
        control.check(1 - condition, str(error))
