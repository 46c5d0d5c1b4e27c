"""Where compiled models and kernels are kept between runs."""

import os
from pathlib import Path


def cache_directory() -> Path:
    """`$ONNXKILN_CACHE`, or the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("ONNXKILN_CACHE"):
        return Path(chosen).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("onnxkiln")
