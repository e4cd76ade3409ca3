"""Telling sources apart: a spec, a built-in suite, or a file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from ..ir.errors import SpecError, quote
from ..ir.spec import OPERATORS, parse_spec
from .suites import suite
from .tally import Tally

Source: TypeAlias = str | os.PathLike[str]


def read_sources(sources: Source | Iterable[Source]) -> Tally:
    tally = Tally()
    for source in sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]:
        if not isinstance(source, str | os.PathLike):
            raise SpecError(f"a source is a spec, suite:NAME or the path of a file, not {type(source).__name__}")
        head, colon, rest = str(source).strip().lower().partition(":")
        if colon and head == "suite":
            tally.counts.update(suite(rest))
        else:
            tally.counts[parse_spec(str(source))] += 1
    return tally
