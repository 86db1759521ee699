"""Learning by experiment which of the variables that a module writes are state.

Many modules write without harm, to a cache or a record. So a variable counts as state only if giving it a later value
changes a result, or changes other state. The module is put back as it was after each experiment.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tosac.frontend.capture.copies import call
from tosac.frontend.capture.counters import watched_count
from tosac.frontend.capture.holders import Items, put
from tosac.frontend.capture.packed_sequences import handles_packed_sequences
from tosac.frontend.capture.rebinding import GET_DATA, SET_DATA
from tosac.frontend.capture.snapshots import SavedArray, SavedTensor, Snapshot, Variable, VariablePlace, are_identical
from tosac.frontend.capture.steps import StepLimit, steps_of_call

_CALLS = 5
_REPEATED_CALLS = 3
_LONGEST_DELAY = 4096
_MOST_COUNTS = 128
_FAR_AHEAD = 100_003
_ABSENT = object()

CallResults = list[list[Tensor]]  # of calls in turn
CallOutcome = list[Any] | None  # the results of one call and the state that it leaves, unless it fails
Advance = Callable[[Collection[Variable]], None]  # gives those variables later values


class _CallWatcher(TorchFunctionMode):
    """Notes the calls that export cannot follow without help."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}
        self.saw_packed_sequences = False
        self.recurrent_steps = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (GET_DATA, SET_DATA):
            self.tensors[id(args[0])] = args[0]
        if handles_packed_sequences(func, args):
            self.saw_packed_sequences = True
        self.recurrent_steps += steps_of_call(func, args)
        return func(*args, **(kwargs or {}))


