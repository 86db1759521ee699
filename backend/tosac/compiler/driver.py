"""From a quantized graph to a bundle whose command streams are known to be right."""

from tosac.compiler import memory
from tosac.compiler.analysis import Analysis, Part, lower
from tosac.compiler.miscompiles import Miscompile, find_miscompile
from tosac.compiler.packaging import package
from tosac.ir.kinds import Kind
from tosac.quantize.scales import Quantized
from tosac.runtime.bundle import Bundle
from tosac.targets.base import Target
from tosac.verify.selfcheck import sample_at_hand
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.graph import Op, Origin

MOST_RETRIES = 16  # Each can cost a dozen runs of Vela, and so many mean that the cause is not in any one layer.


class LayerRejected(TosacError):
    """A layer passed every trial, and failed once it had its real scales or went through Vela."""

    def __init__(self, origin: Origin, reason: Unsupported) -> None:
        advice = f" To fix: {reason.advice}." * bool(reason.advice)
        super().__init__(f"{_name(origin)} cannot be delegated: {reason.reason}.{advice}")
        self.node, self.reason = next(iter(origin.nodes), ""), reason


def build(analysis: Analysis, quantized: Quantized, target: Target) -> tuple[Bundle, list[Op | Part]]:
    """Raises `LayerRejected` rather than return a wrong stream."""
    options, graph, mended = analysis.options, quantized.graph, dict[str, Miscompile]()
    while True:
        wary = target.wary_of(frozenset(mended))
        steps = _lower(analysis, quantized, wary)
        bundle = package(analysis, quantized, steps, wary)
        if not options.check:
            return bundle, steps
        reserved = memory.state_bytes(graph, analysis.ties) + memory.host_bytes(graph, steps)
        parts, as_built = [step for step in steps if isinstance(step, Part)], memory.leaving_room(options, reserved)
        fault = find_miscompile(bundle, parts, wary, as_built, sample_at_hand(analysis))
        if fault is None:
            names = (_name(each.origin) for each in mended.values())
            notes = (f"Vela miscompiled {name}, so it is kept apart from its neighbours." for name in names)
            return bundle.with_fields(notes=(*bundle.manifest.notes, *notes)), steps
        if fault.node in mended or len(mended) == MOST_RETRIES:
            advice = "try another memory mode or NPU, or another version of ethos-u-vela"
            reason = Unsupported(f"Vela miscompiles it, and the command stream {fault.symptom}", advice)
            raise LayerRejected(fault.origin, reason)
        mended[fault.node] = fault


def _lower(analysis: Analysis, quantized: Quantized, target: Target) -> list[Op | Part]:
    try:
        return lower(quantized.graph, target, analysis.options, analysis.ties)
    except Unsupported:
        for op in quantized.graph.ops:
            if op.kind != Kind.HOST and (reason := target.trial(op)):
                raise LayerRejected(op.origin, reason) from None
        raise


def _name(origin: Origin) -> str:
    name = origin.module or next(iter(origin.nodes), "A copy")
    return f"{name} ({origin.source})" if origin.source else name
