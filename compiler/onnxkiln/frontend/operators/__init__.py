"""The converters, each a short function over IR ops."""

import importlib
import pkgutil
from functools import cache


@cache
def register_all() -> None:
    """Imports every module here, which fills the registry."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
