"""Choosing the range that each observed tensor needs."""

from collections.abc import Callable, Mapping

import numpy as np

from tosac.ir.evaluate import scalar_function
from tosac.quantize.grids import Range
from tosac.quantize.observe import Statistics
from tosac_schemas.graph import Array, DType, Op

_PERCENTILE = 99.99


def _min_max(seen: Statistics, _: DType) -> Range:
    return Range(float(seen.lows.min()), float(seen.highs.max()))


def _percentile(seen: Statistics, _: DType) -> Range:
    return Range(*np.percentile(seen.rows, [100 - _PERCENTILE, _PERCENTILE]).tolist())


def _least_error(seen: Statistics, dtype: DType) -> Range:
    """Weighs rounding against clipping on data not yet seen, so a range can shrink or grow.

    Each end's tail is taken to fall off exponentially from its largest few values.
    """
    observed = _min_max(seen, dtype)
    count, steps = seen.count * seen.highs.shape[1], 2.0**dtype.bits

    def end(extremes: Array, other: float) -> float:
        top = np.sort(extremes, None)[-max(2, min(TAIL, extremes.size // 4)) :].astype(np.float64)
        decay = float((top[1:] - top[0]).mean()) if len(top) > 1 else 0.0
        if top[-1] <= 0 or decay <= 0 or top[-1] == top[-2]:  # a bound that is reached twice is a real one
            return float(top[-1])
        ends = top[-1] * np.geomspace(SHRINK, 2, 96)
        known = np.square(np.maximum(top[:, None] - ends, 0)).sum(0)
        unseen = 2 * decay**2 * np.exp(np.minimum(top[-1] - ends, 0) / decay) + 2 * decay * np.maximum(
            top[-1] - ends, 0
        )
        return float(ends[np.argmin(WEIGHT * (known + unseen) / count + np.square((ends + other) / steps) / 12)])

    return Range(-end(-seen.lows, max(observed.high, 0)), end(seen.highs, max(-observed.low, 0)))


TAIL, SHRINK, WEIGHT = 32, 0.5, 2.0
METHODS: Mapping[str, Callable[[Statistics, DType], Range]] = {
    "minmax": _min_max,
    "percentile": _percentile,
    "mse": _least_error,
}


def where_it_matters(reader: Op | None, covered: Range, dtype: DType) -> Range:
    """Cuts off the ends over which an element-wise reader is flat, such as those of a sigmoid."""
    function = reader and reader.kind != "requantize" and reader.outputs[0].dtype.is_float and scalar_function(reader)
    if not function or covered.low >= covered.high:
        return covered
    points = np.linspace(covered.low, covered.high, 513)
    results = function(points)
    if not np.isfinite(results).all():
        return covered
    tolerance = (float(results.max()) - float(results.min())) / 2.0 ** (dtype.bits + 2)
    first, last = (int(np.argmax(abs(each - each[0]) > tolerance)) for each in (results, results[::-1]))
    # One point further out than the last flat one, so that a step is never moved by rounding.
    return Range(float(points[max(first - 3, 0)]), float(points[-1 - max(last - 3, 0)]))
