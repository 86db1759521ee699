"""A TOSA graph as Vela sees it: without its reshapes, and with rescales fused into their neighbours."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from tosac_schemas.graph import DType, Graph, Op, Value

VANISHING = frozenset({"RESHAPE", "IDENTITY"})
FOLDING = VANISHING | {"RESCALE", "CAST"}  # These can become part of a neighbour, and bring a slice along.
CONVOLUTIONS = frozenset({"CONV2D", "DEPTHWISE_CONV2D"})
MOST_PADDING = 127  # The registers for the top and the left have seven bits, and Vela drops the rest.
_SUMS = frozenset({"ADD", "SUB"})
_ORDERINGS = frozenset({"MAXIMUM", "MINIMUM", "EQUAL", "GREATER", "GREATER_EQUAL"})
_U55_SUMMAND_GAINS = {DType.INT8: 2**19, DType.INT16: 2**14}


def gain(rescale: Op) -> float:
    return float(np.ldexp(rescale.inputs[1].data.astype(float), -rescale.inputs[2].data.astype(int)).max())


class VelaView:
    def __init__(self, graph: Graph, is_u85: bool) -> None:
        self.producers, self.readers, self.is_u85 = graph.producers(), graph.readers(), is_u85

    def source(self, x: Value, through: Collection[str] = VANISHING) -> Op | None:
        op = self.producers.get(x)
        while op and op.kind in through:
            op = self.producers.get(op.inputs[0])
        return op

    def users(self, x: Value) -> Iterator[Op | None]:
        for op in self.readers[x]:
            yield from self.users(op.output) if op and op.kind in VANISHING else (op,)

    def comes_from(self, x: Value, kinds: Collection[str], through: Collection[str] = VANISHING) -> bool:
        source = self.source(x, through)
        return source is not None and source.kind in kinds

    def only_reader(self, x: Value) -> Op | None:
        return self.readers[x][0] if len(self.readers[x]) == 1 else None

    def takes_narrow_operands(self, op: Op | None) -> bool:
        """Whether the rescales that widen both operands of `op` are sure to fuse into it."""
        if op is None or op.kind not in (*_SUMS, *_ORDERINGS, "MUL"):
            return False
        producers = [self.producers.get(x) for x in op.inputs[:2] if self.only_reader(x)]
        rescales = [each for each in producers if each and each.kind == "RESCALE"]
        dtypes = [rescale.inputs[0].dtype for rescale in rescales]
        if dtypes not in ([DType.INT8] * 2, [DType.INT16] * 2):
            return False
        least, greatest = sorted(map(gain, rescales))
        if least == greatest == 1 or (self.is_u85 and op.kind != "MUL"):
            return True
        return op.kind in _SUMS and math.isclose(greatest, _U55_SUMMAND_GAINS[dtypes[0]])
