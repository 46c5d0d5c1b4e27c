"""What a failed run says, on the CPU, on a GPU and from C. The compiler words failed checks."""

from __future__ import annotations

from collections.abc import Iterable

from ..errors import Fail, InvalidArgument, OnnxKilnError, RuntimeException
from ..format import abi
from ..format.manifest import Manifest, Step

# As in the text of a check, {0} stands for the failure's first detail.
NO_MEMORY = "Cannot allocate {0} bytes for a tensor"
IMPOSSIBLE_SIZE = "A tensor's size is negative or overflows"


def describe(step: Step) -> str:
    """The ONNX nodes behind a step, for a message."""
    nodes = ", ".join(map(repr, step.nodes)) or repr(step.name)
    types = f" ({', '.join(step.op_types)})" if step.op_types else ""
    return f"node{'s' if len(step.nodes) > 1 else ''} {nodes}{types}"


def indexing_nodes(nodes: Iterable[tuple[str, str]]) -> str:
    """Among some names and types of nodes that were computed as one, those that take indices."""
    nodes = list(nodes)
    suspects = [node for node in nodes if "Gather" in node[1] or "Scatter" in node[1]]
    return " or ".join(f"{op_type} node {name!r}" for name, op_type in suspects or nodes)


def bad_index_in(step: Step) -> str:
    """For a kernel that does not say which index it was, as on a GPU."""
    where = indexing_nodes(zip(step.nodes, step.op_types)) or repr(step.name)
    return f"{where}: an index is out of range"


def zero_division_in(step: Step) -> str:
    return f"Integer division by zero in {describe(step)}"


def kernel_error(failure: int, step: Step) -> OnnxKilnError:
    if failure == abi.FAILED_INDEX:
        return InvalidArgument(bad_index_in(step))
    return Fail(zero_division_in(step))


def run_error(context: abi.Context, manifest: Manifest) -> OnnxKilnError:
    """Of a run that failed in native code. A callback or a signal handler raises its own."""
    first, second = context.first_detail, context.second_detail
    if context.failure == abi.FAILED_CANCELLED:
        return Fail("The run ended because its terminate flag was set")
    if context.failure == abi.FAILED_MEMORY:
        return RuntimeException(IMPOSSIBLE_SIZE if first < 0 else NO_MEMORY.format(first))
    if context.failure == abi.FAILED_CHECK:
        message = manifest.messages[context.culprit]
        error = InvalidArgument(message.replace("{0}", str(first)).replace("{1}", str(second)))
        error.check = context.culprit, first, second
        return error
    return kernel_error(context.failure, manifest.steps[context.culprit])
