"""Running passes in order, with one hook between them for whoever debugs the compiler.

TOSAC_CHECK=1 checks the graph after each pass. TOSAC_DUMP=FILE appends it to that file, with each rewrite's choices.
"""

import os
from collections.abc import Callable
from pathlib import Path

from tosac.ir.check import check
from tosac_schemas.graph import Graph

Pass = Callable[[Graph], Graph]


def run_passes(graph: Graph, *passes: Pass) -> Graph:
    for each in passes:
        graph = after_pass(getattr(each, "func", each).__name__, each(graph))
    return graph


def after_pass(name: str, graph: Graph) -> Graph:
    dump(f"After {name}:", graph)
    if os.environ.get("TOSAC_CHECK"):
        check(graph)
    return graph


def dump(*lines: object) -> None:
    if path := os.environ.get("TOSAC_DUMP"):
        with Path(path).open("a", encoding="utf-8") as file:
            print(*lines, "", sep="\n", file=file)
