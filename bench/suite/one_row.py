"""Sections on the single rows that people bring, each against the best trip in process on the same shape."""

from collections.abc import Iterator
from typing import Any

from suite.figures import Figure, at_most_times, geometric_mean, worst
from suite.scale import shape_text
from suite.session import REFERENCE, Session

SECONDS = 0.15
F32_HEIGHTS = {1: 0.75, 969: 1.15}


def shapes(session: Session) -> Iterator[Figure]:
    names = {shape_text(shape): shape for shape in session.scale.shapes}
    session.serve({name: {"random": name} for name in names})
    figures = session.series["one row"] = [
        Figure(
            name,
            session.bench(SECONDS, matrix=name, random_seed=0)[0]["p50_us"],
            "us",
            session.best_trips(shape, "f16", [f"trip:1:{SECONDS / 4}"])[0],
        )
        for name, shape in names.items()
    ]
    yield geometric_mean("one row on other shapes, mean", figures, at_most_times(0.75))
    yield worst("one row on other shapes, worst", figures, at_most_times(0.95))


def kinds(session: Session) -> Iterator[Figure]:
    reference, words = shape_text(session.scale.reference), session.scale.words
    session.serve(
        {
            "other": {"random": f"{reference}:1"},
            "unit": {"random": reference, "normalize": True},
            "words": {"random": shape_text(words)},
        }
    )
    cases: dict[str, dict[str, Any]] = {
        "one f32 row": {"dtype": "f32", "random_seed": 0},
        "one row on two matrices in turn": {"matrix": [REFERENCE, "other"]},
        "one normalised row": {"matrix": "unit"},
    }
    for name, flags in cases.items():
        (run,) = session.bench(SECONDS, **flags)
        yield Figure(name, run["p50_us"], "us", session.cublas_us(1), at_most_times(0.7))
    (run,) = session.bench(SECONDS, matrix="words", top_k=10, random_seed=0)
    (baseline,) = session.best_trips(words, "f16", [f"trip:1:{SECONDS / 4}"])
    yield Figure(f"top 10 of {shape_text(words)}", run["p50_us"], "us", baseline, at_most_times(1))


def f32(session: Session) -> Iterator[Figure]:
    bounds = {session.scale.reference: F32_HEIGHTS, session.scale.f32_large: {1: 0.95}}
    names = {shape: f"f32-{shape_text(shape)}" for shape in bounds}
    session.serve({name: {"random": shape_text(shape), "dtype": "f32"} for shape, name in names.items()})
    for shape, heights in bounds.items():
        baselines = session.best_trips(shape, "f32", [f"trip:{m}:{SECONDS / 4}" for m in heights])
        for (m, bound), baseline in zip(heights.items(), baselines, strict=True):
            (run,) = session.bench(SECONDS, matrix=names[shape], heights=m, random_seed=0)
            yield Figure(
                f"f32 {shape_text(shape)} M={m}", run["p50_us"], "us", baseline, at_most_times(bound)
            )
