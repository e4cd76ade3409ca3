"""Telling sources apart: a spec, a built-in suite, or a file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from ..ir.errors import SpecError
from ..ir.spec import OPERATORS, parse_spec
from .shape_lists import read_shape_list
from .suites import suite
from .tally import Tally

Source: TypeAlias = str | os.PathLike[str]


def read_sources(sources: Source | Iterable[Source]) -> Tally:
    tally = Tally()
    for source in sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]:
        if not isinstance(source, str | os.PathLike):
            raise SpecError(f"a source is a spec, suite:NAME or the path of a file, not {type(source).__name__}")
        head, colon, rest = str(source).strip().lower().partition(":")
        is_text = isinstance(source, str) and colon
        if is_text and head == "suite":
            tally.counts.update(suite(rest))
        elif (is_text and head in OPERATORS) or (isinstance(source, str) and _is_meant_as_spec(source)):
            tally.counts[parse_spec(str(source))] += 1
        else:
            tally.include(read_shape_list(Path(source).expanduser()))
    return tally


def _is_meant_as_spec(text: str) -> bool:
    """Whether a mistake in `text` is better explained as one in a spec than as a missing file."""
    return bool(re.match(r"\s*\w*\s*(:|$)", text)) and not os.path.lexists(text)
