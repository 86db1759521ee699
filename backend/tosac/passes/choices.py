"""Choices as data. A rewrite is a function that yields equivalent candidates, or `require`s what it lacks."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, ParamSpec, TypeVar

from tosac.passes.running import dump
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Op

Made = TypeVar("Made")
Site = ParamSpec("Site")


class RewriteCandidate(NamedTuple, Generic[Made]):
    name: str
    make: Callable[[], Made]
    cost: float = 0.0


def choose(
    op: Op, rewrite: Callable[Site, Iterator[RewriteCandidate[Made]]], *args: Site.args, **kwargs: Site.kwargs
) -> Made | None:
    """Makes the cheapest candidate, or the first of several as cheap. None if the rewrite declines."""
    subject = f"{rewrite.__name__} at {op.origin.node}"
    try:
        candidates = sorted(rewrite(*args, **kwargs), key=lambda each: each.cost)
    except Unsupported as reason:
        dump(f"{subject} declines: {reason}.")
        return None
    dump(f"{subject} takes the first of:", *(f"  {each.name}, at a cost of {each.cost:.0f}" for each in candidates))
    return candidates[0].make()
