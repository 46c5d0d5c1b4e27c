"""This machine's processor: its features under LLVM's names, and how many cores we may use."""

import math
import os
from collections.abc import Iterator
from functools import cache

from ..execution.native import libc

_ARM_VENDORS = {
    "0x41": "Arm",
    "0x46": "Fujitsu",
    "0x48": "HiSilicon",
    "0x4e": "NVIDIA",
    "0x51": "Qualcomm",
    "0x61": "Apple",
    "0xc0": "Ampere",
}
_X86_VENDORS = {"AuthenticAMD": "AMD", "GenuineIntel": "Intel"}

_AT_HWCAP, _AT_HWCAP2 = 16, 26
ARM_HWCAPS = (  # In the order of their bits.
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


@cache
def features() -> frozenset[str]:
    flags = _description().get("flags", "").split()
    if os.uname().machine == "aarch64":  # An emulator may show its host's /proc/cpuinfo.
        bits = libc.getauxval(_AT_HWCAP)
        flags = [name for bit, name in enumerate(ARM_HWCAPS) if bits >> bit & 1]
        bits = libc.getauxval(_AT_HWCAP2)
        flags += [name for bit, name in _ARM_HWCAPS2.items() if bits >> bit & 1]
        flags += _description().get("Features", "").split()
    return frozenset(_LLVM_NAMES.get(flag, flag.replace("_", "")) for flag in flags)


def linux_name(feature: str) -> str:
    """A feature as /proc/cpuinfo lists it, less underscores."""
    renamed = {llvm: linux for linux, llvm in _LLVM_NAMES.items()}
    return renamed.get(feature, feature).replace("_", "")


def triple() -> str:
    system = os.uname()
    return f"{system.machine}-{system.sysname.lower()}-gnu"


def vendor() -> str:
    code = _description().get("vendor_id") or _description().get("CPU implementer", "")
    return (_X86_VENDORS | _ARM_VENDORS).get(code, code)


def model_name() -> str:
    return _description().get("model name", os.uname().machine)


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


def _read(path: str) -> str:
    """Empty where the file is absent, as these are in many sandboxes."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
