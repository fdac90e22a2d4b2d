"""Overload: ten times the payloads that memory holds, and single rows at ten times their peak rate."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from suite.daemon import Daemon, free_port
from suite.figures import Figure, at_least_times, at_most, at_most_times
from suite.programs import built
from suite.session import REFERENCE, Run, Session

MIB = 1 << 20
FACTOR = 10
REQUESTS_IN_MEMORY = 10
ROUNDS = 3
CLIENTS = FACTOR * REQUESTS_IN_MEMORY
SHARE_OF_PEAK = at_least_times(0.9)


@contextlib.contextmanager
def on_cores(half: int) -> Iterator[None]:
    """What starts in the block stays on one half of the cores, so that clients take none of the daemon's."""
    cores = sorted(os.sched_getaffinity(0))
    middle = len(cores) // 2
    os.sched_setaffinity(0, (cores[middle:] if half else cores[:middle]) or cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def memory_bytes_of(session: Session) -> int:
    return REQUESTS_IN_MEMORY * 2 * session.scale.overload_height * sum(session.scale.reference)


@contextlib.contextmanager
def small_daemon(session: Session, **options: Any) -> Iterator[Daemon]:
    session.stop()
    limits = dict.fromkeys(("memory_bytes", "region_bytes"), memory_bytes_of(session))
    with on_cores(0):
        daemon = session.new_daemon(session.reference, limits=limits, **options)
    try:
        daemon.wait_ready()
        yield daemon
    finally:
        daemon.stop()


def random_rows(session: Session) -> tuple[list[int], bytes]:
    shape = [session.scale.overload_height, session.scale.reference[1]]
    return shape, np.random.default_rng(0).standard_normal(shape, np.float32).astype("f2").tobytes()


def socket_request(shape: list[int], rows: bytes) -> bytes:
    header = {"op": "gemm", "shape": shape, "dtype": "f16", "bytes": len(rows)}
    return json.dumps(header).encode() + b"\n" + rows


def http_request(shape: list[int], rows: bytes) -> bytes:
    a = {"name": "A", "shape": shape, "datatype": "FP16", "parameters": {"binary_data_size": len(rows)}}
    text = json.dumps({"inputs": [a], "outputs": [{"name": "C", "parameters": {"binary_data": True}}]})
    head = (
        f"POST /v2/models/{REFERENCE}/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {len(text) + len(rows)}\r\nInference-Header-Content-Length: {len(text)}\r\n\r\n"
    )
    return (head + text).encode() + rows


class Round(NamedTuple):
    run: Run
    peak_per_s: float
    grown_bytes: int


@dataclass
class Flood:
    """Drives bench/flood.c, which says how its clients behave."""

    session: Session
    daemon: Daemon
    transport: str
    address: object
    request: bytes

    def run(self, clients: int, on_gpu_s: float, least_s: float = 0) -> Run:
        path = self.daemon.folder / "request"
        if not path.exists():
            path.write_bytes(self.request)
        seconds = max(self.session.seconds(on_gpu_s), least_s)
        with on_cores(1):
            run: Run = self.session.run([built("flood"), self.address, path, clients, seconds / 2, seconds])
        return run

    def find_peak(self, on_gpu_s: float = 0.4) -> float:
        """A slow backend may complete nothing in so short a time, and then gets longer."""
        peak_per_s: float = max(self.run(clients, on_gpu_s)["completed_per_s"] for clients in (3, 5, 7))
        return peak_per_s or self.find_peak(4 * on_gpu_s)

    def overrun(self, peak_per_s: float, rest_bytes: int) -> Round:
        self.daemon.reset_peak_bytes()
        run = self.run(CLIENTS, 1.4, least_s=4 * REQUESTS_IN_MEMORY / peak_per_s)
        return Round(run, peak_per_s, self.daemon.peak_bytes() - rest_bytes)

    def judge(self, rounds: list[Round]) -> Iterator[Figure]:
        """The middle round speaks for the load, but memory, refusals and the tail must hold in all."""
        rounds = sorted(rounds, key=lambda each: each.run["completed_per_s"] / each.peak_per_s)
        run, peak_per_s, _ = rounds[len(rounds) // 2]
        name = f"{self.transport} M={self.session.scale.overload_height}, 10x memory"
        yield Figure(f"{name}: completed", run["completed_per_s"], "req/s", peak_per_s, SHARE_OF_PEAK)
        yield Figure(
            f"{name}: refused", sum(each.run["refusals"] for each in rounds), "requests", target=at_most(0)
        )
        if tails_us := [each.run["successes"]["p99_us"] for each in rounds if each.run["completed_per_s"]]:
            yield Figure(f"{name}: p99", max(tails_us) / 1e3, "ms")
        grown_mib = max(each.grown_bytes for each in rounds) / MIB
        limit_mib = memory_bytes_of(self.session) / MIB
        yield Figure(f"{name}: resident growth", grown_mib, "MiB", limit_mib, at_most_times(1))

    def figures(self) -> Iterator[Figure]:
        """A shared host's speed shifts within seconds, so each round has its own peak."""
        rounds, rest_bytes = [], 0
        for _ in range(ROUNDS):
            peak_per_s = self.find_peak()
            rest_bytes = rest_bytes or self.daemon.unbudgeted_bytes()
            rounds.append(self.overrun(peak_per_s, rest_bytes))
        yield from self.judge(rounds)


def single_rows(session: Session, daemon: Daemon, transport: str) -> Figure:
    """Single rows are not refused: what does not fit a pipeline or a ring waits in the client."""
    load = {"transport": transport, "clients": min(4, session.scale.clients)}
    with on_cores(1):
        (calm,) = session.bench(0.2, daemon, depth=64, **load)
        peak_per_s = calm["requests_per_s"]
        (run,) = session.bench(0.04, daemon, depth=640, rate=round(FACTOR * peak_per_s), warm_up=0, **load)
    name = f"{transport} M=1 at ten times its peak rate: completed"
    return Figure(name, run["requests_per_s"], "req/s", peak_per_s, SHARE_OF_PEAK)


def overload(session: Session) -> Iterator[Figure]:
    with small_daemon(session) as daemon:
        request = socket_request(*random_rows(session))
        yield from Flood(session, daemon, "payload", daemon.socket, request).figures()
        for transport in ("payload", "ring"):
            yield single_rows(session, daemon, transport)


def overload_http(session: Session) -> Iterator[Figure]:
    port = free_port()
    with small_daemon(
        session, http={"listen": f"127.0.0.1:{port}", "infer": True, "open_to_local_users": True}
    ) as daemon:
        yield from Flood(session, daemon, "HTTP", port, http_request(*random_rows(session))).figures()
