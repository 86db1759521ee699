"""From lowered steps to a bundle: the files, and the manifest that wires them together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from tosac.compiler import memory
from tosac.compiler.analysis import Analysis
from tosac.compiler.branches import notes_on_branches
from tosac.compiler.device import OnDevice, Planner, memory_of
from tosac.compiler.joining import Ports, join
from tosac.compiler.lowering import Part
from tosac.compiler.options import Options
from tosac.compiler.placement import Numbers
from tosac.compiler.tied_tables import notes_on_tied_tables
from tosac.ir.grids import scale_of, zero_of
from tosac.ir.structure import unique
from tosac.passes.channel_ports import Channels, without_conversions
from tosac.passes.integer_ranges import valid_ranges
from tosac.quantize.scales import Quantized
from tosac.runtime.bundle import Bundle, pack_tensors
from tosac.targets.base import Built, Target
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import DType, Graph, Op, Shape, Value
from tosac_schemas.manifest import Manifest, Partition, Port, Program, State, Step

_CONSTANTS = "constants.npz"
_SUFFIXES = {"ethos_u": "ethosu.bin"}  # any other kind of file is its own suffix


class Build(NamedTuple):
    """One target's bundle, and the stages that it came through."""

    bundle: Bundle
    target: Target
    analysis: Analysis
    quantized: Quantized
    steps: Sequence[Op | Part]
    device: OnDevice | Unsupported | None = None  # for a split model, or why it cannot run without PyTorch


def package(
    analysis: Analysis, quantized: Quantized, steps: Sequence[Op | Part], target: Target, joins: bool = True
) -> Build:
    """Raises `TosacError` if the model is over a budget. Without `joins`, a split model only runs on the host."""
    (graph, units), options = without_conversions(quantized.graph), analysis.options
    parts = [step for step in steps if isinstance(step, Part)]
    state, host = memory.state_bytes(graph, analysis.ties), memory.host_bytes(graph, steps)
    is_whole = len(steps) == len(parts) == 1
    ranges = valid_ranges(analysis.model, graph, in_floats=analysis.placer.numbers is Numbers.FLOAT)
    ports = [_ports(analysis, graph, units, ranges, part, is_whole) for part in parts]
    planner = _planner(analysis, graph, steps, ports, target) if joins and not is_whole else None
    has_interpreter = not {"pte", "tflite"}.isdisjoint(options.formats)  # Their kernels hold more between partitions.
    budget = planner.partition_budget() if isinstance(planner, Planner) and not has_interpreter else None
    budget = budget or memory.arena_budget(analysis, graph, steps)
    program, tensors = _wire(analysis, graph, steps)
    files = {_CONSTANTS: pack_tensors(tensors)} if tensors else {}
    partitions: list[Partition] = []
    builts: list[Built] = []
    notes: list[str] = []
    for index, (part, (inputs, outputs)) in enumerate(zip(parts, ports, strict=True)):
        lowered = part.lowered.graph
        for value, port in zip((*lowered.inputs, *lowered.outputs), (*inputs, *outputs), strict=True):
            value.name = port.name
        best, in_dialect, built = target.search(part.plain, part.laid_out.graph, part.lowered, budget)
        chosen = replace(part, laid_out=part.laid_out._replace(graph=best), lowered=in_dialect)
        steps, lowered = [chosen if step is part else step for step in steps], in_dialect.graph
        builts.append(built)
        own = {kind: f"partition{index}.{_SUFFIXES.get(kind, kind.replace('_', '.'))}" for kind in built.files}
        files |= {own[kind]: data for kind, data in built.files.items()}
        notes += [note.format_map(own) for note in built.notes]
        operators = dict(sorted(Counter(op.kind for op in lowered.ops).items()))
        partitions.append(Partition(files=own, inputs=inputs, outputs=outputs, operators=operators, **built.details))

    initial = {each.initial for each in program.states}
    host_data = sum(tensor.numel() * tensor.element_size() for key, tensor in tensors.items() if key not in initial)
    device = planner.plan(builts) if isinstance(planner, Planner) else planner
    forms = memory_of(device, builts, options.formats) if isinstance(device, OnDevice) else []
    in_float = memory.total([built.footprint for built in builts], state, host, host_data)
    forms += [in_float] if in_float and (not forms or "pte" in options.formats) else []
    needed = memory.covering(forms) if forms else None
    memory.check_budgets(needed, target, options)
    by_channel = dict.fromkeys(p.name for each in partitions for p in (*each.inputs, *each.outputs) if p.scales)
    notes += [
        f"One scale would lose the result, so {name} has a scale for each channel. tosac_quantize and "
        "tosac_dequantize apply them; other firmware must read them from the manifest."
        for name in by_channel
    ]
    if analysis.model.narrows_floats:
        notes.append("No target has float64, so the model's float64 tensors are computed in float32, or quantized.")
    notes += [*notes_on_branches(analysis.model, partitions), *notes_on_tied_tables(analysis, graph)]
    if options.optimize and not any(partition.estimate for partition in partitions):
        notes.append("optimize= searches with Vela, which did not run, so it has chosen no form or flag.")
    elif options.optimize == "flash" and not options.has_a_goal:
        notes.append("The weights are as they were. With min_sqnr_db= or a metric as the floor, they can shrink.")
    manifest = Manifest(
        format_version=_format_version(analysis, parts, partitions),
        target=target.name,
        board=options.board.name if options.board else None,
        partitions=tuple(partitions),
        host_ops=analysis.host_ops,
        memory=needed,
        program=program,
        files=tuple(files),
        notes=tuple(notes),
        warnings=() if parts else (f"Nothing was delegated to {target.name}: the model runs on the host.",),
    )
    return Build(Bundle(manifest, files), target, analysis, quantized, steps, device)


