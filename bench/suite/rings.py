"""Sections on shared memory: latency against cuBLASLt in process, and throughput against the link."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

from suite.figures import Figure, at_least_times, at_most, at_most_times, geometric_mean, worst
from suite.programs import listed
from suite.scale import shape_text
from suite.session import HEIGHT_S, REFERENCE, Session

PIPELINE_DEPTH = 64
ALTERNATING_ROUNDS = 3
PACED_S = {1: 0.5, 3: 0.5, 10: 1, 100: 3}  # by the period in ms


def one_row(session: Session) -> Iterator[Figure]:
    baseline = session.cublas_us(1)
    one, eight = session.bench(0.3, heights="1,8", random_seed=0)
    yield Figure("ring M=1 p50", one["p50_us"], "us", baseline, at_most_times(0.5))
    yield Figure("ring M=1 p99", one["p99_us"], "us", baseline)
    yield Figure("ring M=8 p50", eight["p50_us"], "us", session.cublas_us(8), at_most_times(0.85))
    (regions,) = session.bench(0.3, transport="regions", spin_us=-1)
    yield Figure("regions M=1 p50", regions["p50_us"], "us", baseline)


def heights(session: Session) -> Iterator[Figure]:
    runs = session.bench(HEIGHT_S, heights=listed(session.scale.heights), warm_up=0.01)
    figures = session.series["ring"] = [
        Figure(f"M={m}", run["p50_us"], "us", session.cublas_us(m))
        for m, run in zip(session.scale.heights, runs, strict=True)
    ]
    yield worst("ring, worst height", figures, at_most_times(1))
    yield geometric_mean("ring, geometric mean", figures, at_most_times(0.75))


def paced(session: Session) -> Iterator[Figure]:
    """The baseline keeps the same pace. The first requests, from which the daemon learns it, count too."""
    jobs = [f"trip:1:{session.seconds(seconds / 4)}:{1000 / ms}" for ms, seconds in PACED_S.items()]
    *baselines, irregular = session.best_trips(
        session.scale.reference, "f16", [*jobs, f"irregular:1:{session.seconds(1)}:10"]
    )
    for (ms, seconds), baseline in zip(PACED_S.items(), baselines, strict=True):
        cpu_s, began = session.daemon.cpu_seconds(), time.monotonic()
        (run,) = session.bench(seconds, rate=1000 / ms, warm_up=0)
        share = (session.daemon.cpu_seconds() - cpu_s) / (time.monotonic() - began)
        yield Figure(f"a row every {ms} ms p50", run["p50_us"], "us", baseline, at_most_times(0.6))
        yield Figure("  its p99", run["p99_us"], "us")
        yield Figure("  the daemon's CPU", 100 * share, "%", target=at_most(10) if ms >= 10 else None)
    (run,) = session.bench(2, rate=10, irregular=True, warm_up=0)
    yield Figure("10 rows a second at random p50", run["p50_us"], "us", irregular, at_most_times(1.8))


def pipelined(session: Session) -> Iterator[Figure]:
    clients = session.scale.clients
    (run,) = session.bench(0.5, clients=clients, depth=PIPELINE_DEPTH)
    name = f"{clients} clients pipelining M=1 vs link"
    yield Figure(name, run["rows_per_s"], "rows/s", session.link_rows_per_s(), at_least_times(0.5))
    yield Figure("  their mean batch", run["mean_batch_rows"], "rows")


def stream(session: Session) -> Iterator[Figure]:
    """Each side is timed while the other's traffic surrounds it, so neither has a moment alone."""
    m = session.scale.heights[-1]
    (alone,) = session.bench(0.3, heights=m)
    rate = alone["rows_per_s"]
    yield Figure(f"stream M={m} vs link", rate, "rows/s", session.link_rows_per_s(), at_least_times(0.92))
    with session.traffic(heights=m):
        (single,) = session.bench(0.4)
    yield Figure("M=1 beside the stream p50", single["p50_us"], "us")
    yield Figure("M=1 beside the stream p99", single["p99_us"], "us", target=at_most(300))
    with session.traffic():
        (shared,) = session.bench(0.3, heights=m)
    yield Figure("stream beside M=1 vs alone", shared["rows_per_s"], "rows/s", rate, at_least_times(0.8))


def alternating(session: Session) -> Iterator[Figure]:
    """Launched work sends the resident kernel away, so short runs are what could lose by it."""
    weights = {"random": f"{shape_text(session.scale.reference)}:1"}
    other = {"other": weights, "layer": weights | {"epilogue": "relu(x)"}}
    patterns: dict[str, dict[str, Any]] = {
        "two matrices": {"matrix": [REFERENCE, "other"]},
        "a matrix and a layer": {"matrix": [REFERENCE, "layer"]},
        "M=1 and 64": {"heights": "1,64", "mix": True},
        "M=1 twice and 289": {"heights": "1,1,289", "mix": True},
        "M=1 nine times and 289": {"heights": listed([1] * 9 + [289]), "mix": True},
    }
    plain = session.new_daemon(session.reference | other, engine={"resident": False})
    try:
        session.serve(other)
        plain.wait_ready()
        for name, flags in patterns.items():
            rounds = [
                [session.bench(0.05, daemon, **flags)[0]["mean_us"] for daemon in (session.daemon, plain)]
                for _ in range(ALTERNATING_ROUNDS if session.on_gpu else 1)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            yield Figure(f"{name} in turn vs not resident", ours, "us", theirs, at_most_times(1))
    finally:
        plain.stop()
