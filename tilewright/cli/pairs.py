"""Reading the flags that give a value for a name."""

from pathlib import Path
from typing import Any

from tilewright.ir.errors import OperandError, quote


def read_shapes(arguments: list[str] | None) -> dict[str, str]:
    return _pairs("--shape", "input_ids=1x128", [each.rpartition("=") for each in arguments or ()])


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
