"""No acknowledged write is lost and no part of another is seen, through kill -9 and a full disk or device.

MATMULD_TABLE_KILLS sets the number of kills.
"""

import contextlib
import os
import random
import shutil
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, SANITIZER, StartError, WireError, need, run, wait_until
from harness.tables import WireTable, assert_same_results, reference_search, upsert_request
from harness.wire import frame

pytest_plugins = ["harness.mock_device"]

KILLS = int(os.environ.get("MATMULD_TABLE_KILLS", "1" if SANITIZER else "4"))
WRITERS, ROWS, DIM = 4, 24, 256
HISTORY = 10**12  # each upsert also adds a row from here on, which nothing overwrites


class Writer:
    """Each write deletes all of its ROWS, or stamps their vectors, attributes and payloads anew."""

    def __init__(self, number):
        self.number, self.rng = number, random.Random(number)
        self.ids = [number + WRITERS * 1000 * i for i in range(ROWS)]
        self.counter = self.acknowledged = 0
        self.stamp = self.sent = None
        self.history, self.history_ids = set(), HISTORY * (number + 1)

    def upsert(self, table, ids, **fields):
        attributes = {"writer": [self.number] * len(ids), "stamp": [str(self.sent)] * len(ids)}
        payloads = [b"%d" % self.sent * 40] * len(ids)
        table.upsert(
            ids, np.full((len(ids), DIM), self.sent, "f4"), payloads, attributes=attributes, **fields
        )

    def write(self, table):
        self.counter += 1
        kind, ids = self.rng.random(), [*self.ids, self.history_ids + self.counter]
        self.sent = None if kind < 0.1 else self.counter
        if self.sent is None:
            table.delete(self.ids)
        elif kind < 0.25:
            number = {"import": table.call("import", step="begin")["import"]}
            self.upsert(table, ids[:10], **number)
            self.upsert(table, ids[10:], **number)
            table.call("import", step="commit", **number)
        else:
            self.upsert(table, ids)
        self.take_effect()
        self.acknowledged += 1
        assert searched_stamp(table, self) == self.stamp

    def take_effect(self):
        self.stamp = self.sent
        self.history |= {self.history_ids + self.sent} if self.sent else set()

    def check(self, table, all_ids):
        stamp = searched_stamp(table, self)
        if stamp != self.stamp:
            assert stamp == self.sent
            self.take_effect()
        self.sent = self.stamp
        assert {i for i in all_ids if i // HISTORY == self.number + 1} == self.history
        row = (np.full(DIM, stamp or 0, "f4").tobytes(), {"writer": self.number, "stamp": str(stamp)})
        wanted = dict.fromkeys(self.ids, (*row, b"%d" % stamp * 40)) if stamp else {}
        assert table.get(self.ids) == wanted
        assert table.passing(where="stamp == @s", params={"s": str(stamp)}, only=self.ids) == list(wanted)


def searched_stamp(table, writer):
    """Fails if the search sees part of a write."""
    scores, ids = table.search(
        np.eye(1, DIM, dtype="f4"), ROWS, where=f"writer == {writer.number} and id < {HISTORY}"
    )
    assert len(set(scores[0].tolist())) == 1, (scores, ids)
    return int(scores[0, 0]) if ids[0, 0] >= 0 else None


def until_the_daemon_dies(daemon, action):
    with contextlib.suppress(OSError, EOFError), daemon.connect() as wire:
        while True:
            action(WireTable(wire))


def create_and_drop(table):
    other = WireTable(table.wire, "other").create(3, exist_ok=True)
    other.upsert([1], np.ones((1, 3), "f4"))
    other.call("drop_table")


@pytest.mark.timeout(60 + 10 * KILLS)
def test_kills_at_random_moments(start_daemon):
    daemon, rng = start_daemon(options={"spin_us": 0}), random.Random(0)
    WireTable(daemon.connect()).create(DIM, attributes={"writer": "int", "stamp": "str"})
    writers = [Writer(number) for number in range(WRITERS)]
    actions = [writer.write for writer in writers]
    actions += [lambda table: searched_stamp(table, rng.choice(writers)), create_and_drop]

    def written():
        return sum(writer.acknowledged for writer in writers)

    for kill in range(KILLS):
        with ThreadPoolExecutor(len(actions)) as threads:
            before = written()
            running = [threads.submit(until_the_daemon_dies, daemon, action) for action in actions]
            try:
                wait_until(lambda: written() > before or any(r.done() for r in running), "a write")  # noqa: B023
                time.sleep(rng.uniform(0, 0.15))
            finally:
                daemon.kill()
            for each in running:
                each.result()
        if kill % 4 == 0:  # and again, during the recovery
            daemon.start(wait=False)
            time.sleep(rng.uniform(0, 0.08))
            daemon.kill()
        daemon.start()
        with daemon.connect() as wire:
            table = WireTable(wire)
            all_ids = table.ids()
            for writer in writers:
                writer.check(table, all_ids)
    assert not list(daemon.state_dir.glob("*/tables/*.tmp"))
    print(f"{KILLS} kills under load and {(KILLS + 3) // 4} in recovery; {written()} writes acknowledged")


@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_a_full_disk_refuses_writes_and_loses_nothing(start_daemon, tmp_path):
    script = 'mount -t tmpfs -o size=35m tmpfs "$0" && exec "$@"'
    on_a_small_disk = [need("unshare"), "-rm", "sh", "-c", script, tmp_path]
    if run(*on_a_small_disk, "true").returncode != 0:
        pytest.skip("a small disk needs the right to make namespaces")
    # The mount lasts as long as its namespace, so a shell starts the daemon again inside it.
    again = [
        "sh",
        "-c",
        'for run in 1 2; do "$@" & echo $! >"$0"; wait $!; done',
        tmp_path.with_suffix(".pid"),
    ]
    daemon = start_daemon(options={"state_dir": tmp_path}, prefix=[*on_a_small_disk, *again])

    def signal_daemon(number):
        os.kill(int(tmp_path.with_suffix(".pid").read_text()), number)

    vectors = np.random.default_rng(0).standard_normal((4000, DIM)).astype("f4")
    table, stored = WireTable(daemon.connect()).create(DIM), 0

    def assert_holds(count):
        assert table.ids() == list(range(count))
        wanted = reference_search("dot", vectors[:2], range(count), vectors[:count], 4000)
        assert_same_results(table.search(vectors[:2], 4000), wanted)

    def filler():
        return Path(f"/proc/{daemon.pid}/root{tmp_path}/filler")

    def fill_disk():
        with pytest.raises(OSError, match="No space"), filler().open("ab") as file:
            file.write(bytes(35 << 20))

    try:
        with pytest.raises(WireError, match=r"storage_failed.*full.*delete rows"):
            table.upsert(range(4000), vectors)
        for step in [100] * 25 + [1] * 60:
            with contextlib.suppress(WireError):
                table.upsert(range(stored, stored + step), vectors[stored : stored + step])
                stored += step
        assert 500 < stored < 2500
        assert table.delete(range(stored - 300, stored)) == 300
        table.upsert(range(stored - 300, stored - 200), vectors[stored - 300 : stored - 200])
        stored -= 200
        assert_holds(stored)

        WireTable(table.wire, "other").create(DIM)
        fill_disk()
        number = {"import": table.call("import", step="begin")["import"]}
        with pytest.raises(WireError, match=r"storage_failed.*No space"):
            table.upsert(range(4000), vectors, **number)
        with pytest.raises(WireError, match="storage_failed"):
            table.call("backup")
        with pytest.raises(WireError, match=r"storage_failed.*full.*drop a table"):
            table.delete(range(stored))
        fill_disk()
        WireTable(table.wire, "other").call("drop_table")
        fill_disk()
        assert daemon.status() == "ready"

        signal_daemon(9)
        assert table.wire.at_end()
        daemon.wait_ready()
        table = WireTable(daemon.connect())
        assert_holds(stored)
        filler().unlink()
        table.upsert(range(stored, stored + 100), vectors[stored : stored + 100])
        assert_holds(stored + 100)
    finally:
        while daemon.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                signal_daemon(15)
            time.sleep(0.1)
    assert daemon.wait() == 0


@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_a_write_is_synced_before_its_reply(start_daemon, tmp_path):
    daemon = start_daemon()
    table = WireTable(daemon.connect()).create(2)
    table.upsert([0], np.ones((1, 2), "f4"))
    trace = tmp_path / "trace"
    calls = "trace=fdatasync,fsync,pwrite64,write,writev,sendmsg,sendto"
    with ThreadPoolExecutor() as threads:
        tracer = threads.submit(run, need("strace"), "-fy", "-e", calls, "-o", trace, "-p", daemon.pid)
        wait_until(
            lambda: tracer.done() or (table.describe() and trace.exists() and "tables" in trace.read_text()),
            "strace",
        )
        if tracer.done():
            pytest.skip(f"strace cannot attach: {tracer.result().stderr}")
        table.delete([0])
        daemon.stop()
    lines = trace.read_text().splitlines()
    reply = next(i for i, line in enumerate(lines) if "removed" in line)
    assert "sync(" in [line for line in lines[:reply] if "t.sqlite-wal" in line][-1]


@pytest.mark.cpu_only
def test_no_write_goes_into_a_file_that_the_next_start_would_not_find(start_daemon):
    daemon = start_daemon()
    table = WireTable(daemon.connect()).create(2)
    (path,) = daemon.state_dir.glob("*/tables/t.sqlite")
    away = path.rename(path.with_name("away"))
    for _ in "removed", "replaced":
        with pytest.raises(WireError, match=r"storage_failed.*t.sqlite was removed or replaced"):
            table.upsert([1], np.ones((1, 2), "f4"))
        shutil.copy(away, path)
    away.rename(path)
    table.upsert([2], np.ones((1, 2), "f4"))
    assert table.ids() == [2]

    # The log must go with its own file, or the next start would apply it to whatever has that name.
    path.rename(away)
    daemon.signal(signal.SIGTERM)
    assert daemon.wait() == 0
    with contextlib.closing(sqlite3.connect(away)) as moved:
        assert moved.execute("SELECT id FROM rows").fetchall() == [(2,)]
    assert Path(f"{path}-wal").stat().st_size == 0


@pytest.mark.cpu_only
def test_a_write_waits_for_whoever_holds_sqlites_lock(start_daemon):
    """A checkpoint from outside takes it, and for a moment so may any reader of the log's index."""
    daemon = start_daemon()
    table = WireTable(daemon.connect()).create(2)
    (path,) = daemon.state_dir.glob("*/tables/t.sqlite")
    with ThreadPoolExecutor() as pool, contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        upsert = pool.submit(table.upsert, [1], np.ones((1, 2), "f4"))
        assert not wait([upsert], 0.2).done
        other.rollback()
        upsert.result()
    assert table.ids() == [1]


def test_a_full_device_refuses_the_write_and_goes_on_serving(device):
    daemon = device.start({})
    table = WireTable(daemon.connect()).create(4)
    table.upsert([1, 2], np.eye(2, 4, dtype="f4"))
    device.cause("no_memory")
    with pytest.raises(WireError, match=r"too_large.*no room for 3 rows"):
        table.upsert([2, 3], np.ones((2, 4), "f4"))
    assert table.delete([1]) == 1
    table.upsert([4], np.eye(1, 4, 3, dtype="f4"))  # into the place that was freed
    device.mend("no_memory")
    scores, ids = table.search(np.array([[1, 2, 3, 4]], "f4"), 3)
    assert (scores.tolist(), ids.tolist(), table.ids()) == ([[4, 2, -np.inf]], [[4, 2, -1]], [2, 4])
    assert 'matmuld_table_failed_writes_total{table="t"} 1' in daemon.http("/metrics").body.decode()


def test_a_write_is_worth_a_retry_until_a_dropped_tables_memory_is_free(device):
    daemon = device.start({})
    table, dropped = (WireTable(daemon.connect(), name).create(4) for name in ("t", "dropped"))
    device.cause("no_memory")

    def refusal():
        return table.wire.request(*upsert_request("t", [1], np.ones((1, 4), "f4"), None)).code

    search = {"op": "search", "table": "dropped", "shape": [1, 4], "dtype": "f32", "k": 1}
    with daemon.connect() as wire:
        wire.send_raw(frame({"op": "health"}) + frame(search, bytes(16))[:-1])  # which holds the table
        wire.receive().check()
        dropped.call("drop_table")
        assert refusal() == "overloaded"
        assert 'matmuld_table_failed_writes_total{table="t"} 1' in daemon.http("/metrics").body.decode()
    wait_until(lambda: refusal() == "too_large", "the dropped table to be freed")


@pytest.mark.plain_build
def test_a_wrong_checked_search_fails_the_daemon(device):
    daemon = device.start({}, options={"health.probe_ms": 20})
    WireTable(daemon.connect()).create(4)
    device.cause("wrong_search")
    assert daemon.wait() == 70
    assert "the checked search is wrong" in daemon.log


def test_a_pass_that_the_device_asks_to_repeat_is_repeated(device):
    table = WireTable(device.start({}).connect()).create(4)
    table.upsert([1, 2], np.eye(2, 4, dtype="f4"))
    device.cause("repeated_search")
    assert table.search(np.array([[1, 2, 0, 0]], "f4"), 2)[1].tolist() == [[2, 1]]
    device.wait_met("repeated_search")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("offset", "damage", "message"),
    [
        (0, b"not SQLite", "not a database"),
        (63, b"\2", "has format 2"),
        (3 * 16384, b"\xff" * 16, "malformed"),
    ],
)
def test_a_damaged_file_stops_the_start_and_is_left_alone(start_daemon, offset, damage, message):
    daemon = start_daemon()
    WireTable(daemon.connect()).create(4).upsert([1], np.ones((1, 4), "f4"))
    daemon.stop()
    (path,) = daemon.state_dir.glob("*/tables/t.sqlite")
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(damage)
    before = path.read_bytes()
    with pytest.raises(StartError, match=f"t.sqlite.*{message}"):
        daemon.start()
    assert path.read_bytes() == before


