"""A well-behaved client to run beside rude ones, and what a daemon holds before and after them."""

import contextlib
import os
import threading
import time
from pathlib import Path

from harness.machine import wait_until
from harness.reference import assert_same_bits, random_rows


@contextlib.contextmanager
def witness(daemon, matrix, k):
    """Sends rows for as long as the block runs, and demands the same bits of every reply."""
    a = random_rows(8, k, seed=99)
    finished, failures = threading.Event(), []

    def run():
        try:
            while not finished.is_set():
                for rows in (1, 8):
                    assert_same_bits(wire.gemm(a[:rows], matrix=matrix), expected[:rows])
                time.sleep(0.002)
        except BaseException as failure:
            failures.append(failure)

    with daemon.connect() as wire:
        expected = wire.gemm(a, matrix=matrix)
        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
        if failures:
            raise failures[0]
        assert_same_bits(wire.gemm(a, matrix=matrix), expected)


def holdings(daemon):
    """The daemon's own count of its memory, and the kernel's of its sockets, memfds and shared mappings."""
    with daemon.connect() as wire:
        stats = wire.call("stats")
        links = []
        for fd in Path(f"/proc/{daemon.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                links.append(os.readlink(fd))
    return {
        **{key: stats[key] for key in ("memory_bytes", "region_bytes", "connections", "queued_rows")},
        "descriptors": sum(link.startswith(("socket:", "/memfd:")) for link in links),
        "mappings": Path(f"/proc/{daemon.pid}/maps").read_text().count("/memfd:"),
    }


def wait_for_holdings(daemon, before):
    """Waits until the daemon holds no more of anything than it did `before`."""
    wait_until(
        lambda: all(count <= before[key] for key, count in holdings(daemon).items()), f"{before} again"
    )


def resident_bytes(daemon, field="VmRSS"):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{daemon.pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) << 10
