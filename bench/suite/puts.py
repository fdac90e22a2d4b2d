"""The section on puts: what saving one adds to it, and whether requests notice."""

import json
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from suite.daemon import Daemon
from suite.figures import Figure, at_most_times
from suite.programs import BenchError
from suite.session import Session

K = 4096
ROUNDS = {8: 41, 2048: 15, 32768: 5}  # by N
PACE_S = 0.2


def put_ms(daemon: Daemon, weights: bytes, durable: bool) -> float:
    header = {"op": "put", "matrix": "put", "shape": [len(weights) // (2 * K), K], "dtype": "f16"}
    with daemon.connect() as connection, connection.makefile("rb") as replies:
        began = time.perf_counter()
        connection.sendall(json.dumps({**header, "bytes": len(weights), "durable": durable}).encode() + b"\n")
        connection.sendall(weights)
        reply = json.loads(replies.readline())
        elapsed_s = time.perf_counter() - began
    if not reply["ok"]:
        raise BenchError(f"put: {reply['error']['message']}")
    time.sleep(elapsed_s / 4)  # so that freeing the old version slows nothing that is timed next
    return 1e3 * elapsed_s


def write_and_sync_ms(path: Path, weights: bytes) -> float:
    """One new file, with no rename and no sync of its folder. Removing it is not timed."""
    began = time.perf_counter()
    with path.open("wb") as file:
        file.write(weights)
        file.flush()
        os.fsync(file.fileno())
    elapsed_s = time.perf_counter() - began
    path.unlink()
    return 1e3 * elapsed_s


def weights_of(n: int) -> bytes:
    return np.random.default_rng(n).standard_normal((8, K)).astype("f2").tobytes() * (n // 8)


def puts(session: Session) -> Iterator[Figure]:
    session.serve({"put": {"random": f"8x{K}", "writable": True}})
    daemon = session.daemon
    for n, rounds in ROUNDS.items():
        if n > 2048 and session.scale.time_factor < 1:
            break
        weights, size = weights_of(n), f"{n * K / 2**19:g} MiB"
        times = [
            (
                put_ms(daemon, weights, False),
                put_ms(daemon, weights, True),
                write_and_sync_ms(daemon.folder / "peer", weights),
            )
            for _ in range(max(1, round(rounds * min(1, session.scale.time_factor))))
        ]
        unsaved, durable, disk = map(statistics.median, zip(*times, strict=True))
        yield Figure(f"{size} put: durable vs unsaved", durable, "ms", unsaved)
        yield Figure(
            f"{size} put: saving vs write and fsync", durable - unsaved, "ms", disk, at_most_times(1.5)
        )

    weights, runs = weights_of(2048), []
    for is_durable in (False, True):
        with session.traffic(rate=1000) as run:
            for _ in range(max(1, round(session.seconds(3) / PACE_S))):
                due = time.monotonic() + PACE_S
                put_ms(daemon, weights, is_durable)
                time.sleep(max(0, due - time.monotonic()))
        runs.append(run)
    for key, name in [("p50_us", "p50"), ("p99_us", "p99"), ("max_us", "max")]:
        yield Figure(f"1 kHz beside durable vs unsaved puts: {name}", runs[1][key], "us", runs[0][key])
