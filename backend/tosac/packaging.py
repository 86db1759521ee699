"""From lowered steps to a bundle: the files, and the manifest that wires them together."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tosac.inputs.signature import InputSignature
from tosac.inputs.structure import Structure
from tosac.pipeline import Analysis, Part
from tosac.planning import host_ops
from tosac.quantize.scales import Quantized
from tosac.runtime.bundle import Bundle, pack_tensors
from tosac.targets.base import Target
from tosac_schemas.graph import DType, Op, Shape, Value
from tosac_schemas.manifest import Manifest, Partition, Port, Program, State, Step

_CONSTANTS = "constants.npz"
_SUFFIXES = {"ethos_u": "ethosu.bin"}  # any other kind of file is its own suffix


def output_names(structure: Structure, path: str = "") -> Iterator[str]:
    """A name for each tensor that the model returns: its keys where it has them, and "output" if not."""
    if structure["kind"] == "tensor":
        yield path or "output"
    for index, item in enumerate(structure.get("items", ())):
        key = structure["keys"][index] if "keys" in structure else index if path else f"output{index}"
        yield from output_names(item, f"{path}_{key}" if path else str(key))


def package(analysis: Analysis, quantized: Quantized, steps: Sequence[Op | Part], target: Target) -> Bundle:
    graph, imported = quantized.graph, analysis.imported
    signature = InputSignature.of(analysis.program)
    state_names = [state.name for state in imported.states]
    names = [*output_names(imported.output_structure), *(f"{name}_next" for name in state_names)]
    slots = {value: index for index, value in enumerate(graph.inputs)}
    sizes = [_nbytes(value) for value in graph.inputs]
    input_names = dict(zip(graph.inputs, [*(tensor.name for tensor in signature.tensors), *state_names], strict=True))
    first_state = len(names) - len(state_names)
    states = {f"{name}{suffix}": name for name in state_names for suffix in ("", "_next")}
    is_whole = len(steps) == 1 and isinstance(steps[0], Part)

    files: dict[str, bytes] = {}
    tensors: dict[str, torch.Tensor] = {}
    partitions: list[Partition] = []
    wiring: list[Step] = []
    notes: list[str] = []

    def store(tensor: torch.Tensor) -> str:
        tensors[f"tensor{len(tensors)}"] = tensor
        return next(reversed(tensors))

    def connect(inputs: Sequence[Value], outputs: Sequence[Value], **what: Any) -> None:
        read, written = [slots[value] for value in inputs], range(len(sizes), len(sizes) + len(outputs))
        wiring.append(Step(inputs=tuple(read), outputs=tuple(written), **what))
        slots.update(zip(outputs, written, strict=True))
        sizes.extend(map(_nbytes, outputs))

    for step in steps:
        if isinstance(step, Op):
            connect(step.inputs, step.outputs, call=step.attrs["call"].to_json(store))
            continue
        known = input_names | dict(zip(graph.outputs, names, strict=True))
        entering = [input_names.get(value) or known.get(value) or value.name or "tensor" for value in step.graph.inputs]
        leaving = names if is_whole else [known.get(value) or value.name or "tensor" for value in step.graph.outputs]
        lowered, labels = step.lowered.graph, _unique([*entering, *leaving])
        for value, label in zip((*lowered.inputs, *lowered.outputs), labels, strict=True):
            value.name = label
        mid, orders = step.laid_out.graph, (*step.laid_out.input_orders, *step.laid_out.output_orders)
        ports = [_port(*each, states) for each in zip((*mid.inputs, *mid.outputs), labels, orders, strict=True)]
        built = target.build(lowered, analysis.options)
        own = {
            kind: f"partition{len(partitions)}.{_SUFFIXES.get(kind, kind.replace('_', '.'))}" for kind in built.files
        }
        files |= {own[kind]: data for kind, data in built.files.items()}
        notes += [note.format_map(own) for note in built.notes]
        connect(step.graph.inputs, step.graph.outputs, partition=len(partitions))
        details = {"reads": wiring[-1].inputs, **built.details} if is_whole else built.details
        operators = dict(sorted(Counter(op.kind for op in lowered.ops).items()))
        inputs, outputs = tuple(ports[: len(entering)]), tuple(ports[len(entering) :])
        partitions.append(Partition(files=own, inputs=inputs, outputs=outputs, operators=operators, **details))

    for value in graph.outputs:
        if value not in slots:  # a constant, beside host operators
            constant = torch.from_numpy(imported.graph.outputs[graph.outputs.index(value)].data)
            connect(
                (), [value], call={"op": "aten.clone.default", "args": [{"constant": store(constant)}], "kwargs": {}}
            )
    stateful = [
        State(
            name=state.name,
            input=len(signature.tensors) + index,
            output=first_state + index,
            initial=store(state.initial),
        )
        for index, state in enumerate(imported.states)
    ]
    if tensors:
        files[_CONSTANTS] = pack_tensors(tensors)
    program = Program(
        signature=signature.to_json(),
        steps=tuple(wiring),
        outputs=wiring[0].outputs if is_whole else tuple(slots[value] for value in graph.outputs),
        output_dtypes=tuple(str(dtype).removeprefix("torch.") for dtype in imported.output_dtypes),
        output_structure=imported.output_structure,
        states=tuple(stateful),
        slot_bytes=tuple(sizes),
        constants=_CONSTANTS if tensors else None,
    )
    manifest = Manifest(
        target=target.name,
        partitions=tuple(partitions),
        host_ops=tuple(host_ops(analysis.program, imported)),
        program=program,
        files=tuple(files),
        notes=tuple(notes),
    )
    return Bundle(manifest, files)


def _nbytes(value: Value) -> int:
    return 0 if value.dtype is DType.OPAQUE else value.type.nbytes


def _unique(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        spellings = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        taken[next(spelling for spelling in spellings if spelling not in taken)] = None
    return list(taken)


def _port(value: Value, name: str, order: Shape, states: dict[str, str]) -> Port:
    quant = value.type.quant
    grid: dict[str, Any] = {"scale": quant and quant.scale, "zero_point": quant and quant.zero_point}
    return Port(name=name, shape=value.shape, dtype=value.dtype, dim_order=order, state=states.get(name), **grid)
