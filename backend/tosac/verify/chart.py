"""Cycles against SRAM for the candidates that Vela judged, as SVG."""

import html
from collections.abc import Sequence

from tosac.runtime.report import kib
from tosac_schemas.manifest import Candidate

_LEFT, _TOP, _WIDTH, _HEIGHT = 90, 12, 620, 220
_SLOWEST = 2  # times the chosen one's cycles. Slower ones would squeeze the rest into a line.


def chart(candidates: Sequence[Candidate]) -> str:
    chosen = next((each for each in candidates if each.chosen), candidates[0])
    shown = sorted(
        (each for each in candidates if each.cycles <= _SLOWEST * chosen.cycles), key=lambda each: each.chosen
    )
    widest = 1.05 * max(each.sram_bytes for each in shown) or 1
    low, high = 0.97 * min(each.cycles for each in shown), 1.03 * max(each.cycles for each in shown) + 1
    bottom, parts = _TOP + _HEIGHT, list[str]()
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = _LEFT + share * _WIDTH, bottom - share * _HEIGHT
        parts.append(f'<path d="M{_LEFT} {y}h{_WIDTH}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{low + share * (high - low):,.0f}</text>')
        parts.append(f'<text x="{x}" y="{bottom + 20}" text-anchor="middle">{kib(round(share * widest))}</text>')
    for each in shown:
        x, y = _LEFT + each.sram_bytes / widest * _WIDTH, bottom - (each.cycles - low) / (high - low) * _HEIGHT
        title = html.escape(f"{each.name}: {each.cycles:,} cycles, {kib(each.sram_bytes)}")
        style = 'class="npu" r="7"' if each.chosen else 'class="input" r="4.5"'
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" {style}><title>{title}</title></circle>')
    frame = f'viewBox="0 0 {_LEFT + _WIDTH + 50} {bottom + 30}"'
    return f'<svg class="chart" role="img" aria-label="Cycles against SRAM" {frame}>{"".join(parts)}</svg>'
