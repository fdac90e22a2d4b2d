"""The section on tables as a store: writes, import, restart and memory, and search beside them."""

import json
import multiprocessing
import sqlite3
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from suite.daemon import Daemon
from suite.figures import Figure, at_least_times, at_most, at_most_times
from suite.programs import BUILD, BenchError, run_json
from suite.session import Session

sys.path.insert(0, str(BUILD / "lib" / "python"))

ROWS, DIM, K = 1_000_000, 384, 10
UPSERTS_PER_S = 1000
SEARCHERS = 2
MIB = 1 << 20


def upsert_frame(row_id: int, vector: Any) -> bytes:
    payload = np.int64(row_id).tobytes() + vector.tobytes()
    header = {"op": "upsert", "table": "items", "rows": 1, "dtype": "f32", "bytes": len(payload)}
    return json.dumps(header).encode() + b"\n" + bytes(payload)


def check(line: bytes) -> None:
    if not json.loads(line)["ok"]:
        raise BenchError(f"an upsert was answered with {line!r}")


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def median_us(call: Callable[[], object], seconds: float) -> float:
    call()
    times, end = [seconds_of(call)], time.monotonic() + seconds
    while time.monotonic() < end or len(times) < 5:
        times.append(seconds_of(call))
    return 1e6 * statistics.median(times)


def upsert_times(daemon: Daemon, table: Any, first_id: int, vectors: Any) -> Iterator[Figure]:
    """The peer commits the same bytes in this process, in turns with the daemon."""
    peer = sqlite3.connect(daemon.folder / "peer.sqlite", isolation_level=None)
    peer.executescript(
        "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (id INTEGER PRIMARY KEY, v)"
    )
    with daemon.connect() as connection, connection.makefile("rb") as replies:

        def send(frame: bytes) -> None:
            connection.sendall(frame)
            check(replies.readline())

        times = [
            (
                seconds_of(partial(peer.execute, "INSERT INTO t VALUES (?, ?)", (i, vector.tobytes()))),
                seconds_of(partial(send, upsert_frame(first_id + 2 * i, vector))),
                seconds_of(partial(table.upsert, [first_id + 2 * i + 1], vector[None])),
            )
            for i, vector in enumerate(vectors)
        ]
        send(upsert_frame(first_id, 2 * vectors[0]))
    peer.close()
    if table.search(vectors[0], 1).ids[0] != first_id:
        raise BenchError("a search missed the row that had just been written")
    bare, socket, python = (1e6 * statistics.median(each) for each in zip(*times, strict=True))
    yield Figure("one upsert vs a bare SQLite commit", socket, "us", bare, at_most_times(2))
    yield Figure("the same from Python", python, "us", bare)


def write_steadily(daemon: Daemon, rows: int, vectors: Any, seconds: float, rate: Any) -> None:
    """Sends each upsert of a random row when it is due, whether or not the last has been answered."""
    ids = np.random.default_rng().integers(0, rows, max(1, int(seconds * UPSERTS_PER_S)))
    frames = [upsert_frame(row_id, vectors[i % len(vectors)]) for i, row_id in enumerate(ids)]
    with daemon.connect() as connection, connection.makefile("rb") as replies:
        began = time.monotonic()

        def send() -> None:
            for i, frame in enumerate(frames):
                time.sleep(max(0, began + i / UPSERTS_PER_S - time.monotonic()))
                connection.sendall(frame)

        threading.Thread(target=send, daemon=True).start()
        for _ in frames:
            check(replies.readline())
        rate.value = len(frames) / (time.monotonic() - began)


def queries_per_s(table: Any, queries: Any, seconds: float) -> float:
    began = time.monotonic()

    def search(_: int) -> int:
        count = 0
        while time.monotonic() < began + seconds:
            count += len(table.search(queries, K).ids)
        return count

    with ThreadPoolExecutor(SEARCHERS) as threads:
        return sum(threads.map(search, range(SEARCHERS))) / (time.monotonic() - began)