def _format_version(analysis: Analysis, parts: Sequence[Part], partitions: Sequence[Partition]) -> int:
    dtypes = (*(each.dtype for each in analysis.model.signature.tensors), *analysis.model.output_dtypes)
    needs_third = any(dtype.is_complex for dtype in dtypes)
    for part, partition in zip(parts, partitions, strict=True):  # An int8 of the file may stand for other bytes.
        entering = zip(part.lowered.graph.inputs, partition.inputs, strict=True)
        leaving = zip(part.lowered.graph.outputs, partition.outputs, strict=True)
        needs_third |= any(port.dtype is DType.BOOL and value.dtype is DType.INT8 for value, port in entering)
        needs_third |= any(port.dtype is not value.dtype for value, port in leaving)
    has_channel_scales = any(port.scales for each in partitions for port in (*each.inputs, *each.outputs))
    return 3 if needs_third else 2 if has_channel_scales else 1


def _planner(
    analysis: Analysis, graph: Graph, steps: Sequence[Op | Part], ports: Sequence[Ports], target: Target
) -> Planner | Unsupported | None:
    if not target.has_one_arena and target.dialect.kind != "tflite":
        return None
    try:
        return Planner(join(analysis, graph, steps, ports), target, analysis.options.sram_budget)
    except Unsupported as reason:
        return reason


