"""What it costs to compute both sides of each choice."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tosac.ir.model import Branch, Model
from tosac_schemas.manifest import Partition


def notes_on_branches(model: Model, partitions: Sequence[Partition]) -> Iterator[str]:
    branches = {name: node.branch for name, node in model.nodes.items() if node.branch and node.results}
    layers = [layer for each in partitions if each.estimate for layer in each.estimate.layers]
    costs = Counter[Branch]() if layers else Counter(branches.values())
    for layer in layers:
        if layer.node in branches:
            costs[branches[layer.node]] += layer.cycles
    for choice, source in dict.fromkeys(branch[:2] for branch in branches.values()):
        if_true, if_false = (costs[Branch(choice, source, side)] for side in (True, False))
        yield (
            f"torch.cond{f' at {source}' * bool(source)} computes both branches at every call: {if_true:,} "
            f"{'cycles' if layers else 'operators'} for the true one and {if_false:,} for the false one."
        )
