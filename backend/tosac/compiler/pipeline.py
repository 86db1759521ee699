"""From choices to a build: place, calibrate, quantize, lower, compile and plan. There is no search in here.

A search tries choices that mostly agree, so each step remembers its results by the choices that it depends on.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tosac.compiler import failures, memory
from tosac.compiler.analysis import Analysis, place
from tosac.compiler.build import Build, MethodBuild
from tosac.compiler.calibration import calibrate
from tosac.compiler.choices import Choices, Constraints, PlacementChoices, PrecisionChoices, TargetChoices, nodes_of
from tosac.compiler.device import DeviceProgram
from tosac.compiler.failures import Failure
from tosac.compiler.lowering import LoweredMethod, Lowerer, lower
from tosac.compiler.options import Options
from tosac.compiler.packaging import package, wire
from tosac.compiler.padding import at_sizes, common_sizes
from tosac.compiler.placement import Placer
from tosac.compiler.planning import MethodPlanner, device_program
from tosac.compiler.precisions import overrides_of_each
from tosac.compiler.quantizing import WeightFits, quantize
from tosac.compiler.sampling import CallSampler, SearchCalls, samples_for_a_search
from tosac.compiler.stream_checks import find_crash
from tosac.compiler.streaming import check_shared_states, limits_by_output, ties_of_each
from tosac.compiler.workload import Workload
from tosac.quantize.scales import Quantized
from tosac.targets.base import CompiledPartition, CompilerFault, CompilerTimeout, Schedule, Target
from tosac_schemas.errors import in_method, naming_method

_KEPT = 3  # Each holds a copy of the weights.


@dataclass(frozen=True)
class LoweredWorkload:
    """For one target, with every partition in its usual form."""

    target: Target
    methods: Mapping[str, LoweredMethod]
    planners: Mapping[str, MethodPlanner]


class Pipeline:
    def __init__(self, workload: Workload, targets: Sequence[Target], options: Options, measures: bool) -> None:
        """If it `measures`, it keeps the samples that a goal is judged on, and that weights are fitted to."""
        self.workload = workload
        self.targets = {target.name: target for target in targets}
        self.options = options
        overrides = overrides_of_each(options.overrides, workload.models)
        ties = ties_of_each(options.tie, workload.models)
        check_shared_states(workload.models, ties)
        self._options_by_method = {name: replace(options, overrides=overrides[name], tie=ties[name]) for name in ties}
        self.placers = {}
        for name, model in workload.models.items():
            with in_method(name):
                own = self._options_by_method[name]
                self.placers[name] = Placer.of(model, targets, own, calibrated=workload.calibration is not None)
        self._wants_search_calls = measures and workload.calibration is not None
        self.search_calls = SearchCalls((), range(0))  # They are drawn in the first calibration.

        # The public ones are `analyze`, `fits` and `build`.
        self.analyze = functools.cache(self._analyze)
        self.fits = functools.cache(self._fits)
        self._quantized = functools.lru_cache(_KEPT)(self._quantize)
        self._lowered = functools.lru_cache(_KEPT * len(targets))(self._lower)
        self.build = functools.lru_cache(_KEPT * len(targets))(self._build)
        self._with_weights_in_sram = functools.cache(lambda name: self.targets[name].with_weights_in_sram())

    def close(self) -> None:
        """The caches refer back to this object, so they would keep their weights until a full garbage collection."""
        for cache in (self.analyze, self.fits, self._quantized, self._lowered, self.build, self._with_weights_in_sram):
            cache.cache_clear()
        self.targets.clear()
        self.placers.clear()

    def _analyze(self, placement: PlacementChoices) -> Analysis:
        placed = {}
        for name, model in self.workload.models.items():
            ports = None
            if own_ports := [port for port in placement.channel_ports if port.method == name]:
                ports = self.analyze(replace(placement, channel_ports=())).methods[name].channels_of(own_ports)
            placer = self.placers[name]
            if readers := nodes_of(name, placement.table_readers):
                placer = replace(placer, as_products=readers)
            if placement.state_limits:
                placer = replace(placer, output_limits=limits_by_output(model, placement.state_limits))
            with in_method(name):
                on_cpu = placement.rejections_of(name)
                placed[name] = place(model, placer, self._options_by_method[name], on_cpu, ports)

        calls = self.workload.calibration
        if calls is None:
            return Analysis(placed, self.workload.example_calls())
        if not self._wants_search_calls or self.search_calls.calls:
            return calibrate(placed, calls, self.options)
        models = self.workload.models
        sampler = CallSampler(models, {name: samples_for_a_search(model) for name, model in models.items()})
        analysis = calibrate(placed, sampler.passing(calls), self.options)
        self.search_calls = SearchCalls.of(sampler.calls(), has_state=any(model.states for model in models.values()))
        return analysis

    def _fits(self, placement: PlacementChoices) -> WeightFits:
        analysis = self.analyze(placement)
        return WeightFits(analysis, self.search_calls.seen)

    def quantize(self, choices: Choices) -> Mapping[str, Quantized]:
        return self._quantized(choices.placement, choices.precision)

    def _quantize(self, placement: PlacementChoices, precision: PrecisionChoices) -> Mapping[str, Quantized]:
        return quantize(self.analyze(placement), precision, self.fits(placement))

    def can_move_weights(self, target_name: str) -> bool:
        return self._with_weights_in_sram(target_name) is not None

    def lower(self, choices: Choices, target_name: str) -> LoweredWorkload | Failure:
        own = replace(choices.of_target(target_name), schedules=())
        return self._lowered(choices.placement, choices.precision, own)

    def _lower(
        self, placement: PlacementChoices, precision: PrecisionChoices, own: TargetChoices
    ) -> LoweredWorkload | Failure:
        target = self.targets[own.target]
        if own.weights_in_sram:
            target = self._with_weights_in_sram(own.target) or target
        quantized = self._quantized(placement, precision)
        sizes = common_sizes({name: each.graph for name, each in quantized.items()}, own.padded_rows)
        methods = {}
        for name, analysis in self.analyze(placement).methods.items():
            graph = quantized[name].graph
            if sizes:
                graph = at_sizes(graph, sizes)
            lowerer = Lowerer(target, nodes_of(name, own.unfused_nodes))
            with in_method(name):
                lowered = lower(analysis, quantized[name], graph, lowerer, self.workload.tags)
            if not isinstance(lowered, LoweredMethod):
                blamed = {origin.node for origin in lowered}
                widened = tuple(each for each in precision.int16_nodes if each.method == name and each.node in blamed)
                return failures.rejection(name, lowered).trying_first(Constraints(int8_nodes=widened))
            methods[name] = lowered
        shares_states = self.workload.has_several_methods
        planners = {name: MethodPlanner(method, target, shares_states) for name, method in methods.items()}
        return LoweredWorkload(target, methods, planners)

    def draft(self, choices: Choices, target_name: str) -> Mapping[str, MethodBuild] | Failure:
        """Enough to run the model on this computer. The target's own compiler is left out."""
        lowered = self.lower(choices, target_name)
        if isinstance(lowered, Failure):
            return lowered
        drafts = {}
        for name, method in lowered.methods.items():
            builts = [lowered.target.serialize(partition.lowered.graph) for partition in method.partitions]
            bundle = package(method, wire(method, self.options), builts, target_name)
            drafts[name] = MethodBuild(method, bundle, lowered.target)
        return drafts

    def _build(self, choices: Choices, target_name: str) -> Build | Failure:
        lowered = self.lower(choices, target_name)
        if isinstance(lowered, Failure):
            return lowered
        own = choices.of_target(target_name)
        methods = {}
        builts = {}
        planned = {}
        for name, usual in lowered.methods.items():
            schedules = [own.schedule_of(name, number) for number in range(len(usual.partitions))]
            with in_method(name):
                methods[name] = usual.in_forms(schedules)
                compiled = _compile_partitions(name, methods[name], schedules, lowered.target)
                if isinstance(compiled, Failure):
                    return compiled
                builts[name] = compiled
                planned[name] = lowered.planners[name].plan(compiled, self.options.sram_budget)
        program = device_program(planned, methods, builts, lowered.target)
        return self._packaged(choices, lowered.target, methods, builts, program)

    def _packaged(
        self,
        choices: Choices,
        target: Target,
        methods: Mapping[str, LoweredMethod],
        builts: Mapping[str, Sequence[CompiledPartition]],
        program: DeviceProgram,
    ) -> Build:
        formats = self.options.formats
        board = self.options.board and self.options.board.name
        pooled_files = program.shared.files if program.shared else {}
        needs = {}
        packaged = {}
        for name, method in methods.items():
            wiring = wire(method, self.options)
            own = [built.with_files(pooled_files.get((name, number), {})) for number, built in enumerate(builts[name])]
            bundle = package(method, wiring, own, target.name).with_fields(board=board)
            if own_needs := memory.needs_of(method, own, program.methods[name], wiring.cpu_constant_bytes, formats):
                needs[name] = own_needs
                bundle = bundle.with_fields(memory=memory.total({name: own_needs}))
            packaged[name] = MethodBuild(method, bundle, target)

        together = None
        if needs and all(name in needs for name, method in methods.items() if method.partitions):
            files_share_nothing = not memory.INTERPRETED_FORMATS.isdisjoint(formats)
            together = memory.total(needs, None if files_share_nothing else program.shared)
        return Build(choices, target, self.analyze(choices.placement), packaged, program, together)


def _compile_partitions(
    name: str, method: LoweredMethod, schedules: Sequence[Schedule], target: Target
) -> list[CompiledPartition] | Failure:
    builts = []
    for partition, schedule in zip(method.partitions, schedules, strict=True):
        try:
            built = target.build(partition.lowered.graph, schedule.flags)
            if method.is_one_partition:
                built = target.as_whole_model(built, partition.rewritten, partition.lowered.graph)
        except CompilerTimeout as error:
            return failures.timeout(name, partition.lowered.graph, error)
        except CompilerFault as error:
            return find_crash(name, partition) or Failure(naming_method(name, error))
        builts.append(built)
    return builts