def _wire(analysis: Analysis, graph: Graph, steps: Sequence[Op | Part]) -> tuple[Program, dict[str, torch.Tensor]]:
    """The program, and the tensors that it names."""
    model = analysis.model
    slots = {value: index for index, value in enumerate(graph.inputs)}
    tensors: dict[str, torch.Tensor] = {}
    wiring: list[Step] = []
    filled = len(graph.inputs)

    def store(tensor: torch.Tensor) -> str:
        tensors[f"tensor{len(tensors)}"] = tensor
        return next(reversed(tensors))

    def connect(inputs: Sequence[Value], outputs: Sequence[Value], **what: Any) -> None:
        nonlocal filled
        written, filled = range(filled, filled + len(outputs)), filled + len(outputs)
        wiring.append(Step(inputs=tuple(slots[value] for value in inputs), outputs=tuple(written), **what))
        slots.update(zip(outputs, written, strict=True))

    numbers = iter(range(len(steps)))
    for step in steps:
        if isinstance(step, Op):
            connect(step.inputs, step.outputs, call=step.attrs["call"].to_json(store))
        else:
            connect(step.graph.inputs, step.graph.outputs, partition=next(numbers))
    for value, original in zip(graph.outputs, analysis.graph.outputs, strict=True):
        if value not in slots:  # a constant, beside host operators
            constant = {"constant": store(torch.from_numpy(original.data))}
            connect((), [value], call={"op": "aten.clone.default", "args": [constant], "kwargs": {}})
    buffers = zip(model.states, analysis.ties[len(analysis.ties) - len(model.states) :], strict=True)
    states = tuple(State(**tie._asdict(), initial=store(state.initial)) for state, tie in buffers)
    is_whole = len(steps) == 1 and isinstance(steps[0], Part)
    program = Program(
        signature=analysis.model.signature.to_json(),
        steps=tuple(wiring),
        outputs=wiring[0].outputs if is_whole else tuple(slots[value] for value in graph.outputs),
        output_dtypes=tuple(str(dtype).removeprefix("torch.") for dtype in model.output_dtypes),
        output_structure=model.output_structure,
        states=states,
        constants=_CONSTANTS if tensors else None,
        **_preprocessing(analysis.options),
    )
    return program, tensors


def _preprocessing(options: Options) -> dict[str, Any]:
    given = {"mean": options.mean, "std": options.std}
    listed = {name: np.ravel(values).tolist() for name, values in given.items() if values is not None}
    return {**listed, "pixel_input": options.pixel_input, "sample_rate": options.sample_rate}


def _ports(
    analysis: Analysis,
    graph: Graph,
    units: Mapping[Value, Channels],
    ranges: Mapping[Value, tuple[int, int]],
    part: Part,
    is_whole: bool,
) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """A port that is also one of the model's own takes its name."""
    inputs, outputs = analysis.model.port_names()
    entering = list(zip(inputs, map({t.input: t.name for t in analysis.ties}.get, range(len(inputs))), strict=True))
    leaving = list(zip(outputs, map({t.output: t.name for t in analysis.ties}.get, range(len(outputs))), strict=True))
    as_input, as_output = dict(zip(graph.inputs, entering, strict=True)), dict(zip(graph.outputs, leaving, strict=True))

    def label(value: Value) -> tuple[str, str | None]:
        return as_output.get(value, (value.name or "tensor", None))

    labels = [as_input.get(value) or (label(value)[0], None) for value in part.graph.inputs]
    labels += leaving if is_whole else map(label, part.graph.outputs)
    mid, input_orders, output_orders = part.laid_out
    columns = (*mid.inputs, *mid.outputs), (*input_orders, *output_orders), unique(name for name, _ in labels)
    channels = map(units.get, (*part.graph.inputs, *part.graph.outputs))
    ports = tuple(map(_port, *columns, (state for _, state in labels), channels))
    checked = zip(ports, map(ranges.get, part.graph.inputs), strict=False)
    return tuple(port.model_copy(update={"valid_range": valid}) for port, valid in checked), ports[len(mid.inputs) :]


def _port(value: Value, order: Shape, name: str, state: str | None, channels: Channels | None) -> Port:
    quant = value.type.quant
    grid: dict[str, Any] = {"scale": quant and quant.scale, "zero_point": quant and quant.zero_point}
    if channels:
        scales = (scale_of(value.type) * channels.reach).astype(np.float32)
        zero_points = zero_of(value.type) - np.rint(channels.centre / scales).astype(int)
        grid = dict.fromkeys(grid) | {"scales": scales.tolist(), "zero_points": zero_points.tolist()}
        grid["axis"] = order.index(channels.axis)
    return Port(name=name, shape=value.shape, dtype=value.dtype, dim_order=order, state=state, **grid)
