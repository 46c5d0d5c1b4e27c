"""Linux with glibc, on x86-64 and aarch64. `interface.py` says what each function does."""

from __future__ import annotations

import _ctypes
import ctypes
import math
import mmap
import os
from collections.abc import Callable, Iterator
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from typing import BinaryIO

_libc = ctypes.CDLL(None, use_errno=True)


def _last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def _read(path: str) -> str:
    """Empty where the file is absent, as those of /sys are in many sandboxes."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


# The processor

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_HWCAPS = (  # In the order of their bits.
    *("fp", "asimd", "evtstrm", "aes", "pmull", "sha1", "sha2", "crc32", "atomics", "fphp"),
    *("asimdhp", "cpuid", "asimdrdm", "jscvt", "fcma", "lrcpc", "dcpop", "sha3", "sm3", "sm4"),
    *("asimddp", "sha512", "sve", "asimdfhm"),
)
_ARM_HWCAPS2 = {13: "i8mm", 14: "bf16"}

# Linux's names, where LLVM's are not simply the same without underscores.
_LLVM_NAMES = {
    "abm": "lzcnt",
    "amx_bf16": "amx-bf16",
    "amx_int8": "amx-int8",
    "amx_tile": "amx-tile",
    "asimd": "neon",
    "asimddp": "dotprod",
    "asimdfhm": "fp16fml",
    "asimdhp": "fullfp16",
    "asimdrdm": "rdm",
    "atomics": "lse",
    "bmi1": "bmi",
    "fp": "fp-armv8",
    "lahf_lm": "sahf",
    "pclmulqdq": "pclmul",
    "pni": "sse3",
    "sha_ni": "sha",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
}


@cache
def _description() -> dict[str, str]:
    fields = {}
    with open("/proc/cpuinfo") as lines:
        for line in lines:
            key, colon, value = line.partition(":")
            if not colon:  # The first core's entry has ended.
                break
            fields[key.strip()] = value.strip()
    return fields


def triple() -> str:
    return f"{os.uname().machine}-linux-gnu"


def cpu_features() -> frozenset[str]:
    flags = _description().get("flags", "").split()
    if os.uname().machine == "aarch64":  # An emulator may show its host's /proc/cpuinfo.
        bits = _libc.getauxval(_AT_HWCAP)
        flags = [name for bit, name in enumerate(_ARM_HWCAPS) if bits >> bit & 1]
        bits = _libc.getauxval(_AT_HWCAP2)
        flags += [name for bit, name in _ARM_HWCAPS2.items() if bits >> bit & 1]
        flags += _description().get("Features", "").split()
    return frozenset(_LLVM_NAMES.get(flag, flag.replace("_", "")) for flag in flags)


def cpu_vendor() -> str:
    return _description().get("vendor_id") or _description().get("CPU implementer", "")


def cpu_name() -> str:
    return _description().get("model name", os.uname().machine)


def second_level_cache_bytes() -> int | None:
    kibibytes = _read("/sys/devices/system/cpu/cpu0/cache/index2/size").strip().removesuffix("K")
    return int(kibibytes) << 10 if kibibytes.isdigit() else None


def usable_cores() -> int:
    """The physical cores in this process's affinity mask, within its cgroups' CPU quotas."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    return min([cores, *cpu_quotas()])


def cpu_quotas(groups: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> Iterator[int]:
    """The cores allowed by each cgroup of this process, and by their ancestors.

    In a container the root may itself be one of them, and then the folders below it are absent.
    """
    for line in _read(groups).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = f"{root}/{controllers}", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        parts = path.rstrip("/").split("/")
        for depth in range(len(parts)):
            folder = mount + "/".join(parts[: depth + 1])
            match " ".join(_read(f"{folder}/{name}") for name in files).split():
                case [quota, period] if quota.isdigit():
                    yield math.ceil(int(quota) / int(period))


# Libraries


def open_library(code: bytes) -> int:
    file, path = memory_file()
    with file:
        file.write(code)
        file.flush()
        handle: int = _ctypes.dlopen(path, os.RTLD_NOW)
    return handle


def library_symbol(handle: int, name: str) -> int:
    address: int = _ctypes.dlsym(handle, name)
    return address


def close_library(handle: int) -> None:
    _ctypes.dlclose(handle)


def process_symbols() -> ctypes.CDLL:
    return ctypes.CDLL(None)


# Memory and files

_MFD_CLOEXEC = 0x1
_MAP_FAILED, _MAP_FIXED, _SIGBUS, _SA_SIGINFO = c_void_p(-1).value, 0x10, 7, 4
_mmap = ctypes.CFUNCTYPE(
    c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64, use_errno=True
)(("mmap", _libc))
_munmap = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t)(("munmap", _libc))
_madvise = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("madvise", _libc))


