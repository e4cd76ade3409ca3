"""Reading the flags that give a value for a name."""

import re
from itertools import dropwhile
from pathlib import Path
from typing import Any

from tilewright.ir.errors import OperandError, quote
from tilewright.ir.text import read_lines


def read_shapes(arguments: list[str] | None) -> dict[str, str]:
    return _pairs("--shape", "input_ids=1x128", [each.rpartition("=") for each in arguments or ()])


def read_lengths(arguments: list[str] | None) -> dict[str, list[int]] | list[int] | None:
    """Each argument is `9,31` or a file of such numbers, after `NAME=` if there are several ranges."""
    if not arguments:
        return None
    if len(arguments) == 1 and not re.match(r"[^=/]+=", arguments[0]):
        return _numbers(arguments[0])
    named = _pairs("--lengths", "sequence=9,31", [each.partition("=") for each in arguments])
    return {name: _numbers(text) for name, text in named.items()}


def _numbers(argument: str) -> list[int]:
    text = argument
    if not re.fullmatch(r"[-0-9,\s]*", argument):
        try:
            lines = read_lines(Path(argument).expanduser())
            text = " ".join(dropwhile(lambda line: not re.search(r"\d", line), lines))  # A heading may come first.
        except OSError as error:
            raise OperandError(
                f"cannot read the lengths from {quote(argument)}: {error.strerror}; give a file, or a list as in 9,31"
            ) from None
    words = re.sub('[,;"]', " ", text).split()
    if wrong := [word for word in words if not re.fullmatch(r"[0-9]{1,12}(\.00?)?", word)]:
        raise OperandError(f"bad --lengths {quote(argument)}: {quote(wrong[0])} is not a whole number from 0 up")
    return [int(word.partition(".")[0]) for word in words]


def split_samples(sources: list[str], samples: list[str] | None) -> tuple[list[str], list[str] | None]:
    """In `--samples *.npz`, the flag only takes the first file. The others arrive among the sources."""
    if not samples:
        return sources, None
    more = [each for each in sources if each.lower().endswith(".npz")]
    if len(more) == len(sources):
        raise OperandError("all the files are samples; also name the model, as in net.onnx --samples a.npz b.npz")
    return [each for each in sources if each not in more], [*samples, *more]


def load_constants(arguments: list[str] | None) -> dict[str, Any]:
    import numpy as np

    constants = {}
    for name, path in _pairs("--constant", "b=weights.npy", [each.partition("=") for each in arguments or ()]).items():
        try:
            # Mapped, so that a header that claims a huge shape is refused before anything is read.
            constants[name] = np.lib.format.open_memmap(Path(path).expanduser(), mode="r")
        except Exception as error:  # NumPy's header parser lets many kinds through.
            cause = error.strerror if isinstance(error, OSError) else f"it is not a .npy file of numbers ({error})"
            raise OperandError(f"cannot read the constant {quote(name)} from {path}: {cause}") from None
    return constants


def _pairs(flag: str, example: str, arguments: list[tuple[str, str, str]]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for name, equals, value in arguments:
        if not (name and equals) or name in pairs:
            raise OperandError(f"bad {flag} {quote(name + equals + value)}; give each name once, as in {example}")
        pairs[name] = value
    return pairs
