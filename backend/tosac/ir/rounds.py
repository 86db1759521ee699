"""Ranking floats by rounds of argmax, for targets that cannot sort."""

import math

import numpy as np

from tosac.ir.compose import positions_along
from tosac.ir.expr import Expr, concat
from tosac.ir.primitives import Kind

_LARGEST = float(np.finfo(np.float32).max)


def first_places(rows: Expr, count: int, descending: bool) -> Expr:
    """The indices of the first `count` in each row. Equal values keep their order, and NaN is the greatest.

    Runtimes disagree on the maximum of a NaN, and minus infinity marks what was taken. So those that are not finite
    count as the largest float, and a tier breaks the ties that this makes.
    """
    rows = rows.in_float32()
    is_number = rows.eq(rows)
    keys = is_number.where(rows.clamp(-_LARGEST, _LARGEST), _LARGEST)
    tiers = (rows < math.inf).where((rows > -math.inf).where(2.0, 1.0), is_number.where(3.0, 4.0))
    if not descending:
        keys = -keys
        tiers = 5 - tiers
    places = positions_along(rows, 1)
    picks = []
    for _ in range(count):
        is_best = keys.eq(keys.reduce(Kind.AMAX, [1]))
        picks.append(is_best.where(tiers, 0).op(Kind.ARGMAX, axes=(1,)))
        keys = places.eq(picks[-1]).where(-math.inf, keys)
    return concat(picks, 1)
