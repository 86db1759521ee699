"""One fixed graph from a program with branches, loops and regions such as `no_grad`."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from tosac.frontend.capture.graph_copy import GraphCopy, is_static
from tosac.frontend.capture.program import functional, origin_of, source_of
from tosac.ir.model import Branch
from tosac_schemas.errors import TosacError

BRANCH = "tosac_branch"  # in a node's metadata
_aten = torch.ops.aten
_MOST_STEPS = 4096
_TAKES_INDICES = re.compile(r"index|gather|scatter|embedding|take|put|one_hot|unpool|nll_loss|cross_entropy")
_DIVIDES = re.compile(r"div|remainder|fmod")
_MAY_RAISE = re.compile(r"linalg_(?!vector_norm)|cholesky|inverse|_assert_async")


def flattened(program: ExportedProgram) -> ExportedProgram:
    """`functional`, with no control flow, and with every size fixed that can be. The program itself if it is so."""
    if _has_regions(program):
        program = _Regions(program).run()
    program = functional(program)
    has_open_sizes = not all(is_static(node.meta.get("val")) for node in program.graph.nodes)
    return _Unrolling(program).run() if has_open_sizes or _has_regions(program) else program


def _has_regions(program: ExportedProgram) -> bool:
    return any(isinstance(node.target, HigherOrderOperator) for node in program.graph.nodes)


class _Regions(GraphCopy):
    """PyTorch would remove these too, but with them the source lines of all that they hold."""

    def copy(self, node: Node, args: Any, kwargs: Any, meta: dict[str, Any]) -> Any:
        match getattr(node.target, "__name__", ""), args:
            case ("wrap_with_set_grad_enabled", (_, region, *operands)) | (
                "wrap_with_autocast",
                (_, _, False, _, region, *operands),
            ):
                self.has_changed = True
                return self.inline(region, operands, meta)
        return super().copy(node, args, kwargs, meta)

    def _example_of(self, node: Node) -> Any:
        """No constant can be trusted while the program still writes in place."""
        return node.meta["val"]


class _Unrolling(GraphCopy):
    def copy(self, node: Node, args: Any, kwargs: Any, meta: dict[str, Any]) -> Any:
        name = node.target.name() if isinstance(node.target, HigherOrderOperator) else ""
        handlers: dict[str, Any] = {
            "cond": self._cond,
            "while_loop": self._while,
            "scan": self._scan,
            "map_impl": self._map,
            "associative_scan": self._associative_scan,
        }
        if name not in handlers:
            return super().copy(node, args, kwargs, meta)
        self.has_changed = True
        return handlers[name]({key: value for key, value in meta.items() if key != "val"}, *args)

    def _cond(self, meta: dict[str, Any], test: Any, yes: GraphModule, no: GraphModule, operands: Any) -> list[Any]:
        if self.is_known(test):
            return tree_leaves(self.inline(yes if self.value_of(test) else no, operands, meta))
        first = len(self.graph.nodes)
        sides = [
            tree_leaves(self.inline(region, operands, meta | {BRANCH: Branch(first, source_of(meta), is_taken)}))
            for region, is_taken in ((yes, True), (no, False))
        ]
        reasons = [self._hazard(node) for node in list(self.graph.nodes)[first:] if not self.is_known(node)]
        examples = [[y.meta["val"] if isinstance(y, Node) else y for y in side] for side in ([test], *sides)]
        if not all(isinstance(y, torch.Tensor) for y in tree_leaves(examples)):
            reasons.append("its test or a result is a Python number")
        elif [y.shape for y in examples[1]] != [y.shape for y in examples[2]]:
            reasons.append("their results differ in shape")
        for reason in filter(None, reasons):
            raise _refusal(meta, f"torch.cond needs both its branches computed, and {reason}", "Use torch.where")
        scalar = self.call(_aten.reshape.default, (test, []), {}, meta)
        chosen = self.call(_aten.to.dtype, (scalar, torch.bool), {}, meta)
        return [self.call(_aten.where.self, (chosen, *pair), {}, meta) for pair in zip(*sides, strict=True)]

    def _hazard(self, node: Node) -> str | None:
        """Why a call might fail on the inputs that its branch was meant to be spared."""
        op, variables = node.target, [source for source in node.all_input_nodes if not self.is_known(source)]
        if not isinstance(op, OpOverload):
            return None
        integers = [x for x in variables if getattr(x.meta["val"], "dtype", None) in (torch.int32, torch.int64)]
        divides_integers = len(node.args) > 1 and node.args[1] in integers and not _is_real(node)
        what = f"{op}{f' ({origin_of(node).source})' * bool(origin_of(node).source)}"
        if _TAKES_INDICES.search(op._opname) and any(x is not node.args[0] for x in integers):
            return f"{what} might then read an index that is out of range"
        if (
            op._opname == "one_hot"
            or (_DIVIDES.search(op._opname) and divides_integers)
            or _MAY_RAISE.match(op._opname)
        ):
            return f"{what} might then fail"
        if op.namespace not in ("aten", "prims", "quantized_decomposed") or not is_static(node.meta["val"]):
            return f"{what} may not be safe to run then"
        return None

    def _while(self, meta: dict[str, Any], test: GraphModule, body: GraphModule, carried: Any, others: Any) -> Any:
        for _ in range(_MOST_STEPS + 1):
            (goes_on,) = tree_leaves(self.inline(test, (*carried, *others), meta))
            if not self.is_known(goes_on):
                raise _refusal(meta, "the number of steps of torch.while_loop depends on the data", "Count them")
            if not self.value_of(goes_on):
                return carried
            carried = tree_leaves(self.inline(body, (*carried, *others), meta))
        raise _refusal(meta, f"torch.while_loop takes more than {_MOST_STEPS} steps", "Take fewer")

    def _steps(self, meta: dict[str, Any], sequences: Sequence[Node]) -> list[list[Node]]:
        count = sequences[0].meta["val"].shape[0]
        if not isinstance(count, int) or not 0 < count <= _MOST_STEPS:
            raise _refusal(meta, f"a loop has {count} steps", f"Give it a fixed number, up to {_MOST_STEPS}")
        return [[self.call(_aten.select.int, (x, 0, step), {}, meta) for x in sequences] for step in range(count)]

    def _stacked(self, meta: dict[str, Any], rows: Sequence[Sequence[Node]]) -> list[Node]:
        return [self.call(_aten.stack.default, (list(column),), {}, meta) for column in zip(*rows, strict=True)]

    def _scan(self, meta: dict[str, Any], body: GraphModule, carried: Any, sequences: Any, others: Any) -> list[Node]:
        rows = []
        for items in self._steps(meta, sequences):
            results = tree_leaves(self.inline(body, (*carried, *items, *others), meta))
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        return [*carried, *self._stacked(meta, rows)]

    def _map(self, meta: dict[str, Any], body: GraphModule, sequences: Any, others: Any) -> list[Node]:
        return self._scan(meta, body, (), sequences, others)

    def _associative_scan(self, meta: dict[str, Any], body: GraphModule, sequences: Any, others: Any) -> list[Node]:
        first, *later = self._steps(meta, sequences)
        rows = [first]
        for items in later:
            rows.append(tree_leaves(self.inline(body, (*rows[-1], *items, *others), meta)))
        return self._stacked(meta, rows)


def _is_real(node: Node) -> bool:
    return bool(tree_leaves(node.meta["val"])[0].is_floating_point())


def _refusal(meta: dict[str, Any], reason: str, remedy: str) -> TosacError:
    where = f" at {source_of(meta)}" * bool(source_of(meta))
    return TosacError(
        f"The model's control flow{where} cannot be compiled: {reason}. An NPU runs one fixed graph. "
        f"{remedy}, or move that step out of the model."
    )
