"""The error of an ill-formed program."""

INDEX_OUT_OF_RANGE = "index {0} is out of range [-{1}, {1})"  # With the index and the size.


class IRError(Exception):
    """An op was given operands or attributes that it cannot take, or failed when evaluated."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise IRError(message)
