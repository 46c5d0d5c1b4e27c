"""All that the runtime asks of an operating system. mypy checks each system's module against it."""

from collections.abc import Callable
from ctypes import CDLL
from typing import BinaryIO, Protocol


class OperatingSystem(Protocol):
    """A function that fails raises OSError."""

    # The processor

    def triple(self) -> str: ...

    def cpu_features(self) -> frozenset[str]:
        """Under LLVM's names."""

    def cpu_vendor(self) -> str:
        """CPUID's vendor string, or the number of an Arm implementer in hexadecimal."""

    def cpu_name(self) -> str: ...

    def second_level_cache_bytes(self) -> int | None: ...

    def usable_cores(self) -> int:
        """The physical cores that this process may keep busy."""

    # Libraries

    def open_library(self, code: bytes) -> int:
        """The handle of a private copy."""

    def library_symbol(self, handle: int, name: str) -> int: ...

    def close_library(self, handle: int) -> None: ...

    def process_symbols(self) -> CDLL:
        """Those that the libraries of this process have made global."""

    # Memory and files

    def user_caches(self) -> str:
        """The folder for this user's caches."""

    def memory_file(self) -> tuple[BinaryIO, str]:
        """A new file that is on no disk, and a path to it for this process."""

    def private_pages(self, size: int) -> memoryview: ...

    def map_file(self, descriptor: int, size: int) -> int:
        """The address of a read-only mapping, which holds no descriptor."""

    def unmap(self, addresses: range) -> None: ...

    def prefer_huge_pages(self, addresses: range) -> None: ...

    def evict(self, addresses: range) -> None:
        """Takes a mapped file's pages out of the resident set."""

    def survive_truncation(self, mapping_at: Callable[[int], range | None]) -> None:
        """Makes a mapping that `mapping_at` knows read as zeros once its file is cut short."""

    def file_stamp(self, path: bytes) -> tuple[int, object]:
        """A file's identity and when it was last written. The identity is 0 if it is gone."""