def search_beside_writes(
    daemon: Daemon, table: Any, vectors: Any, m: int, seconds: float
) -> Iterator[Figure]:
    context = multiprocessing.get_context("fork")
    rounds, rate = [], context.Value("d", 0)
    for _ in range(3):
        alone = queries_per_s(table, vectors[:m], seconds)
        writer = context.Process(
            target=write_steadily, args=(daemon, len(table), vectors, seconds + 0.2, rate)
        )
        writer.start()
        time.sleep(0.1)
        beside = queries_per_s(table, vectors[:m], seconds)
        writer.join()
        if writer.exitcode != 0:
            raise BenchError("the writer failed")
        rounds.append((alone, beside, rate.value))
    alone, beside, written = map(statistics.median, zip(*rounds, strict=True))
    yield Figure(f"search beside 1,000 upserts/s vs alone, M={m}", beside, "/s", alone, at_least_times(0.95))
    yield Figure("upserts answered meanwhile", written, "/s", UPSERTS_PER_S, at_least_times(0.95))


def save_vectors(path: Path, rows: int) -> None:
    numbers = np.random.default_rng(0)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (rows, DIM)}
        )
        for start in range(0, rows, 10_000):
            file.write(numbers.standard_normal((min(10_000, rows - start), DIM), np.float32).data)


def fill(
    session: Session, daemon: Daemon, client: Any, rows: int, query: Any
) -> tuple[dict[str, float], int]:
    """Imports, restarts and searches. Gives the seconds of each, and the most host memory held after one."""
    save_vectors(path := daemon.folder / "vectors.npy", rows)
    table = client.create_table("items", dim=DIM)
    imported = seconds_of(lambda: run_json(*session.ctl("import", "items", path, daemon=daemon)))
    table.search(query, K)  # waits for the rows to reach the device
    resident_bytes = daemon.resident_bytes()
    started = daemon.restart()
    if len(table) != rows:
        raise BenchError(f"the table has {len(table)} rows after a restart, not {rows}")
    searched = median_us(lambda: table.search(query, K), session.seconds(0.3)) / 1e6
    times = {"import": imported, "start": started, "search": searched}
    return times, max(resident_bytes, daemon.resident_bytes())


def tables(session: Session) -> Iterator[Figure]:
    import matmuld

    rows = ROWS if session.scale.time_factor >= 1 else ROWS // 200
    vectors = np.random.default_rng(1).standard_normal((300 if rows == ROWS else 64, DIM), np.float32)
    session.stop()
    daemon = session.new_daemon({})
    try:
        daemon.wait_ready()
        empty_bytes = daemon.resident_bytes()
        client = matmuld.connect(daemon.socket, spin_us=10_000 if session.on_gpu else 0)
        tenth, _ = fill(session, daemon, client, rows // 10, vectors[0])
        client.drop_table("items")
        whole, resident_bytes = fill(session, daemon, client, rows, vectors[0])
        yield Figure(f"import of {rows:,} x {DIM}", whole["import"], "s", None, at_most(60))
        yield Figure("ready after a restart", whole["start"], "s", None, at_most(15))
        for name, seconds in whole.items():
            yield Figure(
                f"ten times the rows: {name}", 1e3 * seconds, "ms", 1e3 * tenth[name], at_most_times(12)
            )
        host_bytes = resident_bytes - empty_bytes
        if not session.on_gpu:
            host_bytes -= daemon.call("tables")["tables"][0]["device_bytes"]
        yield Figure(
            "host memory beside the device's copy",
            host_bytes / MIB,
            "MiB",
            None,
            at_most(round(256 + 64 * rows / MIB)),
        )

        table = client.table("items")
        daemon.reload({"matrix": {"file": str(daemon.folder / "vectors.npy"), "dtype": "f16"}})
        for m in (1, 64):
            ours = median_us(partial(table.search, vectors[:m], K), session.seconds(0.3))
            theirs = median_us(partial(client.top_k, vectors[:m].astype("f2"), K), session.seconds(0.3))
            yield Figure(f"search of f32 vs top_k of f16, M={m}", ours, "us", theirs, at_most_times(1))
        yield from upsert_times(daemon, table, rows, vectors)
        for m in (1, 16):
            yield from search_beside_writes(daemon, table, vectors, m, session.seconds(1))
    finally:
        daemon.stop()
