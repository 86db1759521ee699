"""Learning the counts that a model waits for, by lending it a counter that notes what it is compared with."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeGuard


class _Line(NamedTuple):
    """A number is the counter times `gain`, plus `offset`, or that rounded down."""

    gain: float = 1
    offset: float = 0
    is_rounded: bool = False

    def plus(self, term: float) -> "_Line":
        return self._replace(offset=self.offset + term)

    def times(self, factor: float) -> "_Line":
        return self._replace(gain=self.gain * factor, offset=self.offset * factor)

    def counts_at(self, number: float) -> list[int]:
        levels = (number, number + 1) if self.is_rounded else (number,)
        counts = ((level - self.offset) / self.gain for level in levels)
        return [round(count) for count in counts if math.isfinite(count)]


def watched_count(count: int, awaited: set[int]) -> "_WatchedInt":
    """`awaited` gets each count at which a comparison may turn."""
    return _WatchedInt(count).following(_Line(), awaited)


def _is_a_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float)


def _plain(value: Any) -> Any:
    if not isinstance(value, _Watched):
        return value
    return int(value) if isinstance(value, int) else float(value)  # type: ignore[arg-type]


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[["_Watched", Any], Any]:
    def method(self: "_Watched", other: Any) -> Any:
        self.note(other)
        return compare(_plain(self), _plain(other))

    return method


def _arithmetic(
    compute: Callable[[Any, Any], Any], follow: Callable[[_Line, float], _Line]
) -> Callable[["_Watched", Any], Any]:
    def method(self: "_Watched", other: Any) -> Any:
        result = compute(_plain(self), _plain(other))
        if type(result) not in (int, float) or not _is_a_number(other):
            return result
        line = follow(self.line, _plain(other))
        if not line.gain:
            return result
        watched = _WatchedInt(result) if type(result) is int else _WatchedFloat(result)
        return watched.following(line, self.awaited)

    return method


class _Watched:
    line: _Line
    awaited: set[int]

    def following(self, line: _Line, awaited: set[int]) -> Self:
        self.line = line
        self.awaited = awaited
        return self

    def note(self, other: object) -> None:
        if _is_a_number(other):
            self.awaited.update(self.line.counts_at(_plain(other)))

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return type(_plain(self)), (_plain(self),)

    def __hash__(self) -> int:
        return hash(_plain(self))

    def __neg__(self) -> Any:
        return self * -1

    def __mod__(self, other: Any) -> Any:
        self.note(other)
        return self._remainder(other)

    __add__ = __radd__ = _arithmetic(operator.add, _Line.plus)
    __sub__ = _arithmetic(operator.sub, lambda line, term: line.plus(-term))
    __rsub__ = _arithmetic(lambda own, other: other - own, lambda line, term: line.times(-1).plus(term))
    __mul__ = __rmul__ = _arithmetic(operator.mul, _Line.times)
    __truediv__ = _arithmetic(operator.truediv, lambda line, divisor: line.times(1 / divisor))
    __floordiv__ = _arithmetic(
        operator.floordiv, lambda line, divisor: line.times(1 / divisor)._replace(is_rounded=True)
    )
    _remainder = _arithmetic(operator.mod, lambda line, _: line)
    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)


class _WatchedInt(_Watched, int):
    pass


class _WatchedFloat(_Watched, float):
    pass
