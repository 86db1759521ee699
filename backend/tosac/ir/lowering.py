"""What the TOSA and TFLite lowerings have in common."""

from collections.abc import Callable

from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Op, Value
from tosac_schemas.registry import Registry

# A rule gets the builder, the mid operator (for its attributes and scales) and the operands as the dialect's values.
Rule = Callable[..., Value]
Limits = Callable[[Op], None]  # a device's own checks, which raise `Unsupported`
TABLE = "table"  # stands for any element-wise function of one quantized tensor


class Rules(Registry[tuple[str, bool], Rule]):
    """By kind of mid operator, and by whether its tensors are quantized."""

    def lowers(self, kinds: str, *, quantized: bool | None = None) -> Callable[[Rule], Rule]:
        """Register a rule for operators on quantized tensors, for those on plain ones or, by default, for both."""

        def register(rule: Rule) -> Rule:
            cases = (False, True) if quantized is None else (quantized,)
            self.add(((kind, case) for kind in kinds.split() for case in cases), rule)
            return rule

        return register


def first_of(*attempts: Callable[[], Value]) -> Value:
    """The first way that the target accepts. What a failed one emitted is dead, and is pruned later."""
    reasons = []
    for attempt in attempts:
        try:
            return attempt()
        except Unsupported as reason:
            reasons.append(reason)
    raise reasons[0]
