"""Sections on arithmetic alone, with no daemon: the GPU's against cuBLASLt, the CPU's against OpenBLAS."""

import random
from collections.abc import Iterator, Sequence

from suite.figures import Figure, at_most_times, faster_by, geometric_mean, worst
from suite.programs import Skipped, built, listed
from suite.scale import Shape, shape_text
from suite.session import Run, Session

OTHER_SHAPES = [
    (128, 2048),
    (5120, 2048),
    (256, 7168),
    (6144, 4096),
    (4096, 4096),
    (28672, 4096),
    (4096, 14336),
]
OTHER_HEIGHTS = [1, 16, 64, 1024]
FEW_ROWS = 64
OPENBLAS_FACTORS = {1: 1.0, 256: 0.6}


def kernel_times(session: Session, shapes: Sequence[Shape], heights: list[int], cold: bool) -> dict[str, Run]:
    if not session.on_gpu:
        raise Skipped("needs a GPU")
    command = [
        built("kernel_time"),
        "--shapes",
        listed([*map(shape_text, shapes)]),
        "--heights",
        listed(heights),
    ]
    runs = session.run([*command, *(["--cold"] if cold else [])])
    names = [f"{shape_text(shape)} " * (len(shapes) > 1) + f"M={m}" for shape in shapes for m in heights]
    return dict(zip(names, runs, strict=True))


def medians(runs: dict[str, Run]) -> dict[str, Figure]:
    return {name: Figure(name, run["ours_us"], "us", run["cublaslt_us"]) for name, run in runs.items()}


def reference_shape(session: Session, cold: bool) -> Iterator[Figure]:
    """The random heights are drawn evenly on a log scale, as the workload's roughly are."""
    name = "kernels, cold" if cold else "kernels, warm"
    heights = list(session.scale.heights)
    drawn: list[int] = []
    while len(drawn) < 5:
        if (m := round(heights[-1] ** random.random())) not in heights + drawn:
            drawn.append(m)
    runs = kernel_times(session, [session.scale.reference], heights + drawn, cold)
    figures = medians(runs)
    session.series[name] = list(figures.values())
    if not cold:
        yield worst(f"{name}, worst", [figures[f"M={m}"] for m in heights], at_most_times(1.2))
    passes = [figures[height] for height, run in runs.items() if run["is_one_pass"]]
    yield worst(f"{name}, of one pass", passes, at_most_times(1.03))
    yield worst(f"{name}, with 5 random", figures.values(), at_most_times(1.03))
    bests = [
        Figure(height, run["ours_best_us"], "us", run["cublaslt_best_us"]) for height, run in runs.items()
    ]
    yield worst(f"{name}, by best rounds", bests, at_most_times(1.03))
    few = [figures[f"M={m}"] for m in heights if m <= FEW_ROWS]
    yield geometric_mean(f"{name}, mean to M={FEW_ROWS}", few, at_most_times(0.95))


def warm(session: Session) -> Iterator[Figure]:
    return reference_shape(session, cold=False)


def cold(session: Session) -> Iterator[Figure]:
    return reference_shape(session, cold=True)


def shapes(session: Session) -> Iterator[Figure]:
    for name, is_cold in [("other shapes, warm", False), ("other shapes, cold", True)]:
        figures = session.series[name] = list(
            medians(kernel_times(session, OTHER_SHAPES, OTHER_HEIGHTS, is_cold)).values()
        )
        yield geometric_mean(f"{name}, mean", figures, at_most_times(1.05))


def cpu(session: Session) -> Iterator[Figure]:
    if not built("cpu_peer").exists():
        raise Skipped("this build has no cpu_peer, which needs OpenBLAS")
    for run in session.run([built("cpu_peer")])["runs"]:
        m = run["m"]
        if m in OPENBLAS_FACTORS:
            yield faster_by(f"CPU M={m} vs OpenBLAS", run["ours_us"], run["openblas_us"], OPENBLAS_FACTORS[m])
