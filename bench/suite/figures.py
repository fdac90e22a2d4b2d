"""A measured figure beside its baseline and its target, and the tables that show them."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

COMPARISONS = {"<=": operator.le, ">=": operator.ge}


@dataclass(frozen=True)
class Target:
    comparison: str
    bound: float
    relative: bool  # the bound is on the ratio to the baseline

    def __str__(self) -> str:
        return f"{self.comparison} {self.bound:g}{'x' if self.relative else ''}"


def at_most(bound: float) -> Target:
    return Target("<=", bound, relative=False)


def at_most_times(bound: float) -> Target:
    return Target("<=", bound, relative=True)


def at_least_times(bound: float) -> Target:
    return Target(">=", bound, relative=True)


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    baseline: float | None = None
    target: Target | None = None

    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline if self.baseline else None

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        judged = self.ratio if self.target.relative else self.value
        if judged is None:
            return "no baseline"
        return "met" if COMPARISONS[self.target.comparison](judged, self.target.bound) else "MISSED"

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "ratio": self.ratio, "verdict": self.verdict}


def faster_by(name: str, ours_us: float, theirs_us: float | None, factor: float) -> Figure:
    """A speed-up, stated as calls a second so that the ratio reads as the factor."""
    return Figure(name, 1e6 / ours_us, "/s", theirs_us and 1e6 / theirs_us, at_least_times(factor))


def worst(name: str, figures: Iterable[Figure], target: Target) -> Figure:
    """The figure with the highest ratio, held to `target`."""
    found = max(figures, key=lambda figure: figure.ratio or 0)
    return Figure(f"{name} ({found.name})", found.value, found.unit, found.baseline, target)


def geometric_mean(name: str, figures: Sequence[Figure], target: Target) -> Figure:
    def mean(values: Sequence[float]) -> float:
        return math.exp(sum(map(math.log, values)) / len(values))

    baselines = [figure.baseline for figure in figures if figure.baseline]
    baseline = mean(baselines) if len(baselines) == len(figures) else None
    return Figure(name, mean([figure.value for figure in figures]), figures[0].unit, baseline, target)


def number_text(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table_text(figures: Sequence[Figure]) -> str:
    width = max(len(figure.name) for figure in figures)
    lines = [f"{'':{width}} {'ours':>9} {'':6} {'baseline':>9} {'ratio':>6}  target"]
    for figure in figures:
        line = (
            f"{figure.name:{width}} {number_text(figure.value):>9} {figure.unit:6} "
            f"{number_text(figure.baseline):>9} {number_text(figure.ratio):>6}  "
            f"{figure.target or ''!s:9} {figure.verdict}"
        )
        lines.append(line.rstrip())
    return "\n".join(lines)


def series_text(figures: Sequence[Figure], columns: int = 3) -> str:
    """Many figures in little room, each as ours/baseline=ratio."""
    cells = [
        f"{figure.name} {number_text(figure.value)}"
        + (f"/{number_text(figure.baseline)}={number_text(figure.ratio)}" if figure.baseline else "")
        for figure in figures
    ]
    width = max(map(len, cells)) + 2
    rows = [cells[start : start + columns] for start in range(0, len(cells), columns)]
    return "\n".join("  " + "".join(cell.ljust(width) for cell in row).rstrip() for row in rows)
