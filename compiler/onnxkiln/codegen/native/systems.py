"""What it takes to build a shared library for each operating system."""

from dataclasses import dataclass

from onnxkiln_runtime.errors import Unsupported


@dataclass(frozen=True, kw_only=True)
class System:
    # What follows the architecture in a triple. It chooses LLVM's object format and convention.
    triple_suffix: str
    os_source: str  # The file of this folder that defines os.h.
    library_name: str  # With {} for the stem.
    oldest_version: str  # That the library must load on, as Zig spells it after a triple.
    link_flags: tuple[str, ...]  # They must strip it, drop unused code and refuse unknown symbols.
    # The text of a file that lists the exports, its line for each, and the flag that reads it.
    export_list: str
    export_line: str
    export_flag: str


LINUX = System(
    triple_suffix="linux-gnu",
    os_source="os_linux.c",
    library_name="lib{}.so",
    oldest_version="2.28",  # Of glibc.
    link_flags=("-s", "-Wl,--gc-sections", "-Wl,-z,defs", "-lm", "-lpthread", "-ldl"),
    export_list="{{ global: {} local: *; }};",
    export_line="{};\n",
    export_flag="-Wl,--version-script={}",
)
SYSTEMS = (LINUX,)


def system_of(triple: str) -> System:
    for system in SYSTEMS:
        if triple.endswith(f"-{system.triple_suffix}"):
            return system
    raise Unsupported(f"Cannot build a library for {triple}")
