"""Finding the source nodes that are to blame when a partition fails after its trials have passed."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Graph, Origin

_FEWEST_TO_STALL = 2000  # operators. Vela's time grows with up to the cube of their number.


class LateRejection(Unsupported):
    """Nodes failed once they had their real scales, or went through the device's compiler."""

    def __init__(self, causes: Mapping[Origin, Unsupported]) -> None:
        origin, why = next(iter(causes.items()))
        super().__init__(f"{name_of_layer(origin)} cannot be delegated: {why.reason}.")
        self.rejections = {each.node: reason for each, reason in causes.items()}


def name_of_layer(origin: Origin) -> str:
    name = origin.module or origin.node or "A copy"
    return f"{name} ({origin.source})" if origin.source else name


def too_long_to_compile(partitions: Iterable[Graph]) -> LateRejection | None:
    """For the layer that was unrolled into most of the longest partition, if there is one."""
    ops = max((graph.ops for graph in partitions), key=len)
    node, count = Counter(op.origin.node for op in ops).most_common(1)[0]
    if not node or count < max(_FEWEST_TO_STALL, len(ops) / 2):
        return None
    origin = next(op.origin for op in ops if op.origin.node == node)
    reason = Unsupported(f"it takes {count:,} operators, and Vela did not finish on them", "raise Vela's timeout")
    return LateRejection({origin: reason})


def first_to_fail(graph: Graph, fails: Callable[[Graph], bool]) -> Origin:
    """By trying ever shorter beginnings of the graph, since a layer may fail only beside its neighbours."""
    count = len(graph.ops)
    length = bisect.bisect_left(range(count), True, min(1, count), key=lambda each: fails(beginning_of(graph, each)))
    nearest_first = (*reversed(graph.ops[:length]), *graph.ops[length:])
    return next((op.origin for op in nearest_first if op.origin.nodes), Origin())


def beginning_of(graph: Graph, length: int) -> Graph:
    """The first operators, with all that the rest would read from them as outputs."""
    head, tail = graph.ops[:length], graph.ops[length:]
    read, wanted = ({value for op in ops for value in op.inputs} for ops in (head, tail))
    outputs = (op.output for op in head if op.output in wanted or op.output in graph.outputs)
    return Graph(tuple(value for value in graph.inputs if value in read), head, tuple(outputs))
