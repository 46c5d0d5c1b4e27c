"""Lets commands share options: a parameter whose type is a dataclass stands for its fields."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it, with one flat list of parameters."""
    own, groups = [], {}
    for name, parameter in inspect.signature(command).parameters.items():
        kind: Any = parameter.annotation
        if is_dataclass(kind):
            groups[name] = parameter.annotation, inspect.signature(parameter.annotation).parameters
        else:
            own.append(parameter)

    @wraps(command)
    def flat(**arguments: Any) -> None:
        values = {
            name: group(**{field: arguments.pop(field) for field in fields})
            for name, (group, fields) in groups.items()
        }
        command(**arguments, **values)

    parameters = [*own, *(field for _, fields in groups.values() for field in fields.values())]
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
