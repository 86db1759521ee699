"""docs/performance.svg: bars for the cycles on each target, and dots for the compile times."""

import math
from collections.abc import Iterator

from benchmarks.results import TARGETS, Results

COLOURS = {"tosac": "#0072b2", "ExecuTorch": "#e69f00", "litert-torch": "#8c8c8c"}
LABELS, PANEL, GAP = 125, 230, 45
TOP, ROW, BAR = 84, 42, 11
LONGEST_BAR = 2.0  # a longer one is cut short, and only its label tells its length


def text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" style="{style}">{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def frame(left: float, rows: int, title: str, subtitle: str, ticks: dict[str, float]) -> Iterator[str]:
    yield text(left, TOP - 28, title, style="font-weight:bold")
    yield text(left, TOP - 12, subtitle, style="fill:#666")
    for label, share in ticks.items():
        yield box(left + share * PANEL, TOP, 1, rows * ROW, "#ddd")
        yield text(left + share * PANEL, TOP + rows * ROW + 15, label, "middle", "fill:#666")


def cycles_panel(results: Results, target: str, left: float) -> Iterator[str]:
    models = results.runs[target]
    ticks = {f"{share * LONGEST_BAR:g}": share for share in (0, 0.5, 1)}
    yield from frame(left, len(models), f"Cycles on {target}", "Vela's estimate; the better baseline is 1", ticks)
    for row, runs in enumerate(models.values()):
        cycles = {tool: run["cycles"] for tool, run in runs.items() if "cycles" in run}
        unit = min((count for tool, count in cycles.items() if tool != "tosac"), default=cycles.get("tosac"))
        for place, (tool, run) in enumerate(runs.items()):
            y, length, label = TOP + row * ROW + 4 + place * BAR, 0.0, "failed"
            if tool in cycles:
                ratio = cycles[tool] / unit
                length, label = PANEL * min(ratio / LONGEST_BAR, 1), f"{ratio:.2f}{' †' if run['cpu_ops'] else ''}"
            yield box(left, y, length, BAR - 1, COLOURS[tool])
            yield text(left + length + 4, y + 9, label, style="font-size:10px")


def time_panel(results: Results, target: str, left: float) -> Iterator[str]:
    models = results.runs[target]
    powers = {
        (row, tool): math.log10(run["seconds"])
        for row, runs in enumerate(models.values())
        for tool, run in runs.items()
        if "seconds" in run
    }
    low, high = math.floor(min(powers.values(), default=0)), math.floor(max(powers.values(), default=0)) + 1
    ticks = {f"{10**power:g}": (power - low) / (high - low) for power in range(low, high + 1)}
    yield from frame(left, len(models), f"Compile time for {target}", "CPU seconds, on a log scale", ticks)
    for (row, tool), power in powers.items():
        x, y = left + PANEL * (power - low) / (high - low), TOP + row * ROW + 9 + results.tools.index(tool) * BAR
        yield f'<circle cx="{x:.1f}" cy="{y}" r="4.5" fill="{COLOURS[tool]}"/>'
        yield text(x + 8, y + 3.5, f"{10**power:.{2 if power < 0 else 1}f}", style="font-size:10px")


def draw(results: Results) -> str:
    models = list(results.runs[TARGETS[0]])
    lefts = [LABELS + index * (PANEL + GAP) for index in range(len(TARGETS) + 1)]
    width, height = lefts[-1] + PANEL + GAP, TOP + len(models) * ROW + 28
    parts = [box(0, 0, width, height, "white")]  # so that it reads on a dark page
    for index, tool in enumerate(results.tools):
        parts += [box(LABELS + 110 * index, 14, 12, 12, COLOURS[tool]), text(LABELS + 110 * index + 17, 24, tool)]
    note = "Less is better."
    if any(run.get("cpu_ops") for each in results.runs.values() for runs in each.values() for run in runs.values()):
        note += " † leaves operators on the CPU, which are not counted."
    parts.append(text(width - GAP, 24, note, "end", "fill:#666"))
    parts += [text(LABELS - 8, TOP + (row + 0.6) * ROW, model, "end") for row, model in enumerate(models)]
    for target, left in zip(TARGETS, lefts, strict=False):
        parts += cycles_panel(results, target, left)
    parts += time_panel(results, TARGETS[0], lefts[-1])
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#222">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
