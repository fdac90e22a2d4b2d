"""Sections on what follows the product: epilogues, and top-k over large tables."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from suite import gpu
from suite.figures import Figure, at_most_times, faster_by
from suite.programs import listed, script
from suite.scale import Shape, shape_text
from suite.session import Session

TOP_K = 10
BLOCK_ROWS = 16384


def epilogue(session: Session) -> Iterator[Figure]:
    bias = session.daemon.folder / "bias.npy"
    np.save(bias, np.random.default_rng().standard_normal(session.scale.reference[0], np.float32))
    layer = {
        "random": shape_text(session.scale.reference),
        "vectors": {"bias": {"file": str(bias)}},
        "epilogue": "gelu_tanh(x + bias)",
    }
    yield Figure("load with bias and GELU", session.serve({"layer": layer}), "s")
    heights = session.scale.epilogue_heights
    bare = session.bench(0.15, heights=listed(heights))
    finished = session.bench(0.15, heights=listed(heights), matrix="layer")
    for m, ours, plain in zip(heights, finished, bare, strict=True):
        yield Figure(
            f"bias and GELU M={m} vs bare", ours["p50_us"], "us", plain["p50_us"], at_most_times(1.1)
        )


def top_k(session: Session) -> Iterator[Figure]:
    scale = session.scale
    factors = {
        (scale.vocabulary, 1): 2,
        (scale.table, 1): 1.1,
        (scale.table, 64): 1.7,
        (scale.table, 256): 2.5,
    }
    shapes = {shape: [m for other, m in factors if other == shape] for shape, _ in factors}
    session.serve({shape_text(shape): {"random": shape_text(shape)} for shape in shapes})
    ours = [
        run["p50_us"]
        for shape, heights in shapes.items()
        for run in session.bench(
            0.2, matrix=shape_text(shape), heights=listed(heights), top_k=TOP_K, random_seed=0
        )
    ]
    theirs: list[float | None] = [None] * len(ours)
    if session.on_gpu:
        jobs = [f"{shape_text(shape)}x{m}" for shape, m in factors]
        theirs = [
            run["p50_us"] for run in session.run([*script("torch_top_k_peer.py"), *jobs, "--top-k", TOP_K])
        ]
    series = session.series["top 10 against PyTorch"] = []
    for ((shape, m), factor), ours_us, theirs_us in zip(factors.items(), ours, theirs, strict=True):
        series.append(Figure(f"{shape_text(shape)} M={m}", ours_us, "us", theirs_us))
        yield faster_by(f"top 10 of {shape_text(shape)} M={m} vs PyTorch", ours_us, theirs_us, factor)


def write_table(path: Path, shape: Shape) -> None:
    """Rows that all differ, made quickly: each block is the first one with its columns rotated."""
    n, k = shape
    block = np.random.default_rng().standard_normal((min(n, BLOCK_ROWS), k), np.float32).astype("<f2")
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": shape})
        for turn, first in enumerate(range(0, n, BLOCK_ROWS)):
            file.write(np.roll(block[: n - first], turn, axis=1).data)


def search(session: Session) -> Iterator[Figure]:
    shape, clients = session.scale.search, session.scale.search_clients
    session.serve({})
    file = session.daemon.folder / "search.npy"
    write_table(file, shape)
    matrices = {"search": {"file": str(file)}}
    session.serve(matrices)
    (run,) = session.bench(1, matrix="search", clients=clients, top_k=TOP_K)
    yield Figure(f"top 10 of {shape_text(shape)}, {clients} clients", run["requests_per_s"], "req/s")
    yield Figure("  their p99", run["p99_us"], "us")
    file.touch()
    watch = gpu.memory_samples() if session.on_gpu else contextlib.nullcontext[list[float]]([])
    with watch as samples, session.traffic(matrix="search", clients=clients, top_k=TOP_K) as meanwhile:
        reload_s = session.serve(matrices)
    file.unlink()
    yield Figure("  reload under their traffic", reload_s, "s")
    yield Figure("  their p99 meanwhile", meanwhile["p99_us"], "us")
    if samples:
        yield Figure("  peak GPU memory", max(samples), "MiB")


def huge(session: Session) -> Iterator[Figure]:
    shape = shape_text(session.scale.huge)
    yield Figure(f"generate and load {shape}", session.serve({"huge": {"random": shape}}), "s")
    # Not timed: it has values of whole rows, as far as the last column, checked against float64.
    session.bench(0.01, matrix="huge", heights=1, random_seed=0)
    runs = session.bench(0.2, matrix="huge", heights="1,64", top_k=TOP_K, random_seed=0)
    for run in runs:
        yield Figure(f"top 10 of {shape} M={run['heights'][0]}", run["p50_us"], "us")
    session.serve({})
