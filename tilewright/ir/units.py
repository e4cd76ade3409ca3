"""Durations, sizes and rates, as people write and read them."""

import math
import re
from datetime import timedelta

from .errors import Error, quote

_UNITS = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
_PART = rf"\s*([0-9]*\.?[0-9]+)\s*({'|'.join(_UNITS)})"


def parse_duration(given: str | float | timedelta) -> float:
    """Seconds, from a number of them or from text such as `90s`, `20m`, `8h` or `1h30m`."""
    text = str(given.total_seconds() if isinstance(given, timedelta) else given).strip().lower()
    if text[-1:].isdigit() and not text.strip("0123456789."):
        text += "s"
    if len(text) < 40 and re.fullmatch(f"(?:{_PART})+", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
        if 0 < seconds <= 10 * 86400:
            return seconds
    raise Error(f"cannot read the time {quote(given)}; write 90s, 20m, 8h or 1h30m, up to 10d")


def parse_bytes(name: str, given: int | str) -> int:
    """A number of bytes, or text such as `64K` or `2MiB`. `KB`, `MB` and `GB` are powers of ten."""
    match = re.fullmatch(r"([0-9]{1,18})\s*(?:([kmg])(i?)(b?)|b?)", str(given).strip().lower())
    if match:
        number, prefix, binary, suffix = match.groups()
        nbytes: int = int(number) * (1000 if suffix and not binary else 1024) ** " kmg".index(prefix or " ")
        if nbytes < 2**62:
            return nbytes
    raise Error(f"{name} must be a number of bytes, such as 0, 65536, 64K or 2MiB, not {quote(given)}")


def show_seconds(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "-"
    scale, unit = next(((s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "us")) if seconds >= s), (1e-9, "ns"))
    value = seconds / scale
    return f"{value:.{max(0, 3 - len(str(int(value))))}f} {unit}"


def show_bytes(nbytes: int) -> str:
    scale, unit = next((s, u) for s, u in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (0, "bytes")) if nbytes >= s)
    return f"{nbytes / scale:.1f} {unit}" if scale else f"{nbytes} {unit}"


def show_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(max(0.0, seconds))))


def gflops(flops: int, seconds: float) -> float:
    return flops / seconds / 1e9
