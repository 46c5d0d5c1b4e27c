"""A loaded artifact, ready to run from any number of threads."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..api.options import SessionOptions, global_thread_counts
from ..errors import Fail, InvalidArgument, InvalidArtifact, OnnxKilnError, RuntimeException
from ..format.artifact import Artifact
from ..format.element_types import native_type
from ..format.manifest import Port
from ..system import cpu
from .failures import bad_index_in
from .host_steps import HostSteps, describe, find_functions
from .native import Context, ContextHead, Library, Pool, Signature, address_of, view
from .ports import Array, StringTable, from_native, is_plain, native_tensors, to_native

NEEDS_CONVERSION, BAD_INDEX, DIVISION_BY_ZERO, FAILED_CHECK, NO_MEMORY, CANCELLED = range(6)
SPIN_NS = 1_000_000

_shared_pools: weakref.WeakValueDictionary[str, Pool] = weakref.WeakValueDictionary()


class Program:
    def __init__(
        self,
        artifact: Artifact,
        options: SessionOptions,
        device: Callable[[int, int], None] | None = None,
    ) -> None:
        self.manifest = manifest = artifact.manifest
        _check_machine(artifact)
        self._weights, self._watch = np.frombuffer(artifact.weights, np.uint8), artifact.watch
        self._signature = Signature(
            [tensor for port in manifest.inputs for tensor in native_tensors(port)],
            [tensor for port in manifest.outputs for tensor in native_tensors(port)],
        )
        self._defaults = {
            port.name: self._default(port, **port.default)
            for port in manifest.inputs
            if port.default
        }
        functions = find_functions(manifest, options.host_functions())
        self._plain = not functions and all(map(is_plain, (*manifest.inputs, *manifest.outputs)))
        self._library = Library(artifact.name, artifact.code)
        self._make_steps = partial(HostSteps, manifest, functions, device, self._library)
        self._keep_memory = options.enable_cpu_mem_arena
        self.pool = _pool(self._library, options, "intra_op")
        parallel = manifest.options.get("parallel")
        self._branch_pool = _pool(self._library, options, "inter_op") if parallel else None
        self._idle: list[Context] = []

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """Every output, in order."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        try:
            return self._run_in(context, feed)
        finally:
            self._idle.append(context)

    def run_with(
        self,
        feed: Mapping[str, Any],
        *,
        cancel: int = 0,
        offers: int = 0,
        events: list[list[int]] | None = None,
        release_memory: bool = False,
    ) -> list[Any]:
        """As `run`. `cancel` and `offers` are addresses for those words of the context.
        `events` receives a (step, start, end, flops, bytes, thread) row for each step run.
        """
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        head = context.head
        try:
            head.cancel, head.offers, head.profile = cancel, offers, events is not None
            head.keep_memory = self._keep_memory and not release_memory
            outputs = self._run_in(context, feed)
            if events is not None:
                events += view(head.events, np.dtype(np.int64), (head.event_count, 6)).tolist()
            return outputs
        finally:
            head.cancel = head.profile = head.offers = 0
            head.keep_memory = self._keep_memory
            self._idle.append(context)

    def _run_in(self, context: Context, feed: Mapping[str, Any]) -> list[Any]:
        if self._plain and type(feed) is dict:
            outputs = context.call(self._defaults | feed if self._defaults else feed)
            if type(outputs) is list:
                return outputs
            if outputs != NEEDS_CONVERSION:
                raise self._failure(context.head)
        table = context.steps.table = StringTable(self.manifest.strings)
        outputs = context.call(self._native_inputs(feed, table))
        if type(outputs) is not list:
            raise self._failure(context.head)
        tensors = iter(outputs)
        return [from_native(port, tensors, table) for port in self.manifest.outputs]

    def _native_inputs(self, feed: Mapping[str, Any], table: StringTable) -> list[Array]:
        if not isinstance(feed, Mapping):
            raise InvalidArgument(f"Inputs must be a dict by name, not {type(feed).__name__}")
        ports = self.manifest.inputs
        names = {port.name for port in ports}
        if unknown := [name for name in feed if name not in names]:
            raise InvalidArgument(
                f"Invalid input name {unknown[0]!r}. The model takes {[p.name for p in ports]}"
            )
        required = [port.name for port in ports if not (port.optional or port.default)]
        if missing := [name for name in required if name not in feed]:
            raise InvalidArgument(f"Required inputs {missing} are missing from {list(feed)}")
        tensors = []
        for port in ports:
            if port.default and port.name not in feed:
                tensors.append(self._defaults[port.name])
            else:
                tensors += to_native(port, feed.get(port.name), table)
        return tensors

    def _default(self, port: Port, offset: int, shape: Sequence[int]) -> Array:
        return np.ndarray(shape, native_type(port.dtype), self._weights, offset)

    def _new_context(self) -> Context:
        kept = (self._weights, self.pool, self._branch_pool)
        context = Context(self._library, self._signature, self._make_steps, *kept)
        context.head.weights = address_of(self._weights)
        context.head.pool = self.pool.address
        context.head.branch_pool = self._branch_pool.address if self._branch_pool else 0
        context.head.keep_memory = self._keep_memory
        if self._watch:
            context.call = self._watch.around(context.call)
        return context

    def _failure(self, head: ContextHead) -> OnnxKilnError:
        if head.failure == CANCELLED:
            return Fail("The run ended because its terminate flag was set")
        if head.failure == NO_MEMORY:
            if head.first_detail < 0:
                return RuntimeException("A tensor's size is negative or overflows")
            return RuntimeException(f"Cannot allocate {head.first_detail} bytes for a tensor")
        if head.failure == FAILED_CHECK:
            message = self.manifest.messages[head.culprit]
            first, second = head.first_detail, head.second_detail
            error = InvalidArgument(message.replace("{0}", str(first)).replace("{1}", str(second)))
            error.check = head.culprit, first, second
            return error
        step = self.manifest.steps[head.culprit]
        if head.failure == BAD_INDEX:
            return InvalidArgument(bad_index_in(step))
        return Fail(f"Integer division by zero in {describe(step)}")


def _check_machine(artifact: Artifact) -> None:
    target = artifact.manifest.target
    if target["triple"] != cpu.triple():
        problem = f"was compiled for {target['triple']}, and this machine is {cpu.triple()}"
    elif missing := sorted(set(target["features"]) - cpu.features()):
        problem = f"needs CPU features that this machine lacks: {', '.join(missing)}"
    else:
        return
    raise InvalidArtifact(
        f"{artifact.name} {problem}. Compile it here, or name this machine's CPU with --cpu."
    )


def _pool(library: Library, options: SessionOptions, kind: str) -> Pool:
    spins = options.session_config_entries().get(f"session.{kind}.allow_spinning") != "0"
    spin_ns = SPIN_NS if spins and kind == "intra_op" else 0
    if options.use_per_session_threads:
        return Pool(library, getattr(options, f"{kind}_num_threads") or cpu.usable_cores(), spin_ns)
    threads = global_thread_counts[kind] or cpu.usable_cores()
    return _shared_pools.setdefault(f"{kind} {threads}", Pool(library, threads, spin_ns))
