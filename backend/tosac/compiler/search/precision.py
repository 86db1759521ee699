"""Reaching the goals, from the cheapest means: compensated weights, int16 for some layers, and float for a few."""

import bisect
from collections import defaultdict

from tosac.compiler.choices import Choices
from tosac.compiler.layers import layers_of
from tosac.compiler.search.accuracy import Accuracy, Margin
from tosac.compiler.search.channel_ports import choose_channel_ports
from tosac.compiler.search.ranking import Harms, choose_for_float, measure_harms, rank_for_int16
from tosac.compiler.search.state import Search
from tosac.targets.base import Scores
from tosac_schemas.errors import TosacError

_MOST_MOVES_TO_FLOAT = 8
_SAME_DB = 0.5
_STEPS_OF_BISECTION = 24  # A long ranking is cut into this many.
_BLAMED_LAYERS = 3


class GoalOutOfReach(TosacError):
    """No choice of precisions reaches it."""


def choose_precisions(search: Search, choices: Choices) -> Choices:
    if not search.objective.has_a_goal:
        return choices
    given = search.accuracy(choices)
    if given.failure or given.holds_with(Margin.FULL):
        return choices
    compensated = choices.with_precision(compensates=True)
    if search.accuracy(compensated).holds_with(Margin.FULL):
        return compensated

    may_use_float = search.pipeline.options.fallback == "host" and not search.constraints.forbids_float
    for moves in range(_MOST_MOVES_TO_FLOAT + 1):
        widening = _Widening(search, choices)
        widest = search.accuracy(widening.widest)
        if widest.failure and any(remedy.int8_nodes for remedy in widest.failure.remedies):
            return widening.widest  # Its failure tells the next attempt which layers cannot have 16 bits.
        if widest.holds_with(Margin.SLIM):
            return widening.cheapest()
        if not may_use_float or moves == _MOST_MOVES_TO_FLOAT:
            break
        more = choose_for_float(search.pipeline.analyze(choices.placement), _harms(search, widening.widest))
        if not more:
            break
        in_float = (*choices.placement.float_nodes, *more)
        choices = choose_channel_ports(search, choices.with_placement(float_nodes=in_float, channel_ports=()))
    return _without_a_margin(search)


def _harms(search: Search, choices: Choices) -> Harms:
    pipeline = search.pipeline
    return measure_harms(pipeline.analyze(choices.placement), pipeline.quantize(choices), pipeline.search_calls.seen)


