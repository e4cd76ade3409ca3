"""Whole numbers, as spreadsheets in different countries write them."""

import re

from tilewright.ir.errors import SpecError, quote

_MAX_LENGTH = 30
_ONE_MARK = re.compile(r"[1-9][0-9]{0,2}(?P<mark>[.,])(?P<last>[0-9]{3})")
_GROUPED = re.compile(
    r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[,. '\u2019_])[0-9]{3}(?:(?P=mark)[0-9]{3})*)(?:(?!(?P=mark))[.,]0+)?"
)
_UNGROUPED = re.compile(r"(?P<whole>[0-9]+)(?:[.,]0*)?")
_SCIENTIFIC = re.compile(r"(?P<first>[0-9])[.,]?(?P<fraction>(?<=[.,])[0-9]+|)[eE]\+?(?P<exponent>[0-9]{1,2})")


def whole_number(text: str, column: str, delimiter: str) -> int:
    """The number in a cell, with any usual grouping of thousands, and with no fraction but zeros."""
    if text.isascii() and text.isdigit() and not text.startswith("0") and len(text) <= _MAX_LENGTH:
        return int(text)
    plain = re.sub(r"\s", " ", text).removeprefix("'").removeprefix("+")
    if len(plain) <= _MAX_LENGTH:
        if _is_ambiguous(plain, delimiter):
            raise SpecError(f"{column} is {quote(text)}, which is ambiguous; write it with digits alone")
        if re.fullmatch(r"0[0-9]{2}", plain) and delimiter == ",":
            raise SpecError(f"{column} is {quote(text)}, which looks like part of a number such as 1,024; quote it")
        if grouped := _GROUPED.fullmatch(plain):
            return int(grouped["whole"].replace(grouped["mark"], ""))
        if ungrouped := _UNGROUPED.fullmatch(plain):
            return int(ungrouped["whole"])
        if scientific := _SCIENTIFIC.fullmatch(plain):
            # It counts only if it shows every digit, since a spreadsheet rounds 1024 to 1.02E+03.
            fraction, exponent = scientific["fraction"], int(scientific["exponent"])
            if len(fraction) >= exponent and not fraction[exponent:].strip("0"):
                return int(scientific["first"] + fraction[:exponent])
    raise SpecError(f"{column} must be a whole number, not {quote(text)}")


def _is_ambiguous(text: str, delimiter: str) -> bool:
    """Whether a single mark before three digits could be either a decimal point or a mark between thousands.

    A full stop always could. A comma could in `1,000`, if semicolons show that the file may have decimal commas.
    """
    found = _ONE_MARK.fullmatch(text)
    return found is not None and (found["mark"] == "." or (found["last"] == "000" and delimiter == ";"))
