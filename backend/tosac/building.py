"""From a quantized graph to a bundle whose command streams are known to be right."""

from tosac.firmware import memory
from tosac.packaging import package
from tosac.pipeline import Analysis, Part, lower
from tosac.quantize.scales import Quantized
from tosac.runtime.bundle import Bundle
from tosac.targets.base import Target
from tosac.verify.miscompiles import Miscompile, find_miscompile
from tosac.verify.selfcheck import sample_at_hand
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.graph import Op

MOST_MISCOMPILES = 16  # Each costs a dozen runs of Vela, and so many mean that the cause is not in any one layer.
WHEN_STUCK = "Try another memory mode or NPU, or another version of ethos-u-vela."


class Miscompiled(TosacError):
    """No lowering of a layer gave a right command stream."""

    def __init__(self, fault: Miscompile) -> None:
        super().__init__(f"Vela miscompiles {_name(fault)}: its command stream {fault.symptom}. {WHEN_STUCK}")
        self.node = fault.node
        self.reason = Unsupported(
            f"Vela miscompiles it: the command stream {fault.symptom}", "try another version of ethos-u-vela"
        )


def build(analysis: Analysis, quantized: Quantized, target: Target) -> tuple[Bundle, list[Op | Part]]:
    """Raises `Miscompiled` rather than return a wrong stream."""
    options, mended = analysis.options, dict[str, Miscompile]()
    while True:
        wary = target.wary_of(frozenset(mended))
        steps = lower(quantized.graph, wary, options, analysis.ties)
        bundle = package(analysis, quantized, steps, wary)
        reserved = memory.state_bytes(quantized.graph, analysis.ties) + memory.host_bytes(quantized.graph, steps)
        parts, as_built = [step for step in steps if isinstance(step, Part)], memory.leaving_room(options, reserved)
        fault = find_miscompile(bundle, parts, wary, as_built, sample_at_hand(analysis)) if options.check else None
        if fault is None:
            notes = (
                f"Vela miscompiled {_name(each)}, so it is kept apart from its neighbours." for each in mended.values()
            )
            return bundle.with_fields(notes=(*bundle.manifest.notes, *notes)), steps
        if fault.node in mended or len(mended) == MOST_MISCOMPILES:
            raise Miscompiled(fault)
        mended[fault.node] = fault


def _name(fault: Miscompile) -> str:
    name, source = fault.origin.module or fault.node or "a copy", fault.origin.source
    return f"{name} ({source})" if source else name
