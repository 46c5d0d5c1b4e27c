"""Links generated objects and the support code into a shared library."""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from onnxkiln.cache.directory import user_cache
from onnxkiln_runtime.errors import Fail

SUPPORT = Path(__file__).parent
OLDEST_GLIBC = "2.28"


def link(objects: Sequence[Path], triple: str) -> bytes:
    """The library of one artifact. The same objects give the same bytes."""
    support = sorted(SUPPORT.glob("*.c"))
    return build_library([*support, *objects], triple, SUPPORT / "exports.map")


def build_library(sources: Sequence[Path], triple: str, exports: Path) -> bytes:
    """A stripped library of C files and objects. Zig caches what it compiles."""
    with tempfile.TemporaryDirectory(prefix="onnxkiln-") as folder:
        library = Path(folder, "code.so")
        command = [
            *c_compiler(triple),
            *("-O2", "-g0", "-fPIC", "-fno-strict-aliasing", "-shared", "-s"),
            *("-Wl,-z,defs", "-Wl,--gc-sections", f"-Wl,--version-script={exports}"),
            *map(str, sources),
            *("-o", str(library), "-lm", "-lpthread", "-ldl"),
        ]
        zig_cache = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(user_cache("zig", os.W_OK))
        environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": zig_cache}
        try:
            subprocess.run(command, check=True, capture_output=True, text=True, env=environment)
        except OSError as error:
            raise Fail(f"Cannot run the linker {command[0]}: {error.strerror}") from error
        except subprocess.CalledProcessError as error:
            raise Fail(f"Linking failed:\n{error.stderr.strip()[-2000:]}") from error
        return library.read_bytes()


def c_compiler(triple: str) -> list[str]:
    """`$ONNXKILN_CC` when building for this machine, and otherwise Zig."""
    chosen = os.environ.get("ONNXKILN_CC", "").strip()
    if chosen and triple.startswith(platform.machine()):
        try:
            return shlex.split(chosen)
        except ValueError as error:
            raise Fail(f"$ONNXKILN_CC is not a command: {error}") from error
    # Zig's compiler runtime takes seconds to build, and would replace glibc's memcpy and libm.
    target = f"{triple}.{OLDEST_GLIBC}"
    return [sys.executable, "-m", "ziglang", "cc", "-target", target, "-rtlib=none"]
