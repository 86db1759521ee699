"""Choosing the range that each observed tensor needs."""

import math
from collections.abc import Callable, Mapping
from statistics import NormalDist

import numpy as np
import torch

from tosac.ir.evaluate import scalar_function
from tosac.ir.grids import Range
from tosac.ir.primitives import Kind
from tosac.quantize.observe import Statistics
from tosac_schemas.graph import Array, DType, Op

_PERCENTILE = 99.99
_CHANNELS_THAT_COUNT = 48  # the others' tails are too far in to clip
_STRETCHES = np.geomspace(0.7, 1.6, 49)  # of the observed extreme
_CLIPPING_WEIGHT = 2.0  # a clipped value is usually one that matters


def _min_max(seen: Statistics, _: DType) -> Range:
    return Range(-float(seen.peaks[0].max()), float(seen.peaks[1].max()))


def _percentile(seen: Statistics, _: DType) -> Range:
    return Range(*np.percentile(seen.rows, [100 - _PERCENTILE, _PERCENTILE]).tolist())


def _less_chance(estimates: Array, noise: float) -> Array:
    """Draws estimates towards their mean, as far as noise of this variance explains their differences."""
    centre = estimates.mean()
    return np.asarray(centre + (estimates - centre) * math.sqrt(max(0, 1 - noise / (estimates.var() + 1e-30))))


def _least_error(seen: Statistics, dtype: DType) -> Range:
    """Weighs rounding against clipping on data not yet seen, so a range can shrink or grow.

    Each channel is taken to be normal, with the mean and deviation that explain how its extremes vary between samples.
    """
    observed, rows = seen.peaks.max(1), seen.count // seen.samples
    if seen.samples < 2:
        return _min_max(seen, dtype)
    # The mean and the deviation of the greatest of `rows` standard normal values, nearly.
    lead = NormalDist().inv_cdf((rows - 0.375) / (rows + 0.25))
    wobble = 1 / (1 + 0.6 * lead)

    def end(peaks: Array, typical: Array, spread: Array, other: float) -> float:
        # From a few samples, much of how channels differ is chance, and the widest would be taken at its word.
        varying = spread > 0
        if varying.sum() > 3:
            spread = spread.copy()
            spread[varying] = np.exp(_less_chance(np.log(spread[varying]), 0.75 / (seen.samples - 1)))
            typical = _less_chance(typical, float(np.mean(spread**2)) / seen.samples)
        top = np.argsort(typical + 3 * spread)[-_CHANNELS_THAT_COUNT:, None]
        peak = float(peaks.max())
        if peak <= 0 or (peaks == peak).sum() > 1:  # an extreme that two channels reach is a real bound
            return peak
        ends = peak * _STRETCHES
        deviation = np.maximum(spread[top] / wobble, 1e-6 * peak)
        z = torch.from_numpy((ends - typical[top]) / deviation + lead)
        beyond = (1 + z * z) * torch.special.ndtr(-z) - z * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        seen_beyond = np.maximum(peaks[top] - ends, 0) ** 2 / seen.samples
        expected = np.maximum(rows * deviation**2 * beyond.numpy(), seen_beyond)
        clipping = _CLIPPING_WEIGHT * expected.sum(0) / (rows * len(peaks))
        return float(ends[np.argmin(clipping + ((ends + max(other, 0)) / 2.0**dtype.bits) ** 2 / 12)])

    low, high = map(end, seen.peaks, *seen.typical_peaks, observed[::-1])
    return Range(-low, high)


METHODS: Mapping[str, Callable[[Statistics, DType], Range]] = {
    "minmax": _min_max,
    "percentile": _percentile,
    "mse": _least_error,
}


def where_it_matters(reader: Op, covered: Range, result_span: float, dtype: DType) -> Range:
    """Cuts off the ends over which an element-wise reader is flat, such as those of a sigmoid."""
    function = reader.kind != Kind.REQUANTIZE and reader.outputs[0].dtype.is_float and scalar_function(reader)
    if not function or covered.low >= covered.high:
        return covered
    points = np.linspace(covered.low, covered.high, 513)
    results = function(points)
    if not np.isfinite(results).all():
        return covered
    tolerance = min(float(results.max()) - float(results.min()), result_span) / 2.0 ** (dtype.bits + 2)
    first, last = (int(np.argmax(abs(each - each[0]) > tolerance)) for each in (results, results[::-1]))
    # One point further out than the last flat one, so that a step is never moved by rounding.
    return Range(float(points[max(first - 3, 0)]), float(points[-1 - max(last - 3, 0)]))
