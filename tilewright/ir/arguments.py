"""Checks on the arguments that users give."""

from numbers import Integral

from .errors import Error, quote


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise Error(f"{name} must be a whole number from {least} to {most}, not {quote(value)}")
    return int(value)


def one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise Error(f"{name} must be one of {', '.join(choices)}, not {quote(value)}")
    return str(value)
