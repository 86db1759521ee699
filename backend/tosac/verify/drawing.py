"""The graph as an SVG strip beside a table: a dot for each row, and a line for each tensor between rows."""

from collections.abc import Sequence

ROW_HEIGHT = 28
_LANE_WIDTH, _MOST_LANES = 9, 24


def draw(reads: Sequence[Sequence[int]], places: Sequence[str]) -> str:
    """`reads` holds the rows that each row reads, and `places` its class, or "" for no dot."""
    readers: dict[int, list[int]] = {}
    for row, sources in enumerate(reads):
        for source in sources:
            readers.setdefault(source, []).append(row)

    def middle(row: int) -> int:
        return row * ROW_HEIGHT + ROW_HEIGHT // 2

    free_from: list[int] = []  # for each lane, the row at which its last line ends
    lines, half = [], ROW_HEIGHT // 2
    for source, rows in sorted(readers.items()):
        far = [row for row in rows if row != source + 1]
        if len(far) < len(rows):
            lines.append(f"M0 {middle(source)}v{ROW_HEIGHT}")
        if far:
            lane = next((lane for lane, row in enumerate(free_from) if row <= source), len(free_from))
            free_from[lane : lane + 1] = [max(far)]
            x = -_LANE_WIDTH * (1 + lane % _MOST_LANES) - 3
            lines += [f"M0 {middle(source)}q{x} 0 {x} {half}V{middle(row) - half}q0 {half} {-x} {half}" for row in far]
    dots = [f'<circle class="{place}" cy="{middle(row)}" r="5.5"/>' for row, place in enumerate(places) if place]
    width, height = _LANE_WIDTH * min(len(free_from), _MOST_LANES) + 26, ROW_HEIGHT * len(reads)
    frame = f'width="{width}" height="{height}" viewBox="{12 - width} 0 {width} {height}"'
    return f'<svg role="img" aria-label="Graph" {frame}><path d="{"".join(lines)}"/>{"".join(dots)}</svg>'
