"""Matrix products, and the contractions that `einsum` spells."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence

from tilewright.ir.assumptions import are_equal
from tilewright.ir.dtypes import BOOL, INT8, OPERATOR_DTYPES, UINT8, DType
from tilewright.ir.errors import GraphError, quote
from tilewright.ir.expr import reduce
from tilewright.ir.formula import at, fresh, loops
from tilewright.ir.graph import Node, Tensor
from tilewright.ir.matmul import Matmul
from tilewright.ir.sizes import typical

from .elementwise import broadcast_shape, convert, each, fold, full, widen
from .movement import broadcast_to, insert_axes, squeeze, transpose


def can_multiply(data: DType, weights: DType) -> bool:
    """Operands have one type, except that signed and unsigned bytes mix."""
    return data == weights or {data, weights} == {INT8, UINT8}


def matmul(a: Tensor, b: Tensor, wide: bool = False) -> Tensor:
    """As `a @ b`. If `wide`, the result keeps the type of the sums."""
    has_axes = a.rank and b.rank
    if not (can_multiply(a.dtype, b.dtype) and has_axes and are_equal(a.shape[-1], b.shape[-min(2, b.rank)])):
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
    if n == count == 1 != m and a.node.value is not None and b.node.value is None:  # Weights belong on the right.
        return Tensor(matmul(Tensor(b.node, (1, k)), transpose(Tensor(a.node, (m, k))), wide).node, shape)
    if math.prod(b.shape[:-2]) == 1:  # With one matrix on the right, the batch is just more rows.
        m, count = m * count, 1
    else:
        a, b = broadcast_to(a, (*batch, m, k)), broadcast_to(b, (*batch, k, n))
    if a.dtype.name in OPERATOR_DTYPES:
        workload = Matmul(m, n, k, count, dtype=a.dtype, weight_dtype=b.dtype)
        return convert(Tensor(Node.of(workload, a.node, b.node), shape), dtype)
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
    """Operands are joined in pairs, each pair by one batched product. If `wide`, the result keeps the sums' type."""
    terms, result = _letters(equation, [x.rank for x in operands])
    sizes = _sizes(equation, terms, operands)
    dtype = operands[0].dtype
    if any(x.dtype != dtype for x in operands):
        raise GraphError(f"the operands of {quote(equation)} differ in type: {', '.join(map(str, operands))}")
    # Intermediate results are not rounded to halves, in which they could overflow although the result does not.
    is_one_product = len(terms) == 2 and set(terms[0]) ^ set(terms[1]) <= set(result)
    if not is_one_product:
        operands = list(map(widen, operands))

    waiting = [_distinct(x, term, sizes) for x, term in zip(operands, terms, strict=True)]
    for pair in _cheapest_order([letters for _, letters in waiting], result, sizes):
        left, right = (waiting[place] for place in sorted(pair))
        if left[0].node.value is not None and right[0].node.value is None and len(operands) > 2:
            left, right = right, left  # Only the right operand of a product can be packed at compile time.
        waiting = [each for place, each in enumerate(waiting) if place not in pair]
        needed = result + "".join(letters for _, letters in waiting)
        waiting.append(_joined(left, right, needed, sizes, wide))
    total, letters = _summed(*waiting[0], result)
    ordered = transpose(total, [letters.index(c) for c in result])
    return ordered if wide else convert(ordered, dtype)


def _cheapest_order(terms: Sequence[str], result: str, sizes: dict[str, int]) -> Sequence[Sequence[int]]:
    """The pairs to join, by their places in a list from which each pair is removed and to which its result is added."""
    if len(terms) <= 2:
        return [(0, 1)] * (len(terms) - 1)
    import opt_einsum

    shapes = [tuple(max(1, typical(sizes[c])) for c in term) for term in terms]
    path: Sequence[Sequence[int]] = opt_einsum.contract_path(f"{','.join(terms)}->{result}", *shapes, shapes=True)[0]
    return path


def _joined(
    left: tuple[Tensor, str], right: tuple[Tensor, str], needed: str, sizes: dict[str, int], wide: bool
) -> tuple[Tensor, str]:
    """The product of two operands and its letters, summed over each letter that is not `needed` later."""
    (a, a_letters), (b, b_letters) = _summed(*left, needed + right[1]), _summed(*right, needed + left[1])
    batch = "".join(c for c in a_letters if c in b_letters and c in needed)
    depth = "".join(c for c in a_letters if c in b_letters and c not in needed)
    rows = "".join(c for c in a_letters if c not in b_letters)
    columns = "".join(c for c in b_letters if c not in a_letters)
    a, b = _grouped(a, a_letters, (batch, rows, depth), sizes), _grouped(b, b_letters, (batch, depth, columns), sizes)
    product = matmul(a, b, wide) if depth or wide else each(lambda p, q: p & q if p.dtype == BOOL else p * q, a, b)
    letters = batch + rows + columns
    return Tensor(product.node, tuple(sizes[c] for c in letters)), letters


def _sizes(equation: str, terms: Sequence[str], operands: Sequence[Tensor]) -> dict[str, int]:
    """Each letter's size. A size of 1 broadcasts."""
    sizes: dict[str, int] = {}
    for term, x in zip(terms, operands, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            known = sizes.get(letter, 1)
            if 1 not in (known, size) and not are_equal(known, size):
                raise GraphError(f"in {quote(equation)}, one letter has the sizes {known} and {size}")
            sizes[letter] = known if size == 1 else size
    return sizes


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
    """The operand with its diagonals taken and broadcast to each letter's size, and the letters that it then has."""
    letters = "".join(dict.fromkeys(term))
    return loops(
        [sizes[c] for c in letters],
        lambda *i: at(x, *(i[letters.index(c)] if size != 1 else 0 for c, size in zip(term, x.shape, strict=True))),
    ), letters


def _summed(x: Tensor, letters: str, needed: str) -> tuple[Tensor, str]:
    gone = [axis for axis, c in enumerate(letters) if c not in needed]
    return fold("max" if x.dtype == BOOL else "sum", x, gone), "".join(c for c in letters if c in needed)


def _grouped(x: Tensor, letters: str, groups: Sequence[str], sizes: dict[str, int]) -> Tensor:
    moved = transpose(x, [letters.index(c) for c in "".join(groups)])
    return Tensor(moved.node, tuple(math.prod(sizes[c] for c in group) for group in groups))
