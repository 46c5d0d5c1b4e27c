"""Python's view of the compiler's `abi.h`, under the same names. A test compares the two.

Plain integers, since each enum would add to every program's start.
"""

from ctypes import Structure, c_int64, c_void_p

ABI_VERSION = 1

FAILED_INDEX = 1
FAILED_DIVISION = 2
FAILED_CHECK = 3
FAILED_MEMORY = 4
FAILED_CANCELLED = 5
FAILED_CALLBACK = 6
FAILED_INTERRUPTED = 7

# A kernel's arguments are a record of int64 words. These slots are its header, and precede it.
RECORD_HEADER = 3
RECORD_FAILURE, RECORD_FLOPS, RECORD_BYTES = -3, -2, -1

STAYS_ON_DEVICE, SHARED_WITH_INPUT = -1, -2  # In place of the bytes of an offered buffer.
FREE_SIZE = -1  # In a port's shape.
NEEDS_CONVERSION = 0  # From the Python entry point, when nothing ran.

# Structures of int64 words, which Python holds as the rows of an array.
OFFER_WORDS = ("address", "bytes")
EVENT_WORDS = ("step", "start", "end", "flops", "bytes", "thread")
PORT_WORDS = ("name", "dtype", "item_bytes", "rank")  # Its shape follows.


def _fields(kind: type, *names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names]


class Context(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights", "pool", "branch_pool", "callback", "cancel", "offers"),
        *_fields(c_int64, "keep_memory", "profile"),
        *_fields(c_int64, "failure", "culprit", "first_detail", "second_detail"),
        ("events", c_void_p),
        ("event_count", c_int64),
    )


class Binding(Structure):
    _fields_ = (
        *_fields(c_void_p, "context", "args", "held"),
        ("header_bytes", c_int64),
        *_fields(c_void_p, "library", "ndarray", "new_array", "set_base", "same_types"),
        *_fields(c_int64, "inputs", "outputs"),
        *_fields(c_void_p, "ports", "serve_step"),
        *_fields(c_void_p, "thread_state", "error_type", "error", "traceback"),
    )
