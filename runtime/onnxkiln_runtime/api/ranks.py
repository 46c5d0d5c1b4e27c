"""Inputs whose rank the model does not declare. Their ports are of the kind "unranked"."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InvalidArgument
from ..format.manifest import Port
from .values import OrtValue


def ranks_in_feed(inputs: Sequence[Port], feed: Mapping[str, Any]) -> dict[str, int]:
    """The ranks that a run gives to the inputs which lack one."""
    if not isinstance(feed, Mapping):
        raise InvalidArgument(f"The feed must be a dict, not {type(feed).__name__}")
    return {port.name: _rank(port, feed) for port in inputs if port.kind == "unranked"}


def _rank(port: Port, feed: Mapping[str, Any]) -> int:
    if port.name not in feed and not port.optional:
        raise InvalidArgument(f"Required input {port.name!r} is missing from {list(feed)}")
    value: Any = feed.get(port.name)
    try:
        return len(np.shape(value.value() if isinstance(value, OrtValue) else value))
    except ValueError as error:
        raise InvalidArgument(f"Input {port.name!r} is not a tensor: {error}") from error
