"""The range of each channel of a port, along the axis where one scale would serve worst."""

import copy
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tosac.ir.grids import Range
from tosac.passes.channel_ports import Channels
from tosac.quantize.fidelity import by_channel
from tosac_schemas.graph import Array

_UNLIKE = 8
_LEAST_VALUES = 8  # of a channel, to tell its range
_LEAST_REACH = 2.0**-14  # of a channel's centre, so that its zero point fits 32 bits
_CENTRE_STEPS = 128  # A centre on this grid is a whole zero point in 8 bits and in 16.


class PortRanges:
    def __init__(self) -> None:
        self._peaks: dict[int, Array] = {}  # by axis: -minimum, then maximum
        self._bounded: dict[int, Array] = {}  # by axis: the channels that cannot pass their peaks
        self._count = 0

    def add(self, tensor: Tensor) -> None:
        self._count += tensor.numel()
        for axis, rows in by_channel(tensor):
            peaks = np.array([-rows.amin(1).numpy(), rows.amax(1).numpy()], np.float64)
            self._peaks[axis] = np.maximum(self._peaks.get(axis, peaks), peaks)

    def covering(self, bounds: Range, mask: Tensor) -> "PortRanges":
        """As if the elements in `mask` had been seen at both their `bounds`."""
        wider = copy.deepcopy(self)
        ends = np.array([[-bounds.low], [bounds.high]])
        for axis, rows in by_channel(mask):
            some = rows.any(1).numpy()
            wider._peaks[axis][:, some] = np.maximum(self._peaks[axis][:, some], ends)
            wider._bounded[axis] = rows.all(1).numpy()
        return wider

    def unlike_axis(self, with_zero: bool) -> int | None:
        """The one along which a quarter of the channels span far less than the port does."""
        ratios = {}
        for axis, peaks in self._peaks.items():
            if not np.isfinite(peaks).all():  # as in a mask
                continue
            spreads = (peaks.clip(0) if with_zero else peaks).sum(0)
            if self._count >= _LEAST_VALUES * len(spreads) and spreads.any():
                ratios[axis] = peaks.max(1).clip(0).sum() / np.quantile(spreads[spreads > 0], 0.25, method="lower")
        return max((axis for axis in ratios if ratios[axis] > _UNLIKE), key=ratios.__getitem__, default=None)

    @property
    def holds_probabilities(self) -> bool:
        return all(peaks[0].max() <= 0 and peaks[1].max() <= 1 for peaks in self._peaks.values())

    @property
    def axes(self) -> list[int]:
        """Those that may hold channels."""
        return [axis for axis, peaks in self._peaks.items() if np.isfinite(peaks).all()]

    def ratio_of_parts(self, axis: int, parts: Sequence[Array]) -> float:
        """Of the widest part's range to the narrowest's."""
        spans = self.by_part(axis, parts)._peaks[axis].sum(0)
        return float(spans.max() / spans[spans > 0].min()) if spans.any() else 1.0

    def by_part(self, axis: int, parts: Sequence[Array]) -> "PortRanges":
        """As if each channel had been seen at zero, and at the extremes of every part that it is in."""
        wider = copy.deepcopy(self)
        seen = self._peaks[axis].clip(0)
        peaks = seen.copy()
        for part in (each for each in parts if len(each)):
            peaks[:, part] = np.maximum(peaks[:, part], seen[:, part].max(1, keepdims=True))
        wider._peaks[axis] = peaks
        return wider

    def channels(self, axis: int, parts: Sequence[Array] = ()) -> Channels:
        """Like channels in one of the `parts` share a range, so that one table can make them all."""
        peaks = self._peaks[axis].copy()
        is_bounded = self._bounded.get(axis, np.zeros(peaks.shape[1], bool))
        for part in (each for each in parts if not is_bounded[each].any()):
            if len(part) < peaks.shape[1] and peaks[:, part].max(1).sum() < _UNLIKE * peaks[:, part].sum(0).min():
                peaks[:, part] = peaks[:, part].max(1, keepdims=True)
        spreads = peaks.sum(0)
        room = spreads * (0.1 + 2 / math.sqrt(self._count / len(spreads)))  # for what calibration has not seen
        # Of a channel that never moved, only its size is known.
        usual = np.median(spreads[spreads > 0]) if spreads.any() else 1.0
        room = np.where(spreads > 0, room, np.maximum(abs(peaks[1]), usual))
        room = np.where(is_bounded, 0, room)
        keeps_sign = (peaks <= 0) & (spreads > 0)
        below, above = np.where(keeps_sign, np.minimum(peaks + room, 0), peaks + room)
        centre = (above - below) / 2
        reach = np.maximum((above + below) / 2, abs(centre) * _LEAST_REACH) * (1 + 2 / _CENTRE_STEPS)
        reach = reach.astype(np.float32).astype(np.float64)
        return Channels(axis, reach, np.rint(centre / reach * _CENTRE_STEPS) * reach / _CENTRE_STEPS)
