"""The sizes at which a user really calls a range, and what they make of each of its workloads."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from tilewright.frontends.tally import Tally
from tilewright.ir.arguments import whole_number
from tilewright.ir.errors import Error, quote
from tilewright.ir.sizes import OPEN, Symbol, typical, value_of
from tilewright.ir.workload import Workload

Lengths: TypeAlias = Iterable[int] | Mapping[str, Iterable[int]]
"""One size for each call. With several symbols, a list for each by name, whose entries belong to the same calls."""

Calls: TypeAlias = Counter[tuple[int, ...]]
"""How often a workload is called with each set of values for its symbols."""


def calls_at(lengths: Lengths, tally: Tally) -> dict[Workload, Calls]:
    """The calls that these lengths cause of each workload with a range."""
    columns = _columns(lengths)
    calls: dict[Workload, Calls] = defaultdict(Counter)
    names: set[str] = set()
    own_counts = Counter({workload: count for workload, count in tally.counts.items() if workload.symbols})
    for source, graph in (each for each in tally.models if each[1].symbols):
        names.update(each.name for each in graph.symbols)
        steps = Counter((x.workload, x.sizes, graph.runs(x)) for x in graph.steps if x.workload and x.sizes)
        requests = _requests(columns, graph.symbols, source.name)
        for (workload, sizes, runs), count in steps.items():
            own_counts[workload] -= count * max(1, typical(runs))
            for values, times in requests:  # The lengths do not tell what a size that follows from values will be.
                sized = tuple(typical(value_of(size, values)) for size in sizes)
                calls[workload][sized] += count * times * typical(value_of(runs, values))
    for workload, count in (+own_counts).items():
        names.update(each.name for each in workload.symbols)
        for values, times in _requests(columns, workload.symbols, str(workload)):
            calls[workload][tuple(values.values())] += count * times
    if not names:
        raise Error("lengths weigh the sizes of a range, but no source has one; give one, as in matmul:1..512x64x64")
    if unknown := sorted(set(columns) - names - {""}):
        raise Error(f"lengths names {quote(unknown[0])}, but the sizes with a range are {', '.join(sorted(names))}")
    return calls


def _columns(lengths: object) -> dict[str, list[int]]:
    """The lengths by name. Those given without one have an empty name."""
    columns = {}
    for name, values in lengths.items() if isinstance(lengths, Mapping) else [("", lengths)]:
        if not isinstance(name, str) or isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise Error(f"lengths must be a list such as [9, 31, 9], or such lists by name, not {quote(lengths)}")
        columns[name] = [whole_number("each of the lengths", each, 0, OPEN) for each in values]
    counts = set(map(len, columns.values()))
    if len(counts) != 1 or 0 in counts:
        raise Error("lengths needs one entry or more, and as many for each name")
    return columns


def _requests(
    columns: Mapping[str, Sequence[int]], symbols: Sequence[Symbol], owner: str
) -> list[tuple[dict[str, int], int]]:
    """Each distinct set of values, with how often it occurs. A symbol that is left out has its least value."""
    if "" in columns:
        if len(symbols) > 1:
            listed = ", ".join(each.name for each in symbols)
            raise Error(f"{owner} has several sizes ({listed}); give the lengths by name, as in {symbols[-1]}=9,31")
        columns = {symbols[0].name: columns[""]}
    count = len(next(iter(columns.values())))
    table = [columns.get(each.name, [max(each.low, 1)] * count) for each in symbols]
    for symbol, values in zip(symbols, table, strict=True):
        if outside := [value for value in values if not symbol.low <= value <= symbol.high]:
            raise Error(f"the length {outside[0]} lies outside the range {symbol.range} of {owner}")
    names = [each.name for each in symbols]
    rows = Counter(zip(*table, strict=True))
    return [(dict(zip(names, row, strict=True)), times) for row, times in rows.items()]
