"""Sections on searching tables, at the backend and with no daemon, against other libraries' exact search."""

import importlib.util
import json
import os
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from suite.figures import Figure, at_most, at_most_times, faster_by, worst
from suite.programs import BenchError, Skipped, built, output_of, script, started
from suite.scale import Shape
from suite.session import Run, Session

ONE = "1,10"
MANY = "64,10"
SPEEDUPS = {ONE: 2.7, MANY: 3.5, "256,10": 4, "2048,10": 2.5, "1,1000": 2.2}
FILTERS = {  # each with its unfiltered case, and the most that it may take over that
    "a filter that passes 0.1%": ("1,10,0.001", ONE, 0.25),
    "a filter that passes 50%": ("1,10,0.5", ONE, 1.1),
    "64 filters that pass 1/64": ("64,10,0.015625,64", MANY, 1.3),
    "64 filters that pass 50%": ("64,10,0.5,64", MANY, 1.3),
}
DATA = {"gaussian": "dot", "clustered": "cosine", "offset": "l2"}
HARD_DATA = ("near-ties", "duplicates")  # the screen keeps every row, or about where a GPU gives it up
EMBEDDINGS_VARIABLE = "MATMULD_BENCH_EMBEDDINGS"
GPU_PEERS = {"cuvs": "cuvs", "faiss-gpu": "faiss", "flashlib": "flashlib"}  # and their modules
RECORD_QUERIES_PER_S = 180_000


def lines_of(session: Session, command: list[object]) -> dict[str, Run]:
    with started(*command) as process:
        runs = [json.loads(line) for line in output_of(process).splitlines()]
    return {run["case"]: run for run in session.record(command, runs)}


def ours(
    session: Session, data: str, shape: Shape, dtype: str, metric: str, cases: Iterable[str]
) -> dict[str, Run]:
    command = [built("search_time"), session.scale.backend, 0, data, *shape, dtype, metric, *cases]
    return lines_of(session, command)


def peer_us(session: Session, peer: str, shape: Shape, cases: Iterable[str]) -> dict[str, float]:
    runs = lines_of(session, [*script("search_peers.py"), peer, *shape, *cases])
    return {case: run["us"] for case, run in runs.items()}


def gpu_peer_us(session: Session, peer: str, shape: Shape, cases: Iterable[str]) -> dict[str, float]:
    is_there = session.on_gpu and importlib.util.find_spec(GPU_PEERS[peer]) is not None
    return peer_us(session, peer, shape, cases) if is_there else {}


def title(case: str) -> str:
    queries, k = case.split(",")
    return f"{queries} x top {k}"


def slowest(runs: dict[str, dict[str, Run]], case: str) -> tuple[str, float]:
    data = max(runs, key=lambda data: runs[data][case]["us"])
    return f"{title(case)} ({data})", runs[data][case]["us"]


def wide(session: Session) -> Iterator[Figure]:
    shape = session.scale.table
    cases = [*SPEEDUPS, *(case for case, _, _ in FILTERS.values())]
    runs = {data: ours(session, data, shape, "f16", metric, cases) for data, metric in DATA.items()}
    cuvs = gpu_peer_us(session, "cuvs", shape, SPEEDUPS)
    for case, factor in SPEEDUPS.items():
        name, us = slowest(runs, case)
        yield faster_by(f"search, {name}, over cuVS", us, cuvs.get(case), factor)
    for name, (case, unfiltered, most) in FILTERS.items():
        figures = [Figure(data, runs[data][case]["us"], "us", runs[data][unfiltered]["us"]) for data in runs]
        yield worst(f"search with {name}", figures, at_most_times(most))

    for data in HARD_DATA:
        plain = ours(session, data, shape, "f16", "-dot", [ONE, MANY])
        for case, run in ours(session, data, shape, "f16", "dot", plain).items():
            name = f"{data}, {title(case)}, {run['scored'] / shape[0]:.0%} scored, over no screen"
            yield Figure(name, run["us"], "us", plain[case]["us"], at_most_times(1.15))
    plain = ours(session, "gaussian", shape, "f16", "-dot", [ONE])
    yield Figure(
        "one query, over no screen", slowest(runs, ONE)[1], "us", plain[ONE]["us"], at_most_times(0.65)
    )
    yield Figure(
        "f16 table, over no copy", runs["gaussian"][ONE]["bytes"] / 2**20, "MiB", plain[ONE]["bytes"] / 2**20
    )
    for case, run in ours(session, "clustered", shape, "f32", "cosine", SPEEDUPS).items():
        yield Figure(f"f32 table, {title(case)}, over f16", run["us"], "us", runs["clustered"][case]["us"])


