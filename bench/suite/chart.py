"""Draws latency against M, on logarithmic axes, from the suite's JSON."""

import math
from dataclasses import dataclass
from html import escape
from typing import Any

WIDTH, HEIGHT = 760, 420
LEFT, RIGHT, TOP, BOTTOM = 70, 735, 48, 368
Points = list[tuple[int, float]]

# Label, series, which of a figure's numbers, and a colour that the colour-blind can tell from the others.
LINES = [
    ("PyTorch in your own process", "NumPy against PyTorch", "baseline", "#999999"),
    ("cuBLASLt in your own process, pinned memory", "ring", "baseline", "#d55e00"),
    ("matmuld, rows through the socket", "payload", "value", "#56b4e9"),
    ("matmuld, shared-memory ring", "ring", "value", "#0b5cad"),
]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{more}>{escape(words)}</text>'


def grid(x: Axis, y: Axis) -> list[str]:
    parts = []
    for m in (4**power for power in range(16) if 4**power <= x.high):
        parts.append(f'<path d="M{x.place(m)} {TOP}V{BOTTOM}" stroke="#e6e6e6"/>')
        parts.append(text(x.place(m), BOTTOM + 18, f"{m:,}"))
    for us in (step * 10**power for power in range(9) for step in (1, 2, 5)):
        if y.low <= us <= y.high:
            parts.append(f'<path d="M{LEFT} {y.place(us)}H{RIGHT}" stroke="#e6e6e6"/>')
            parts.append(text(LEFT - 8, y.place(us) + 4, f"{us:,}", "end"))
    parts.append(text((LEFT + RIGHT) / 2, HEIGHT - 12, "rows in the request (M)"))
    parts.append(text(-(TOP + BOTTOM) / 2, 18, "median µs, host to host", more=' transform="rotate(-90)"'))
    return parts


def curve(x: Axis, y: Axis, points: Points, colour: str) -> list[str]:
    places = [(x.place(m), y.place(us)) for m, us in points]
    path = " ".join(f"{across},{down}" for across, down in places)
    dots = [f'<circle cx="{across}" cy="{down}" r="2.5" fill="{colour}"/>' for across, down in places]
    return [f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>', *dots]


def legend(row: int, label: str, colour: str) -> list[str]:
    y = TOP + 18 + 19 * row
    return [
        f'<path d="M{LEFT + 14} {y}h24" stroke="{colour}" stroke-width="3"/>',
        text(LEFT + 46, y + 4, label, "start"),
    ]


def points_of(results: dict[str, Any], series: str, key: str) -> Points:
    figures = results["series"].get(series, [])
    return [(int(figure["name"].removeprefix("M=")), figure[key]) for figure in figures if figure[key]]


def draw(results: dict[str, Any]) -> str | None:
    """None if the results hold no latencies by height."""
    lines = [
        (label, colour, points) for label, *source, colour in LINES if (points := points_of(results, *source))
    ]
    if not lines:
        return None
    heights, latencies = zip(*(point for *_, points in lines for point in points), strict=True)
    x = Axis(1, max(heights) * 1.1, LEFT, RIGHT)
    y = Axis(min(latencies) / 1.4, max(latencies) * 1.4, BOTTOM, TOP)
    n, k = results["reference"]
    title = f"One product with N={n}, K={k}, f16, on {results['device']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#222" role="img">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        text(LEFT, 28, title, "start", ' font-size="15" font-weight="bold"'),
        *grid(x, y),
    ]
    for row, (label, colour, points) in enumerate(lines):
        parts += curve(x, y, points, colour) + legend(row, label, colour)
    return "\n".join([*parts, "</svg>\n"])