def test_the_state_folder_of_0_2_0_opens(start_daemon, tmp_path):
    """A daemon that was killed left it, so the last write is only in the log. Never rewrite it."""
    shutil.unpack_archive(ROOT / "tests/tables/state-0.2.0.tar.gz", tmp_path)
    table = WireTable(start_daemon(options={"state_dir": tmp_path, "state_name": "state"}).connect(), "items")
    types = {"n": "int", "x": "float", "s": "str", "b": "bool"}
    assert table.describe().items() >= {"dim": 3, "metric": "l2", "dtype": "f16", "attributes": types}.items()
    assert table.get([1, 2, 3, 2**63 - 1]) == {
        1: (np.array([1, 2, 3], "f2").tobytes(), {"n": -7, "x": 0.1, "s": "é", "b": True}, b"\0\xff"),
        3: (np.array([0, 0, 0], "f2").tobytes(), dict.fromkeys(types), None),
        2**63 - 1: (
            np.array([4, 5, 6], "f2").tobytes(),
            {"n": 2**62, "x": "Infinity", "s": "", "b": False},
            b"",
        ),
    }
    scores, ids = table.search(np.ones((1, 3), "f4"), 3, where="s == 'é' or x > 1")
    assert (scores.tolist(), ids.tolist()) == ([[5, 50, np.inf]], [[1, 2**63 - 1, -1]])
    table.upsert([2], np.ones((1, 3), "f4"))
