"""Room for arrays whose sizes follow from values.

Memory is laid out before a call, when such a size is still unknown. So the layout takes a *room* in its place: a bound
that the size is known to keep, or else one that the caller chooses. A call that needs more stops and says how much.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from .control import Measure
from .sizes import Atom, Dim, Symbol, least, maximum, minimum, symbols_in, terms_of


def rooms_for(measures: Iterable[Measure]) -> dict[Symbol, Dim]:
    """Each measured symbol's room, in sizes that are known before a call."""
    rooms: dict[Symbol, Dim] = {}
    for each in measures:
        rooms[each.symbol] = room_symbol(each.symbol).size if each.bound is None else widest(each.bound, rooms)
    return rooms


def room_symbol(symbol: Symbol) -> Symbol:
    return replace(symbol, name=f"{symbol.name}_room")


def widest(size: Dim, rooms: Mapping[Symbol, Dim]) -> Dim:
    """What a size never exceeds while each measured symbol keeps within its room."""
    if not rooms.keys() & symbols_in(size):
        return size
    total: Dim = 0
    for atoms, coefficient in terms_of(size):
        lows, highs = ([_ends(atom, rooms)[side] for atom in atoms] for side in (0, 1))
        if len(atoms) > 1 and min(map(least, lows)) < 0:
            total += math.prod(map(maximum, highs, (-low for low in lows)), start=abs(coefficient))
        else:
            total += math.prod(highs if coefficient > 0 else lows, start=coefficient)
    return total


def _ends(atom: Atom, rooms: Mapping[Symbol, Dim]) -> tuple[Dim, Dim]:
    if isinstance(atom, Symbol):
        return (atom.low, rooms[atom]) if atom in rooms else (atom.size, atom.size)
    left, right = ((-widest(-side, rooms), widest(side, rooms)) for side in (atom.left, atom.right))
    if atom.op != "floordiv":
        pick = minimum if atom.op == "min" else maximum
        return pick(left[0], right[0]), pick(left[1], right[1])
    if right[0] == right[1]:
        return left[0] // right[0], left[1] // right[0]
    return minimum(left[0], 0), maximum(left[1], 0) // maximum(right[0], 1)
