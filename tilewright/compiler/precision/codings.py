"""Choosing the scales with which a tensor and a layer's weights become bytes.

Each channel of a tensor has a scale of its own. An integer product cannot apply these, so they are moved into the
weights that multiply the channel, before those are rounded. Scales that follow each channel's range closely round the
tensor best. But they make the weights uneven, and clip a channel that new inputs excite more than the samples did. So
several compromises are tried, and the one with the least expected error in the results is kept.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.dtypes import Array

from .layers import Layer

LAST_CODE = 255
LARGEST_WEIGHT = 127

_ZEROS = (128, 96, 160, 64, 192, 32, 16, 8)
"""The zero points that are tried for a tensor with negative values. An even one folds into the epilogue's bias."""
_EVENNESS = (1, 0.75, 0.5, 0.25)
"""At 1 all channels share the widest one's scale. At 0 each would have just the scale that its own range needs."""
_HEADROOMS = (1, 1.1, 1.25, 1.5, 2)
_LEAST_SHARE = 1 / 64
"""A channel that the samples hardly excited is taken to have this share of the widest one's range."""
_CLIPPED_TOGETHER = 4
"""Neighbouring pixels and tokens are alike, so a peak beyond the range stands for about this many values."""
_LEAST_SCALE = 2.0**-100
_DIGITS = 4


@dataclass(frozen=True, eq=False)
class Coding:
    """A tensor is `(codes - zero) * scales`, for codes of uint8. `means` is each channel's mean in the samples."""

    scales: Array
    zero: int
    means: Array

    def to_json(self) -> dict[str, Any]:
        """The numbers are cut to a few digits, which keeps a large model's record small."""
        scales, means = ([float(f"{x:.{_DIGITS}g}") for x in each.tolist()] for each in (self.scales, self.means))
        return {"scales": scales, "zero": self.zero, "means": means}

    @staticmethod
    def from_json(fields: Mapping[str, Any], channels: int) -> "Coding":
        """It raises `ValueError`, `KeyError` or `TypeError` if the fields are damaged."""
        with np.errstate(over="ignore"):
            scales, means = (np.array(fields[name], np.float32).reshape(channels) for name in ("scales", "means"))
        if fields["zero"] not in range(LAST_CODE + 1) or not np.isfinite([scales, means]).all() or scales.min() <= 0:
            raise ValueError("a scale or a zero point is out of range")
        return Coding(scales, int(fields["zero"]), means)


class Observed:
    """What the samples showed of one tensor's channels."""

    def __init__(self) -> None:
        self.lows: list[Array] = []
        self.highs: list[Array] = []
        """The extremes of each batch of rows. How far the batches differ tells how far new inputs may go beyond."""
        self.rows = 0
        self._totals: Array = np.zeros(())

    def add(self, rows: Array) -> None:
        self.lows.append(rows.min(axis=0, initial=0))
        self.highs.append(rows.max(axis=0, initial=0))
        self.rows += len(rows)
        totals = [rows.sum(axis=0), np.einsum("ij,ij->j", rows, rows), np.count_nonzero(rows, axis=0)]
        self._totals = self._totals + np.array(totals, np.float64)

    @property
    def moments(self) -> Array:
        """Each channel's mean, its mean square, and the share of its values that are not zero."""
        return self._totals / max(self.rows, 1)

    def needs(self, zero: int) -> Array:
        """The least scale with which each channel of each batch fits the codes."""
        above, below = np.array(self.highs, np.float64), -np.array(self.lows, np.float64)
        return np.asarray(np.maximum(above / (LAST_CODE - zero), below / max(zero, 1)))


