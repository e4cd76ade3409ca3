"""Matrix products, and the contractions that `einsum` spells."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence

from tilewright.ir.dtypes import BOOL, OPERATOR_DTYPES, DType
from tilewright.ir.errors import GraphError, quote
from tilewright.ir.expr import reduce
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.matmul import Matmul

from .elementwise import broadcast_shape, convert, each, fold, full
from .movement import broadcast_to, insert_axes, squeeze, transpose


def matmul(a: Tensor, b: Tensor, wide: bool = False) -> Tensor:
    """As `a @ b`. If `wide`, the result keeps the type of the sums."""
    if a.dtype != b.dtype or not (a.rank and b.rank) or a.shape[-1] != b.shape[-min(2, b.rank)]:
        raise GraphError(
            f"matmul cannot multiply {a} by {b}: the types, and the sizes that are summed over, must match"
        )
    if a.rank == 1 or b.rank == 1:
        product = matmul(insert_axes(a, [0] * (a.rank == 1)), insert_axes(b, [1] * (b.rank == 1)), wide)
        return squeeze(product, [-2] * (a.rank == 1) + [-1] * (b.rank == 1))
    batch, (m, k), n = broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    shape, dtype = (*batch, m, n), a.dtype.wide if wide else a.dtype
    if not k * math.prod(shape):
        return full(shape, 0, dtype)
    count = math.prod(batch)
    if n == count == 1 < m and a.node.value is not None and b.node.value is None:  # Weights belong on the right.
        return Tensor(matmul(Tensor(b.node, (1, k)), transpose(Tensor(a.node, (m, k))), wide).node, shape)
    if math.prod(b.shape[:-2]) == 1:  # With one matrix on the right, the batch is just more rows.
        m, count = m * count, 1
    else:
        a, b = broadcast_to(a, (*batch, m, k)), broadcast_to(b, (*batch, k, n))
    if a.dtype.name in OPERATOR_DTYPES:
        return convert(Tensor(Node.of(Matmul(m, n, k, count, dtype=a.dtype), a.node, b.node), shape), dtype)
    left, right, r = Tensor(a.node, (count, m, k)), Tensor(b.node, (count, k, n)), fresh(k)
    if a.dtype == BOOL:
        sums = loops((count, m, n), lambda h, i, j: reduce("max", at(left, h, i, r) & at(right, h, r, j), r))
    else:
        sums = loops((count, m, n), lambda h, i, j: reduce("sum", at(left, h, i, r) * at(right, h, r, j), r))
    return Tensor(sums.node, shape)


def contract(equation: str, a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """An einsum whose sums have at least the precision of `dtype`. Narrow operands stay so where they can."""
    letters = Counter(filter(str.isalpha, equation))
    if a.dtype == b.dtype and dtype in (a.dtype, a.dtype.wide) and min(letters.values(), default=2) > 1:
        return einsum(equation, [a, b], wide=True)
    return einsum(equation, [convert(a, dtype), convert(b, dtype)], wide=True)


def einsum(equation: str, operands: Sequence[Tensor], wide: bool = False) -> Tensor:
    """Operands join one at a time, each by one batched product. The next is that which leaves the least."""
    terms, result = _letters(equation, [x.rank for x in operands])
    sizes: dict[str, int] = {}
    for letter, size in (
        pair for term, x in zip(terms, operands, strict=True) for pair in zip(term, x.shape, strict=True)
    ):
        if sizes.setdefault(letter, size) != size and 1 not in (size, sizes[letter]):
            raise GraphError(f"in {quote(equation)}, one letter has the sizes {sizes[letter]} and {size}")
        sizes[letter] = size if size != 1 else sizes[letter]
    total, letters = _distinct(operands[0], terms[0], sizes)
    waiting = list(zip(operands[1:], terms[1:], strict=True))

    def needed_after(place: int) -> str:
        return result + "".join(term for at, (_, term) in enumerate(waiting) if at != place)

    def size_after(place: int) -> int:
        return math.prod(sizes[c] for c in set(letters + waiting[place][1]) & set(needed_after(place)))

    while waiting:
        needed = needed_after(place := min(range(len(waiting)), key=size_after))
        x, term = _distinct(*waiting.pop(place), sizes)
        (total, letters), (x, term) = _summed(total, letters, needed + term), _summed(x, term, needed + letters)
        batch, depth = ("".join(c for c in letters if c in term and (c in needed) == kept) for kept in (True, False))
        rows, columns = ("".join(c for c in own if c not in other) for own, other in ((letters, term), (term, letters)))
        left, right = (
            _grouped(total, letters, (batch, rows, depth), sizes),
            _grouped(x, term, (batch, depth, columns), sizes),
        )
        product = (
            matmul(left, right, wide)
            if depth or wide
            else each(lambda p, q: p & q if p.dtype == BOOL else p * q, left, right)
        )
        letters = batch + rows + columns
        total = Tensor(product.node, tuple(sizes[c] for c in letters))
    total, letters = _summed(total, letters, result)
    return transpose(total, [letters.index(c) for c in result])


def _letters(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with new ones in place of the dots."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, term_form = left.split(","), r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
    if len(terms) != len(ranks) or not all(re.fullmatch(term_form, term) for term in (*terms, right)):
        raise GraphError(f"{quote(equation)} is not an einsum of {len(ranks)} operands")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if any(count < 0 or (count and "..." not in term) for term, count in zip(terms, hidden, strict=True)):
        raise GraphError(f"the letters of {quote(equation)} do not fit operands of {list(ranks)} dimensions")
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(hidden)]
    if not arrow:
        right = "..." + "".join(sorted(c for c, count in Counter(left).items() if count == 1 and c.isalpha()))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    result = right.replace("...", spare)
    if len(set(result)) < len(result) or not set(spare) <= set(result) <= set("".join(terms)):
        raise GraphError(f"the result of {quote(equation)} repeats a letter, has a new one, or lacks the dots")
    return terms, result


def _distinct(x: Tensor, term: str, sizes: dict[str, int]) -> tuple[Tensor, str]:
    """With diagonals taken, and broadcast to each letter's size."""
    letters = "".join(dict.fromkeys(term))
    return loops(
        [sizes[c] for c in letters],
        lambda *i: at(x, *(i[letters.index(c)] if size > 1 else 0 for c, size in zip(term, x.shape, strict=True))),
    ), letters


def _summed(x: Tensor, letters: str, needed: str) -> tuple[Tensor, str]:
    gone = [axis for axis, c in enumerate(letters) if c not in needed]
    return fold("max" if x.dtype == BOOL else "sum", x, gone), "".join(c for c in letters if c in needed)


def _grouped(x: Tensor, letters: str, groups: Sequence[str], sizes: dict[str, int]) -> Tensor:
    moved = transpose(x, [letters.index(c) for c in "".join(groups)])
    return Tensor(moved.node, tuple(math.prod(sizes[c] for c in group) for group in groups))