def narrow(session: Session) -> Iterator[Figure]:
    shape = (10 * session.scale.table[0], session.scale.table[1] // 8)
    cases = [ONE, "2048,10", "1,1000"]
    runs = {data: ours(session, data, shape, "f16", metric, cases) for data, metric in DATA.items()}
    cuvs = gpu_peer_us(session, "cuvs", shape, cases)
    name, us = slowest(runs, ONE)
    yield faster_by(f"narrow rows, {name}, over cuVS", us, cuvs.get(ONE), 2.5)
    for case in cases[1:]:
        name, us = slowest(runs, case)
        yield Figure(f"narrow rows, {name}, over cuVS", us, "us", cuvs.get(case))
    most_us = round(2048e6 / RECORD_QUERIES_PER_S)
    yield Figure("narrow rows, 2048 x top 10", slowest(runs, "2048,10")[1], "us", target=at_most(most_us))


def real(session: Session) -> Iterator[Figure]:
    """Up to 2,048 of the vectors, chosen at random, are left out of the table to be its queries."""
    path = os.environ.get(EMBEDDINGS_VARIABLE)
    if not path:
        raise Skipped(f"needs {EMBEDDINGS_VARIABLE} to name a .npy file with an embedding in each row")
    vectors = np.load(path)
    if vectors.ndim != 2 or len(vectors) < 10:
        raise BenchError(f"{path}: wanted a matrix of at least 10 rows, got the shape {vectors.shape}")
    shape = (len(vectors) - min(2048, len(vectors) // 10), vectors.shape[1])
    with tempfile.NamedTemporaryFile() as file:
        np.random.default_rng(0).permutation(vectors).astype(np.float32).tofile(file.name)
        runs = ours(session, file.name, shape, "f16", "cosine", SPEEDUPS)
    cuvs = gpu_peer_us(session, "cuvs", shape, SPEEDUPS)
    for case, run in runs.items():
        name = f"embeddings, {title(case)}, {run['scored'] / shape[0]:.1%} scored, over cuVS"
        yield Figure(name, run["us"], "us", cuvs.get(case))


def others(session: Session) -> Iterator[Figure]:
    shape, cases = session.scale.table, [ONE, MANY, "256,10"]
    runs = ours(session, "clustered", shape, "f16", "cosine", cases)
    for peer in ("faiss-gpu", "flashlib"):
        theirs = gpu_peer_us(session, peer, shape, cases)
        for case in cases:
            yield Figure(f"search, {title(case)}, over {peer}", runs[case]["us"], "us", theirs.get(case))


def cpu(session: Session) -> Iterator[Figure]:
    """Both take a thread for each core."""
    if importlib.util.find_spec("faiss") is None:
        raise Skipped("needs faiss-cpu")
    shape, cases = (200_000, 384), [ONE, MANY]
    command = [built("search_time"), "cpu", 0]
    runs = {
        data: lines_of(session, [*command, data, *shape, "f32", metric, *cases])
        for data, metric in DATA.items()
    }
    theirs = peer_us(session, "faiss-cpu", shape, cases)
    for case in cases:
        name, us = slowest(runs, case)
        yield faster_by(f"CPU search, {name}, over faiss-cpu", us, theirs[case], 1.5)