def choose_coding(seen: Observed, readers: Sequence[Layer]) -> Coding:
    """The best coding of a tensor that these layers multiply. With none, each channel's error counts the same."""
    means, squares, active = seen.moments
    sensitivities = [_Sensitivity(layer, squares - means**2) for layer in readers]
    gains = sum(each.gains for each in sensitivities) if readers else np.ones_like(means)
    zeros = _ZEROS if np.min(seen.lows) < 0 else (0,)
    zero = min(zeros, key=lambda each: gains @ _scales(seen.needs(each).max(axis=0), 0.5) ** 2)
    needs = np.sort(seen.needs(zero), axis=0)
    # Clipping is judged on the batch that went furthest in each channel, with the scales that the others would give.
    furthest, others = needs[-1], needs[-2:][0]

    def error(evenness: float, headroom: float) -> float:
        scales = _scales(furthest, evenness) * headroom
        rounding = active * scales**2 / 12
        excess = np.maximum(furthest - _scales(others, evenness) * headroom, 0) * max(zero, LAST_CODE - zero)
        return float(gains @ (rounding + _CLIPPED_TOGETHER * excess**2 / max(seen.rows, 1)))

    def best_at(evenness: float) -> tuple[float, float, float]:
        of_tensor, headroom = min((error(evenness, each), each) for each in _HEADROOMS)
        of_weights = sum(each.weight_error(_scales(furthest, evenness)) for each in sensitivities)
        return of_tensor + of_weights, evenness, headroom

    _, evenness, headroom = min(map(best_at, _EVENNESS if len(needs) > 1 else _EVENNESS[:1]))
    return Coding(_scales(furthest, evenness) * headroom, zero, means)


def _scales(needs: Array, evenness: float) -> Array:
    """A channel that the samples left silent is taken for an average one."""
    needs = np.where(needs > 0, needs, needs[needs > 0].mean() if needs.any() else 1 / LAST_CODE)
    widest = max(float(needs.max()), _LEAST_SCALE)
    return np.asarray(widest * np.maximum(needs / widest, _LEAST_SHARE) ** (1 - evenness))


class _Sensitivity:
    """How errors in a layer's operands show in its results, if they are independent of each other."""

    def __init__(self, layer: Layer, variances: Array) -> None:
        assert layer.weights is not None
        weights = layer.weights.astype(np.float32, copy=False)
        groups, _, _, self._taps = weights.shape
        self._peaks = np.abs(weights).max(axis=3)
        self._variances = np.maximum(variances, 0).reshape(groups, -1)
        self.gains = np.einsum("gfct,gfct->gc", weights, weights).reshape(-1).astype(np.float64)
        """The squared error in the results for a unit of squared error in each channel."""

    def weight_error(self, scales: Array) -> float:
        """The squared error from rounding the weights. Bias correction takes out the part that the means cause."""
        scales = (scales / scales.max()).reshape(self._variances.shape)
        steps = (self._peaks * scales[:, None].astype(np.float32)).max(axis=2).astype(np.float64) / LARGEST_WEIGHT
        return float((steps**2 / 12).sum(axis=1) @ (self._variances / scales**2).sum(axis=1) * self._taps)


@dataclass(frozen=True, eq=False)
class RoundedWeights:
    codes: Array
    """Of int8, flat, in the order of the weights."""
    scales: Array
    """One for each filter."""
    correction: Array | None
    """What to add to each filter's sums, so that rounding the weights does not shift their mean."""


def round_by_filter(layer: Layer, coding: Coding | None) -> RoundedWeights:
    """Round a layer's weights to int8. Given its data's coding, they multiply the data's codes and not its values."""
    assert layer.weights is not None
    groups, _, channels, _ = layer.weights.shape
    weights = layer.weights.astype(np.float32)
    if coding:
        weights *= coding.scales.reshape(groups, 1, channels, 1)
    peaks = np.maximum(weights.max(axis=(2, 3), keepdims=True), -weights.min(axis=(2, 3), keepdims=True))
    scales = np.maximum(peaks / LARGEST_WEIGHT, np.finfo(np.float32).tiny)
    weights /= scales
    codes = np.empty(weights.size, np.int8)
    layer.by_channel(codes)[...] = np.rint(weights)
    if not coding:
        return RoundedWeights(codes, scales.reshape(-1), None)
    weights -= layer.by_channel(codes)
    shift = np.einsum("gfct,gc->gf", weights, (coding.means / coding.scales).reshape(groups, channels))
    return RoundedWeights(codes, scales.reshape(-1), shift.reshape(-1) * scales.reshape(-1))
