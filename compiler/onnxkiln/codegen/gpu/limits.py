"""What a device allows."""

THREADS = 256  # In a block: the most that every WebGPU adapter allows.
WARP = 32


class Unfit(Exception):
    """The device cannot run a kernel exactly, or only very slowly. It becomes a CPU step."""
