"""Weights of int8 that are small enough for their products with any bytes to be summed in 16 bits.

Without VNNI, x86's fastest multiply is `pmaddubsw`, whose sums have 16 bits and saturate. A *run* is the weights whose
products meet in one such sum. It cannot saturate if its positive weights add up to at most 128, and so do its negative
ones. Trained weights are mostly small, so a kernel can take the few *outliers* out of their runs and add them apart.

Along k, weights come in words of four. A run is the first halves of some neighbouring words, or their second halves.
"""

import numpy as np

from .contraction import Contraction
from .dtypes import Array
from .evaluate import evaluate
from .nest import Nest

RUNS = (2, 4, 8)
"""The lengths that a run may have."""
WORD = 4
LIMIT = 128
"""This many times the largest byte still fits 16 bits."""
_WEIGHTS_PER_OUTLIER = 256
"""With more outliers, widening all the weights is faster."""


def most_outliers(weights: int) -> int:
    return weights // _WEIGHTS_PER_OUTLIER + 1


def weights_in_words(contraction: Contraction, weights: Array) -> Array:
    """The weights by line, by word and by place in the word. A line is one column of one batch."""
    b = contraction.b
    axes = (*(each for each in contraction.batch if each in b.axes), *contraction.n, *contraction.k)
    ordered = evaluate(Nest(axes, b), {b.name: weights}).reshape(-1, contraction.k[-1].extent)
    padded = np.pad(ordered, ((0, 0), (0, -ordered.shape[1] % WORD)))
    return padded.reshape(b.operand.size // contraction.extent("k"), -1, WORD)


def find_outliers(words: Array, run: int) -> tuple[Array, Array, Array]:
    """The fewest weights without which no run can saturate. Return each one's line, word and place, sorted by line."""
    steps = run // 2
    padded = np.pad(words, ((0, 0), (0, -words.shape[1] % steps), (0, 0)))
    found = np.concatenate([_largest_beyond_limit(sizes, steps) for sizes in _sizes_by_sign(padded)])
    lines, depths, places = np.unravel_index(np.sort(found), padded.shape)
    return lines, depths, places


def _sizes_by_sign(weights: Array) -> tuple[Array, Array]:
    """The sizes of the positive weights, with zeros for the others, and likewise those of the negative ones."""
    return np.maximum(weights, 0).view(np.uint8), (-np.minimum(weights, 0)).view(np.uint8)


def _largest_beyond_limit(sizes: Array, steps: int) -> Array:
    """The flat positions of the largest sizes of each run, for as long as what is left of it exceeds the limit."""
    halves = sizes.reshape(-1).view(np.uint16)
    pair_sums = ((halves & 0xFF) + (halves >> 8)).view(np.uint32).reshape(-1, steps)
    # Each word's two sums are added side by side, as the kernel does it.
    totals = sum(pair_sums.T[1:], pair_sums[:, 0].copy()).view(np.uint16)
    first_word, half = np.divmod(np.flatnonzero(totals > LIMIT), 2)
    within_run = (WORD * np.arange(steps)[:, None] + np.arange(2)).reshape(-1)
    positions = (first_word * steps * WORD + 2 * half)[:, None] + within_run
    rising = np.take_along_axis(positions, np.argsort(sizes.reshape(-1)[positions], axis=1, kind="stable"), axis=1)
    return np.asarray(rising[np.cumsum(sizes.reshape(-1)[rising], axis=1) > LIMIT])