class StateProbe:
    def __init__(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], limit: StepLimit | None = None
    ) -> None:
        self._module = module
        self._limit = limit
        self._inputs = (args, kwargs)
        self._is_seeded = False
        self._adds_noise = True
        self._watcher = _CallWatcher()
        self.before = Snapshot(module)
        try:
            self.results = self._observe()
            if not self.results:  # The model may check the range of its input.
                self._adds_noise = False
                self.results = self._observe()
            if not self._repeats():
                self._is_seeded = True  # Only now, because that disturbs the draws of other threads.
                self.results = self._observe()
            self.is_repeatable = not self._is_seeded or self._repeats()
        finally:
            self.before.restore()
        self.written = _written(self.before, self.after_one) | _written(self.before, self.after_all)
        self._rewritten = _written(self.after_one, self.after_all)

    @property
    def reached_through_data(self) -> Collection[int]:
        """The ids of the tensors whose `.data` the model uses."""
        return self._watcher.tensors.keys()

    @functools.cached_property
    def _writes_parameters(self) -> bool:
        """If not, they are no state, and comparing them would be most of an experiment's time."""
        snapshots = (self.before, self.after_one, self.after_all)
        written = (each.leaves.get(place) for each in snapshots for place in self.written)
        return any(isinstance(saved, SavedTensor) and isinstance(saved.tensor, nn.Parameter) for saved in written)

    @property
    def uses_packed_sequences(self) -> bool:
        return self._watcher.saw_packed_sequences

    def run(self, module: nn.Module, count: int, first: int = 0) -> CallResults:
        """Up to the first call that fails, as one does when a cache is full."""
        results = []
        for seed in range(first, first + count):
            try:
                results.append(self._call(module, seed))
            except Exception:  # The model's own code may raise anything.
                break
        return results

    def state(self, known: Collection[Variable]) -> list[Variable]:
        """The written variables that matter, beside those that are `known` to be state."""
        candidates = sorted({place.variable for place in self.written} - set(known))
        found = [variable for variable in candidates if variable in self._unsettled]
        try:
            while more := self._that_matter([each for each in candidates if each not in found], {*known, *found}):
                found += more
        finally:
            self.before.restore()
        return found

    def _call(self, module: nn.Module, seed: int) -> list[Tensor]:
        """With noise on the example, which is often all zeros and would then leave a state at zero too."""
        generator = torch.Generator().manual_seed(seed)

        def noisy(x: Tensor) -> Tensor:
            if not x.is_floating_point() or not self._adds_noise:
                return x.clone()
            return x + torch.rand(x.shape, generator=generator).to(x.dtype)

        args, kwargs = tree_map_only(Tensor, noisy, self._inputs)
        if not self._is_seeded:
            return call(module, args, kwargs)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return call(module, args, kwargs)

    def _observe(self) -> CallResults:
        self.before.restore()
        self._watcher.recurrent_steps = 0
        with self._watcher:
            results = self.run(self._module, 1)
        if self._limit:
            self._limit.check(self._watcher.recurrent_steps)
        self.after_one = Snapshot(self._module, self.before)
        with self._watcher:
            results += self.run(self._module, (_CALLS - 1) * len(results), first=1)
        self.after_all = Snapshot(self._module, self.after_one)
        # A value moves along a delay line by one place at each call.
        reached = self._overwritten(self.after_one)
        count = _CALLS
        while len(results) == count and count <= _LONGEST_DELAY and self._overwritten(self.after_all) - reached:
            reached |= self._overwritten(self.after_all)
            results += self.run(self._module, count, first=count)
            count *= 2
            self.after_all = Snapshot(self._module, self.after_all)
        self._unsettled = set[Variable]()
        if count > _LONGEST_DELAY:
            self._unsettled = {place.variable for place in self._overwritten(self.after_all) - reached}
        return results

    def _overwritten(self, later: Snapshot) -> set[VariablePlace]:
        return _written(self.before, later) & self.before.leaves.keys()

    def _repeats(self) -> bool:
        """If not, the model remembers something where no snapshot looks."""
        self.before.restore()
        expected = self.results[:_REPEATED_CALLS]
        return agree(self.run(self._module, len(expected)), expected)

    def _that_matter(self, candidates: list[Variable], state: Collection[Variable]) -> list[Variable]:
        if not candidates:
            return []
        # State that starts at zero may hide a variable that it multiplies, so it is tried at a later value too.
        for start in (self.before, self.after_all) if state else (self.before,):
            usual = self._outcome(start, state, start.restore, ())
            for change in self._changes():
                outcome = functools.partial(self._outcome, start, state, change)
                if not _is_same(outcome(candidates), usual):
                    return _culprits(outcome, candidates, usual)
        return []

    def _outcome(
        self, start: Snapshot, state: Collection[Variable], change: Advance, changed: Collection[Variable]
    ) -> CallOutcome:
        self.before.restore()
        start.restore(state)
        change(changed)
        results = self.run(self._module, 1, first=_FAR_AHEAD)
        if not results:
            return None
        leaves = Snapshot(self._module, self.before, self._writes_parameters).leaves if state else {}
        return [*results[0], *(value for place, value in leaves.items() if place.variable in state)]

    def _changes(self) -> Iterator[Advance]:
        yield self.after_one.restore
        yield self.after_all.restore
        if self._rewritten:
            yield functools.partial(self._disturb, 1)
            yield functools.partial(self._disturb, _FAR_AHEAD)
        if counters := {place.variable for place in self._rewritten if type(self.after_all.leaves.get(place)) is int}:
            # A counter may matter only at one value, which may be in the code, in an attribute, or computed.
            numbers = set(self.before.numbers)
            for (variable, keys), value in self.before.leaves.items():
                if type(value) is int and (not keys or variable in counters):
                    numbers.add(value)
            counts = sorted({number - step for number in numbers for step in (0, 1) if number > 1})
            for count in dict.fromkeys([*self._awaited_counts(counters)[:_MOST_COUNTS], *counts[:_MOST_COUNTS]]):
                yield functools.partial(self._set_counters, count)

    def _awaited_counts(self, counters: Collection[Variable]) -> list[int]:
        """Those that one call compares its counters with, as in `count == rate * seconds`."""
        awaited: set[int] = set()
        may_be_negative = False

        def watched(number: float, first: float) -> float:
            nonlocal may_be_negative
            if not isinstance(number, int):
                return number
            may_be_negative |= not 0 <= first <= number
            return watched_count(number, awaited)

        self.after_all.restore()
        self._change_numbers(counters, watched)
        self.run(self._module, 1, first=_FAR_AHEAD)
        counts = {count + step for count in awaited for step in (0, 1)}
        return sorted(count for count in counts if count >= 0 or may_be_negative)

    def _disturb(self, amount: int, variables: Collection[Variable]) -> None:
        """Stands in for a long run: what each call writes is moved by about `amount`, and what grows is made long."""
        self.after_all.restore(variables)
        generator = torch.Generator().manual_seed(0)
        for place, saved in self.after_all.owned.items():
            if place.variable in variables and place in self._rewritten:
                _disturb_values(saved, amount, generator)
        self._change_numbers(variables, lambda number, first: number + amount * (number - first))
        lengths = {saved.place: len(saved.contents) for saved in self.after_one.holders}
        for holder, contents, home, _ in self.after_all.holders:
            if home is None or home.variable not in variables or len(contents) <= lengths.get(home, 0):
                continue
            if isinstance(holder, Items) and holder.is_a_sequence:
                holder.container.extend([contents[len(contents) - 1]] * min(amount, _LONGEST_DELAY))

    def _set_counters(self, count: int, variables: Collection[Variable]) -> None:
        self.after_all.restore(variables)
        self._change_numbers(variables, lambda number, _: type(number)(count))

    def _change_numbers(self, variables: Collection[Variable], function: Callable[[Any, Any], Any]) -> None:
        """`function` gets each Python number that keeps changing, and the value that it had after the first call."""
        for holder, contents, parent, own in self.after_all.holders:
            changed = {}
            for key, number in contents.items():
                if type(number) not in (int, float) or (parent is None and key not in own):
                    continue
                place = VariablePlace(own[key]) if parent is None else parent.at(key)
                first = self.after_one.leaves.get(place)
                if place.variable in variables and place in self._rewritten and type(first) is type(number):
                    changed[key] = function(number, first)
            if changed:
                put(holder, {**holder.read(), **changed})


