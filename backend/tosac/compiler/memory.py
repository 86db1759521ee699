"""All the memory that a model needs on the device, and whether that is within the budgets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tosac.compiler.lowering import Part
from tosac.compiler.options import Options
from tosac.compiler.streaming import Tie
from tosac.ir.kinds import Kind
from tosac.ir.liveness import expiring
from tosac.runtime.report import describe_sram, kib
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType, Graph, Op, Value
from tosac_schemas.manifest import Memory, Partition
from tosac_serializer.ethos_u import read_payload


def _nbytes(value: Value) -> int:
    return 0 if value.dtype is DType.OPAQUE else value.type.nbytes


def state_bytes(graph: Graph, ties: Sequence[Tie]) -> int:
    """A state needs a buffer of its own, because the arena's ports overlap each other and its scratch."""
    return sum(_nbytes(graph.inputs[tie.input]) for tie in ties)


def host_bytes(graph: Graph, steps: Sequence[Op | Part]) -> int:
    """The most that is ever held outside the arena between steps. Host operators work in float."""
    on_host = {value for op in graph.ops if op.kind == Kind.HOST for value in (*op.inputs, *op.outputs)}
    if not on_host:
        return 0
    ports = [step if isinstance(step, Op) else step.graph for step in steps]

    def size(value: Value) -> int:
        return 4 * value.type.size if value.type.quant and value in on_host else _nbytes(value)

    live, peak = graph.readers().keys() & graph.inputs, 0
    for step, expired in zip(ports, expiring(ports, graph.outputs), strict=True):
        live.update(step.outputs)
        peak = max(peak, sum(map(size, live)))
        live.difference_update(expired)
    return peak


def leaving_room(options: Options, reserved: int) -> Options:
    """With only that share of the SRAM budget which a partition's arena may take."""
    return replace(options, sram_budget=max(options.sram_budget - reserved, 1)) if options.sram_budget else options


def measure(
    parts: Sequence[Part], partitions: Sequence[Partition], files: Mapping[str, bytes], state: int, host: int, data: int
) -> Memory | None:
    """The partitions share one arena. `data` is the size of the host's constants. None if no tool gave a figure."""
    arenas, flash, external = [], data + state, 0
    for partition in partitions:
        if estimate := partition.estimate:
            raw = read_payload(files[partition.files["ethos_u"]])
            flash += len(raw.command_stream) + len(raw.weights)
            if estimate.fast_scratch_bytes or raw.scratch_bytes > estimate.sram_bytes:  # the SRAM is only a cache
                external = max(external, raw.scratch_bytes)
            arenas.append(estimate.sram_bytes)
        elif partition.arena_bytes is not None:
            flash += len(files[partition.files["tflite"]])
            arenas.append(partition.arena_bytes)
    if not partitions or len(arenas) < len(partitions):
        return None
    largest = arenas.index(max(arenas))
    return Memory(
        sram_bytes=arenas[largest] + state + host,
        arena_bytes=arenas[largest],
        state_bytes=state,
        host_bytes=host,
        external_bytes=external,
        flash_bytes=flash,
        peak_layer=_peak_layer(parts[largest], partitions[largest]),
    )


def _peak_layer(part: Part, partition: Partition) -> str:
    if partition.estimate and partition.estimate.layers:
        layer = max(partition.estimate.layers, key=lambda layer: layer.sram_bytes)
        return f"{layer.module or layer.node or layer.name} ({layer.op})"

    def working_set(op: Op) -> int:
        return sum(value.type.nbytes for value in {*op.inputs, *op.outputs} if not value.is_constant)

    # TFLite Micro reports only a total.
    op = max(part.lowered.graph.ops, key=working_set, default=None)
    return f"{op.origin.module or next(iter(op.origin.nodes), 'the ports')} ({op.kind})" if op else ""


def check_budgets(memory: Memory | None, target: str, options: Options) -> None:
    if memory is None:
        if options.sram_budget or options.flash_budget:
            raise TosacError(
                f"A budget cannot be checked, because nothing tells how much memory {target} needs here. "
                "That takes an Ethos-U target with Vela running, or TFLite Micro installed, and a delegated model."
            )
        return
    if options.sram_budget and memory.sram_bytes > options.sram_budget:
        remedies = {
            "delegate the host operators, whose tensors are float": memory.host_bytes,
            "keep a shorter state": memory.state_bytes,
            "use int8 activations": options.activations != "int8",
            "leave the weights in flash, with the memory mode Shared_Sram": "only"
            in str(options.vela.memory_mode).lower(),
            "use a smaller input, or fewer channels or an earlier stride at that layer": True,
        }
        raise TosacError(
            f"The model does not fit {kib(options.sram_budget)} of SRAM on {target}. "
            f"The least that was reached is {describe_sram(memory)}. "
            f"To fit: {'; or '.join(remedy for remedy, helps in remedies.items() if helps)}."
        )
    if options.flash_budget and memory.flash_bytes > options.flash_budget:
        narrower = 'weights="int4" (--weights int4), or ' if options.weights != "int4" and "ethos" in target else ""
        raise TosacError(
            f"The model does not fit {kib(options.flash_budget)} of flash on {target}: "
            f"it needs {kib(memory.flash_bytes)}. To fit: use {narrower}fewer weights."
        )
