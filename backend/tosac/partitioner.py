"""The ExecuTorch-style interface: a partitioner that tags FX nodes, and `to_backend`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.export import ExportedProgram

from tosac.api.compiled import Compiled
from tosac.api.compiling import finish, warn
from tosac.api.surroundings import guarded
from tosac.compiler.driver import compile_model
from tosac.compiler.options import Options
from tosac.compiler.placement import Placer, forbid
from tosac.frontend.capture.control_flow import flattened
from tosac.frontend.capture.models import export_model
from tosac.frontend.capture.original import Original
from tosac.frontend.importing.importer import import_program
from tosac.frontend.importing.tags import delegation_tags
from tosac.ir.model import Model
from tosac.targets import get_target
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.manifest import HostOp

_TAG = "delegation_tag"
_ONLY_IN_COMPILE = ("calibration_method", "equalize", "metric", "min_metric", "min_sqnr_db", "pixel_input", "progress")
_UNTAGGED = Unsupported("the partitioner did not tag it", "tag it")


@dataclass(frozen=True)
class PartitionResult:
    tagged_exported_program: ExportedProgram
    partition_tags: dict[str, str]  # the target of each tag
    host_ops: tuple[HostOp, ...]


class Partitioner:
    """For a float or PT2E-quantized program. It takes `tosac.compile`'s options, and warns of any it ignores."""

    def __init__(self, target: str, **options: Any) -> None:
        given = Options.parse(options)
        usual = {name: getattr(Options, name) for name in _ONLY_IN_COMPILE}
        for name in (name for name, default in usual.items() if getattr(given, name) != default):
            warn(f"A partitioner ignores {name}=, because it neither calibrates nor adds layers. Use tosac.compile.")
        self._target, self._options = get_target(target, given.settings), replace(given, **usual)

    def partition(self, program: ExportedProgram) -> PartitionResult:
        """Sets `node.meta["delegation_tag"]` on each node that the target takes.

        A program that writes through views or has control flow is rewritten first, and that copy is the one tagged.
        """
        program = flattened(export_model(program))
        tags, host_ops = self._place(program, import_program(program))
        if self._options.fallback == "error":
            forbid(host_ops)
        _set_tags(program, tags)
        return PartitionResult(program, dict.fromkeys(tags.values(), self._target.name), host_ops)

    def _place(self, program: ExportedProgram, model: Model) -> tuple[dict[str, str], tuple[HostOp, ...]]:
        placement = Placer.of(model, [self._target], self._options, calibrated=False).place(model)
        tags = delegation_tags(program, model, placement.rejections)
        return {node.name: tag for node, tag in tags.items()}, placement.host_ops


@guarded()
def to_backend(program: ExportedProgram, partitioner: Partitioner) -> Compiled:
    """Lowers what `partitioner` tags, each tag as one partition. The result runs, with the other nodes in PyTorch."""
    if not isinstance(partitioner, Partitioner):
        raise TosacError(f"to_backend takes a tosac.Partitioner, not a {type(partitioner).__name__}.")
    original = Original.of(program, export_model(program), False, None, None)
    before = _tags_on(original.program)
    tagged = partitioner.partition(original.program).tagged_exported_program
    model, tags = import_program(tagged), _tags_on(tagged)
    _set_tags(original.program, before)
    usual, _ = partitioner._place(tagged, model)
    untagged = dict.fromkeys(usual.keys() - tags.keys(), _UNTAGGED)
    chosen = None if tags.items() <= usual.items() else tags  # Untagging a node may cut its partition in two.
    (build,) = compile_model(model, [partitioner._target], None, partitioner._options, untagged, chosen)
    for cause in (cause for cause in build.bundle.manifest.host_ops if cause.node in (chosen or ())):
        warn(f"{cause.node} is tagged, but stays on the host: {cause.reason}.")
    return finish(build, original)


def _tags_on(program: ExportedProgram) -> dict[str, str]:
    return {node.name: tag for node in program.graph.nodes if (tag := node.meta.get(_TAG)) is not None}


def _set_tags(program: ExportedProgram, tags: Mapping[str, str]) -> None:
    for node in program.graph.nodes:
        node.meta.pop(_TAG, None)
        if node.name in tags:
            node.meta[_TAG] = tags[node.name]