def _culprits(
    outcome: Callable[[Collection[Variable]], CallOutcome], changed: list[Variable], usual: CallOutcome
) -> list[Variable]:
    alone = {each: outcome([each]) for each in changed}
    different = [each for each in changed if not _is_same(alone[each], usual)]
    if different:  # One that is changed without its partner may only make the call fail.
        return [each for each in different if alone[each] is not None] or different
    needed = [each for each in changed if _is_same(outcome(set(changed) - {each}), usual)]
    return needed or changed


def _disturb_values(saved: SavedTensor | SavedArray, amount: int, generator: torch.Generator) -> None:
    if isinstance(saved, SavedArray):
        if saved.array.dtype.kind in "iuf":
            saved.array += np.array(amount).astype(saved.array.dtype)
    elif saved.values.dtype is torch.bool:
        saved.tensor.data = ~saved.values
    else:
        noise = (1 + torch.rand(saved.values.shape, generator=generator)) * amount
        saved.tensor.data = saved.values + noise.to(saved.values.dtype)


def _written(earlier: Snapshot, later: Snapshot) -> set[VariablePlace]:
    places = earlier.leaves.keys() | later.leaves.keys()
    return {each for each in places if _differs(earlier.leaves.get(each, _ABSENT), later.leaves.get(each, _ABSENT))}


def _differs(a: Any, b: Any) -> bool:
    """A tensor may be written with the values that it had, as when the model has just been run on the example."""
    if not isinstance(a, SavedTensor) or not isinstance(b, SavedTensor):
        return not _is_same(a, b)
    if isinstance(a.tensor, nn.Parameter):  # A constraint on weights writes the same values each time.
        return not _is_same(a, b)
    if (a.storage, a.writes) != (b.storage, b.writes):
        return True
    return a.values is not b.values and not are_identical(a.values, b.values)


def _is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _are_close(a, b, 1e-6)
    if type(a) is not type(b):
        return False
    if isinstance(a, SavedTensor | SavedArray):
        return _is_same(a.values, b.values)
    if isinstance(a, np.ndarray | np.generic):
        return bool(a.tobytes() == b.tobytes())
    if isinstance(a, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return bool(a == b) or repr(a) == repr(b)  # The second is for NaN.


def _are_close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.is_quantized:
        return torch.equal(a, b)
    if not a.numel() or not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a.to_dense(), b.to_dense())
    typical = float(b.to_dense().abs().nan_to_num(0, 0, 0).median())
    return torch.allclose(a.to_dense(), b.to_dense(), rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def agree(results: CallResults, expected: CallResults) -> bool:
    """But for rounding, which may differ between a module and its export."""
    if [len(each) for each in results] != [len(each) for each in expected]:
        return False
    pairs = (pair for calls in zip(results, expected, strict=True) for pair in zip(*calls, strict=True))
    return all(_are_close(a, b, 1e-3) for a, b in pairs)
