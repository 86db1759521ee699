"""The ExecuTorch-style interface: a partitioner that tags FX nodes, and `to_backend`."""

import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from tosac.api.compiled import Compiled
from tosac.api.compiling import compile_program
from tosac.compiler.analysis import analyze
from tosac.compiler.options import Options
from tosac.compiler.placement import host_ops
from tosac.frontend.models import export_model
from tosac.frontend.user_module import UserModule
from tosac.passes.partition import number_stages
from tosac.targets import get_target
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import HostOp


@dataclass(frozen=True)
class PartitionResult:
    tagged_exported_program: ExportedProgram
    partition_tags: dict[str, str]  # the target of each tag
    host_ops: tuple[HostOp, ...]


class Partitioner:
    """For a float or PT2E-quantized program. It takes the options of `tosac.compile`."""

    def __init__(self, target: str, **options: Any) -> None:
        self._target, self._options = get_target(target), Options.parse(options)
        self._target.check_options(self._options)

    def partition(self, program: ExportedProgram) -> PartitionResult:
        """Sets `node.meta["delegation_tag"]` on each node that the target takes.

        A program that writes through views is made functional first, and then that copy is the one tagged.
        """
        analysis = analyze(export_model(program), [self._target], None, self._options)
        tags = delegation_tags(analysis.program, analysis.imported.rejections, analysis.imported.constant_nodes)
        for node in analysis.program.graph.nodes:
            node.meta.pop("delegation_tag", None)
            if node in tags:
                node.meta["delegation_tag"] = tags[node]
        causes = tuple(host_ops(analysis.program, analysis.imported))
        return PartitionResult(analysis.program, dict.fromkeys(tags.values(), self._target.name), causes)


def to_backend(program: ExportedProgram, partitioner: Partitioner) -> Compiled:
    """Lowers what `partitioner` would tag. The result runs, with the other nodes in PyTorch."""
    if not isinstance(partitioner, Partitioner):
        raise TosacError(f"to_backend takes a tosac.Partitioner, not a {type(partitioner).__name__}.")
    exported = export_model(program)
    module = UserModule.of(program, exported)
    (compiled,) = compile_program(exported, [partitioner._target], None, partitioner._options, module)
    return compiled


def delegation_tags(program: ExportedProgram, rejected: Collection[str], constant: Collection[str]) -> dict[Node, str]:
    """A node that only computes a constant goes with its readers, if they are all in one partition."""
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    running = {node: None for node in calls if node.name not in constant}

    def on_host(node: Node) -> bool:
        return node.name in rejected or (node.target is operator.getitem and on_host(node.all_input_nodes[0]))

    def follows_readers(node: Node) -> bool:
        """In a quantized program, so that partitions meet at integer tensors."""
        return "dequantize" in str(node.target) or (is_quantized and "quantize" not in str(node.target))

    is_quantized = any("quantized_decomposed" in str(node.target) for node in running)
    stages = number_stages(
        list(running), lambda node: filter(running.__contains__, node.all_input_nodes), on_host, follows_readers
    )
    for node in reversed(calls):
        # An assertion has no readers, and goes with the tensor that it checks.
        theirs = {stages.get(other, 0) for other in node.users or node.all_input_nodes}
        if node not in running and node.name not in rejected and len(theirs) == 1:
            stages[node] = theirs.pop()
    numbers = {stage: index for index, stage in enumerate(sorted({stage for stage in stages.values() if stage % 2}))}
    return {node: f"tag{numbers[stages[node]]}" for node in calls if stages.get(node) in numbers}
