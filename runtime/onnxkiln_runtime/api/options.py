"""Options of sessions and runs, with ONNX Runtime's names and defaults."""

from __future__ import annotations

import ctypes
import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from ..errors import InvalidArgument, RuntimeException
from ..execution.program import ProgramOptions

if TYPE_CHECKING:
    from .custom_ops import CustomOp
    from .providers import OrtEpDevice

MOST_THREADS = 4096


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class NotOnnxWarning(UserWarning):
    """A file is about to get a name that promises another format."""


def _integer(low: int, high: int) -> Callable[[Any], int]:
    def checked(value: Any) -> int:
        if not low <= (number := operator.index(value)) <= high:
            raise ValueError(f"it must be between {low} and {high}")
        return number

    return checked


def _saved_artifact_path(value: str | os.PathLike[str]) -> str:
    if (path := os.fspath(value)).lower().endswith((".onnx", ".ort")):
        warnings.warn(
            f"optimized_model_filepath {path!r} will hold an onnxkiln artifact, which is not ONNX. "
            "Name it .kiln. Saving an optimised ONNX model needs ONNX Runtime's native library.",
            NotOnnxWarning,
            stacklevel=4,
        )
    return path


_thread_count = _integer(-1, MOST_THREADS)
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "graph_optimization_level": GraphOptimizationLevel,
    "execution_mode": ExecutionMode,
    "execution_order": ExecutionOrder,
    "intra_op_num_threads": _thread_count,
    "inter_op_num_threads": _thread_count,
    "log_severity_level": _integer(-1, 4),
    "log_verbosity_level": _integer(0, 2**31),
    "optimized_model_filepath": _saved_artifact_path,
    "profile_file_prefix": os.fspath,
}

global_thread_counts = {"intra_op": 0, "inter_op": 0}
default_seed: int | None = None


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Sizes the pools that later sessions share if they set `use_per_session_threads = False`."""
    global_thread_counts.update(
        intra_op=_convert("intra_op_num_threads", intra_op_num_threads),
        inter_op=_convert("inter_op_num_threads", inter_op_num_threads),
    )


def set_seed(seed: int) -> None:
    """Seeds the random operators of later sessions, where the model gives no seed."""
    global default_seed
    default_seed = _convert("The seed", seed)


def _convert(name: str, value: Any, kind: Callable[[Any], Any] = int) -> Any:
    try:
        return _CONVERSIONS.get(name, kind)(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} cannot be {value!r}: {error}") from error


class _Options:
    """Defaults are class attributes, so an instance's own attributes are those that were set."""

    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            default = getattr(type(self), name)  # A misspelt option is an AttributeError.
            if not isinstance(default, property):
                value = _convert(name, value, type(default))
        super().__setattr__(name, value)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeException(f"{type(self).__name__} has no config entry {key!r}")
        return self._entries[key]


class SessionOptions(_Options):
    """A session copies its options when it is made."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT  # The compiler decides.
    use_per_session_threads: bool = True
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False  # Runs are deterministic either way.

    def __init__(self) -> None:
        super().__init__()
        self._dims: dict[str, int] = {}
        self._denotations: dict[str, int] = {}
        self._custom_ops: dict[str, CustomOp] = {}
        self._providers: dict[str, Mapping[str, str]] = {}

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        """For a session that is given no `providers`."""
        self._providers.setdefault(name, dict(options))

    def add_provider_for_devices(
        self, devices: Sequence[OrtEpDevice], options: Mapping[str, str]
    ) -> None:
        for found in devices:
            on_cpu = found.device.type.name == "CPU"
            place = {} if on_cpu else {"device_id": str(found.device.device_id)}
            self.add_provider(found.ep_name, {**place, **options})

    def has_providers(self) -> bool:
        return bool(self._providers)

    def added_providers(self) -> list[tuple[str, Mapping[str, str]]]:
        return list(self._providers.items())

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def session_config_entries(self) -> dict[str, str]:
        return dict(self._entries)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = _convert(f"Size {name!r}", size, _integer(0, 2**62))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denotations[denotation] = _convert(f"Size {denotation!r}", size, _integer(0, 2**62))

    def register_custom_op(self, op: CustomOp) -> None:
        """Registers an operator made by `numpy_op` or `ir_op`."""
        self._custom_ops[op.name] = op

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """Registers the operators that a library lists in its `onnxkiln_custom_ops` function."""
        from .native_ops import load_library

        for op in load_library(path):
            self.register_custom_op(op)

    def register_custom_ops_using_function(self, name: str) -> None:
        """Registers the operators listed by a function that is already in this process."""
        from .native_ops import load_function

        for op in load_function(name):
            self.register_custom_op(op)

    def program_options(self) -> ProgramOptions:
        """Those that act at run time, with the process's own settings as they are now."""
        own_threads = {"intra_op": self.intra_op_num_threads, "inter_op": self.inter_op_num_threads}
        threads = own_threads if self.use_per_session_threads else global_thread_counts
        return ProgramOptions(
            functions={name: op.function for name, op in self._custom_ops.items() if op.results},
            seed=default_seed,
            keep_memory=self.enable_cpu_mem_arena,
            threads={pool: max(count, 0) for pool, count in threads.items()},
            spins=self._entries.get("session.intra_op.allow_spinning") != "0",
            shares_pools=not self.use_per_session_threads,
        )

    def compile_options(self) -> dict[str, Any]:
        """Those that have been set and act at compile time, under the compiler's names."""
        chosen, options = vars(self), dict[str, Any]()
        if "graph_optimization_level" in chosen:
            options["opt_level"] = min(int(self.graph_optimization_level), 3)
        if "execution_mode" in chosen:
            options["parallel"] = self.execution_mode == ExecutionMode.ORT_PARALLEL
        if chosen.keys() & {"enable_mem_pattern", "enable_mem_reuse"}:
            options["mem_pattern"] = self.enable_mem_pattern and self.enable_mem_reuse
        listed = {
            "dims": self._dims,
            "denotations": self._denotations,
            "custom_ops": tuple(self._custom_ops.values()),
        }
        return options | {name: value for name, value in listed.items() if value}

    def copy(self) -> SessionOptions:
        twin = SessionOptions()
        for name, value in vars(self).items():
            vars(twin)[name] = dict(value) if isinstance(value, dict) else value
        return twin


class RunOptions(_Options):
    only_execute_path_to_fetches: bool = False  # A run computes every output either way.

    def __init__(self) -> None:
        super().__init__()
        self._terminate = ctypes.c_int32(0)

    @property
    def terminate(self) -> bool:
        """Setting this stops every run that uses these options, now and until it is cleared."""
        return bool(self._terminate.value)

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate.value = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def run_arguments(self) -> dict[str, Any]:
        """What `Program.run_with` needs of these options."""
        shrink = self._entries.get("memory.enable_memory_arena_shrinkage")
        return {"cancel": ctypes.addressof(self._terminate), "release_memory": bool(shrink)}
