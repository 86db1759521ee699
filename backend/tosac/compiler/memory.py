"""All the memory that a model needs on the device, and whether that is within the budgets."""

from collections.abc import Sequence

from tosac.compiler.analysis import Analysis
from tosac.compiler.lowering import Part
from tosac.compiler.options import Options
from tosac.compiler.streaming import Tie
from tosac.ir.liveness import expiring
from tosac.ir.primitives import Kind
from tosac.runtime.report import describe_sram, kib
from tosac.targets.base import Footprint, Target
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType, Graph, Op, Value
from tosac_schemas.manifest import Manifest, Memory


def _nbytes(value: Value) -> int:
    return 0 if value.dtype is DType.OPAQUE else value.type.nbytes


def state_bytes(graph: Graph, ties: Sequence[Tie]) -> int:
    """A state needs a buffer of its own, because the arena's ports overlap each other and its scratch."""
    return sum(_nbytes(graph.inputs[tie.input]) for tie in ties)


def host_bytes(graph: Graph, steps: Sequence[Op | Part]) -> int:
    """The most that is ever held outside the arena between steps. This is for host operators that work in float,
    as ExecuTorch's do."""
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


def arena_budget(analysis: Analysis, graph: Graph, steps: Sequence[Op | Part]) -> int | None:
    """That share of the SRAM budget which a partition may take."""
    budget = analysis.options.sram_budget
    return budget and max(budget - state_bytes(graph, analysis.ties) - host_bytes(graph, steps), 1)


def total(footprints: Sequence[Footprint | None], state: int, host: int, host_constants: int) -> Memory | None:
    """The partitions share one arena. None if no tool gave a figure."""
    known = [each for each in footprints if each]
    if not known or len(known) < len(footprints):
        return None
    largest = max(known, key=lambda each: each.arena_bytes - each.resident_bytes)
    resident = sum(each.resident_bytes for each in known)
    arena = largest.arena_bytes - largest.resident_bytes + resident
    return Memory(
        sram_bytes=arena + state + host,
        arena_bytes=arena,
        state_bytes=state,
        host_bytes=host,
        external_bytes=max(each.external_bytes for each in known),
        flash_bytes=sum(each.flash_bytes for each in known) + host_constants + state,
        peak_layer=largest.peak_layer,
        resident_bytes=resident,
        stand_in=largest.stand_in,
    )


def planned(footprints: Sequence[Footprint], arena: int, state: int, flash: int, resident: int) -> Memory:
    """Of a split model, whose `arena` bytes hold every tensor and the state. `resident` bytes of it lie in SRAM too."""
    largest = max(footprints, key=lambda each: each.arena_bytes - each.resident_bytes, default=Footprint(0, 0, ""))
    own = min(largest.arena_bytes - largest.resident_bytes, arena - state)
    shares = {"arena_bytes": own + resident, "state_bytes": state, "host_bytes": arena - state - own}
    sram_is_a_cache = any(each.external_bytes for each in footprints)
    if sram_is_a_cache:
        shares = {"arena_bytes": largest.arena_bytes, "state_bytes": 0, "host_bytes": 0}
    return Memory(
        sram_bytes=sum(shares.values()),
        external_bytes=arena if sram_is_a_cache else 0,
        flash_bytes=flash,
        peak_layer=largest.peak_layer,
        resident_bytes=resident,
        stand_in=largest.stand_in,
        **shares,
    )


def covering(forms: Sequence[Memory]) -> Memory:
    """What serves for any of several forms of one model."""
    most = {name: max(getattr(form, name) for form in forms) for name in ("flash_bytes", "external_bytes")}
    return max(forms, key=lambda form: form.sram_bytes).model_copy(update=most)


def _cannot_be_checked(target: Target) -> TosacError:
    return TosacError(
        f"A budget cannot be checked, because nothing tells how much memory {target.name} needs here. "
        "That takes a delegated model, and an Ethos-U or Neutron target, or tflite-micro with tosac[micro] installed. "
        "Otherwise leave out the budgets, and a board's sram and flash."
    )


def unchecked_board_budgets(manifest: Manifest, target: Target, options: Options) -> list[str]:
    """A note if there are any. That is allowed only where the bundle holds nothing that the board could run."""
    board = options.board
    if manifest.memory or not board or not (board.sram or board.flash):
        return []
    if manifest.partitions and options.npu_compiler:
        raise _cannot_be_checked(target)
    return [f"No compiler gave a figure of memory, so the budgets of {board.name} were not checked."]


def check_budgets(memory: Memory | None, target: Target, options: Options) -> None:
    if memory is None:
        if options.own_budgets:
            raise _cannot_be_checked(target)
        return
    device = options.board.name if options.board else target.name
    stand_in = f" The figures are stand-ins: {memory.stand_in}." if memory.stand_in else ""
    if options.sram_budget and memory.sram_bytes > options.sram_budget:
        remedies = {
            "delegate the host operators": memory.host_bytes,
            "keep a shorter state": memory.state_bytes,
            "use int8 activations": options.activations != "int8",
            f"leave the weights in flash, {target.how_to_leave_weights_in_flash}": target.weights_in_sram,
            "use a smaller input, or fewer channels or an earlier stride at that layer": True,
        }
        raise TosacError(
            f"The model does not fit {kib(options.sram_budget)} of SRAM on {device}. "
            f"The least that was reached is {describe_sram(memory)}, "
            f"which is {memory.sram_bytes - options.sram_budget:,} bytes more. "
            f"To fit: {'; or '.join(remedy for remedy, helps in remedies.items() if helps)}.{stand_in}"
        )
    if options.flash_budget and memory.flash_bytes > options.flash_budget:
        could_narrow = options.weights != "int4" and DType.INT4 in target.weight_types
        narrower = 'weights="int4" (--weights int4), or ' if could_narrow else ""
        raise TosacError(
            f"The model does not fit {kib(options.flash_budget)} of flash on {device}: "
            f"it needs {kib(memory.flash_bytes)}. To fit: use {narrower}fewer weights.{stand_in}"
        )
