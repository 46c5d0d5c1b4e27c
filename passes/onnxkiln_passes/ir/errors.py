"""The error of an ill-formed program."""


class IRError(Exception):
    """An op was given operands or attributes that it cannot take, or failed when evaluated."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise IRError(message)