def user_caches() -> str:
    return os.environ.get("XDG_CACHE_HOME", "").strip() or os.path.expanduser("~/.cache")


def memory_file() -> tuple[BinaryIO, str]:
    # Pythons built against an old glibc, as conda's and uv's are, have no os.memfd_create.
    descriptor: int = _libc.memfd_create(b"onnxkiln", _MFD_CLOEXEC)
    if descriptor < 0:
        raise _last_error()
    return open(descriptor, "r+b"), _unique_path(descriptor)


def _unique_path(descriptor: int) -> str:
    """A path to an open file that spells its inode's number in `/` and `./`.

    dlopen knows a loaded library by its path, and a descriptor's number soon serves again.
    """
    spelling = f"{os.fstat(descriptor).st_ino:b}".replace("0", "/").replace("1", "./")
    return f"/proc/self/fd/{spelling}{descriptor}"


def private_pages(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE))[:size]


def map_file(descriptor: int, size: int) -> int:
    address: int = _mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise _last_error()
    return address


def unmap(addresses: range) -> None:
    _munmap(addresses.start, len(addresses))


def prefer_huge_pages(addresses: range) -> None:
    _madvise(addresses.start, len(addresses), mmap.MADV_HUGEPAGE)


def evict(addresses: range) -> None:
    _madvise(addresses.start, len(addresses), mmap.MADV_DONTNEED)


class _Action(ctypes.Structure):
    _fields_ = (
        *(("handler", c_void_p), ("mask", c_int64 * 16)),
        *(("flags", c_int), ("restorer", c_void_p)),
    )


class _Fault(ctypes.Structure):
    _fields_ = (("signal", c_int), ("errno", c_int), ("code", c_int), ("address", c_size_t))


_earlier_action = _Action()
_handlers: dict[object, object] = {}  # Kept alive for as long as a signal may come.


def _on_bus_error(
    mapping_at: Callable[[int], range | None], number: int, details: int, _: int
) -> None:
    """Turns a mapping whose file was cut short into zeros. Any other cause is not ours.

    Python may run here, because such a fault stops only code that was reading the mapping.
    """
    fault = _Fault.from_address(details)
    was_sent = fault.code <= 0
    if not was_sent and (mapping := mapping_at(fault.address)):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        if _mmap(mapping.start, len(mapping), mmap.PROT_READ, flags, -1, 0) != _MAP_FAILED:
            return
    _libc.sigaction(number, ctypes.byref(_earlier_action), None)
    if was_sent:  # A fault happens again by itself.
        os.kill(os.getpid(), number)


def survive_truncation(mapping_at: Callable[[int], range | None]) -> None:
    if mapping_at in _handlers:
        return
    handler = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(partial(_on_bus_error, mapping_at))
    if _handlers.setdefault(mapping_at, handler) is handler:  # Two threads may come here at once.
        action = _Action(handler=ctypes.cast(handler, c_void_p), flags=_SA_SIGINFO)
        _libc.sigaction(_SIGBUS, ctypes.byref(action), ctypes.byref(_earlier_action))


# os.stat would give up the interpreter lock, which a busy program is slow to hand back.
_statx = ctypes.pythonapi.statx
_AT_FDCWD, _AT_STATX_DONT_SYNC, _STATX_INO_MTIME = -100, 0x4000, 0x140
_Status = ctypes.c_int64 * 32
_INODE, _SECONDS, _NANOSECONDS = 4, 14, 15


def file_stamp(path: bytes) -> tuple[int, object]:
    status = _Status()
    _statx(_AT_FDCWD, path, _AT_STATX_DONT_SYNC, _STATX_INO_MTIME, status)
    return status[_INODE], (status[_SECONDS], status[_NANOSECONDS])