class _Widening:
    """The choices that share one placement, and give int16 to some head of one ranking."""

    def __init__(self, search: Search, narrow: Choices) -> None:
        self._search = search
        self._narrow = narrow
        analysis = search.pipeline.analyze(narrow.placement)
        self._ranking = rank_for_int16(analysis, _harms(search, narrow), search.constraints.int8_nodes)
        self.widest = self._with_head(len(self._ranking))

    def _with_head(self, length: int) -> Choices:
        nodes = tuple(node for twins in self._ranking[:length] for node in twins)
        return self._narrow.with_precision(int16_nodes=nodes, compensates=True)

    def cheapest(self) -> Choices:
        """The shortest head that holds the goals, or that is as good as the whole ranking."""
        widest_db = self._search.accuracy(self.widest).db

        def accuracy(length: int) -> Accuracy:
            return self._search.accuracy(self._with_head(length))

        def will_do(length: int) -> bool:
            found = accuracy(length)
            return found.margin is Margin.FULL or (found.margin is Margin.SLIM and found.db > widest_db - _SAME_DB)

        count = len(self._ranking)
        lengths = [*range(0, count, 1 + count // _STEPS_OF_BISECTION), count]
        place = bisect.bisect_left(lengths, True, hi=len(lengths) - 1, key=will_do)
        while not (will_do(lengths[place]) and accuracy(lengths[place]).is_confirmed):
            place += (len(lengths) - place) // 2
        shortest = self._with_head(lengths[place])
        return self._or_int16_throughout(shortest) if lengths[place] else shortest

    def _or_int16_throughout(self, shortest: Choices) -> Choices:
        """Conversions between the widths take time too, and compensated weights compress a little otherwise."""
        search = self._search
        if not any(target.estimates_cycles for target in search.pipeline.targets.values()):
            return shortest
        costs = {each: cost for each in (shortest, self.widest) if (cost := self._cost(each))}
        if len(costs) < len({shortest, self.widest}):
            return shortest
        if search.objective.is_clearly_faster(costs[shortest], costs[self.widest]):
            return shortest
        plain = self.widest.with_precision(compensates=False)
        if search.accuracy(plain).holds_with(Margin.FULL) and (cost := self._cost(plain)):
            costs[plain] = cost
        if search.constraints.int8_nodes or search.constraints.saves_flash:  # Memory is short, and int16 takes more.
            costs = {each: cost for each, cost in costs.items() if not search.objective.excess(cost)}
        return min(costs, key=lambda each: costs[each].cycles, default=shortest)

    def _cost(self, choices: Choices) -> Scores | None:
        """With each partition's usual schedule, since the search for a better one mostly changes the SRAM."""
        every = []
        for target_name in self._search.pipeline.targets:
            build = self._search.built(choices, target_name)
            if build is None:
                return None
            every.append(build.scores)
        return Scores(
            cycles=sum(each.cycles for each in every),
            sram_bytes=max(each.sram_bytes for each in every),
            flash_bytes=max(each.flash_bytes for each in every),
        )


def _without_a_margin(search: Search) -> Choices:
    """The earliest, and so the cheapest, of those that are about as good as any."""
    reaching = {choices: accuracy for choices, accuracy in search.tried.items() if accuracy.reaches}
    if not reaching:
        raise GoalOutOfReach(_describe_the_best(search))
    most_db = max(accuracy.db for accuracy in reaching.values())
    return next(choices for choices, accuracy in reaching.items() if accuracy.db > most_db - _SAME_DB)


def _describe_the_best(search: Search) -> str:
    goals = search.judge.goals

    def slack(choices: Choices) -> tuple[float, float]:
        accuracy = search.tried[choices]
        return min(accuracy.figures[option] - goal.least for option, goal in goals.items()), accuracy.db

    best = max(search.tried, key=slack)
    was_widened = any(choices.precision.int16_nodes for choices in search.tried)
    how = "and no layer can be widened to 16 bits"
    if was_widened or search.pipeline.options.activations == "int16":
        how = "with 16-bit activations wherever they help"
    asked = " with ".join(f"{option}={goal.least:g}" for option, goal in goals.items())
    message = f"{asked} is out of reach: the best is {search.judge.show(search.tried[best].figures)}, {how}."
    if blamed := _noisiest_layers(search, best):
        message += f" Of its noise there is {'; '.join(blamed)}."
    advice = 'Ask for less, give more calibration data, or keep such layers on the CPU with overrides={name: "float"}.'
    return f"{message} {advice}"


def _noisiest_layers(search: Search, choices: Choices) -> list[str]:
    harms = _harms(search, choices)
    noises = defaultdict[str, float](float)
    for method in search.pipeline.analyze(choices.placement).methods.values():
        layers = layers_of(method.model, method.graph)
        makers = {value: value.name for value in method.graph.inputs}
        makers |= {value: op.origin.node for op in method.graph.ops for value in op.outputs}
        for value, node in makers.items():
            if value in harms and node in layers:
                noises[str(layers[node])] += sum(harms[value])
    total = sum(sum(harm) for harm in harms.values())
    worst = sorted(noises, key=noises.__getitem__, reverse=True)[:_BLAMED_LAYERS]
    return [f"{noises[layer] / total:.0%} from {layer}" for layer in worst if noises[layer]]
