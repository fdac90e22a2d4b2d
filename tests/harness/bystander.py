"""A well-behaved client to run beside rude ones, and what a daemon holds before and after them."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.machine import wait_until
from harness.reference import assert_same_bits, random_rows
from harness.transports import TRANSPORTS, multiplier


@contextlib.contextmanager
def bystander(daemon, matrix, k, transports=None):
    """Sends rows for as long as the block runs, by default on every transport that the daemon has, and
    demands the same bits of every reply."""
    a = random_rows(8, k, seed=99)
    expected = daemon.gemm(a, matrix=matrix)
    transports = transports or [each for each in TRANSPORTS if each != "http" or daemon.http_port]
    finished = threading.Event()

    def check():
        for multiply in multipliers:
            for rows in (slice(7, 8), slice(8)):
                assert_same_bits(multiply(a[rows]), expected[rows])

    def run():
        while not finished.wait(0.005):
            check()

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        multipliers = [stack.enter_context(multiplier(daemon, each, matrix)) for each in transports]
        check()
        checks = thread.submit(run)
        try:
            yield
        finally:
            finished.set()
        checks.result()
        check()


@contextlib.contextmanager
def exhausted(daemon):
    """All but the pool's first slab goes to regions."""
    before_bytes = daemon.call("stats")["region_bytes"]
    with daemon.connect() as wire:
        for size in (8 << 20, 1 << 20, 64 << 10, 4096):
            while wire.request({"op": "alloc", "size": size})["ok"]:
                pass
        yield
    wait_until(lambda: daemon.call("stats")["region_bytes"] <= before_bytes, "the regions to go")


def client_descriptors(daemon):
    """How many sockets and memfds the daemon has open."""
    links = []
    for fd in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(fd))
    return sum(link.startswith(("socket:", "/memfd:")) for link in links)


def holdings(daemon):
    """The daemon's own count of its memory, and the kernel's of its sockets, memfds and shared mappings."""
    with daemon.connect() as wire:
        stats, descriptors = wire.call("stats"), client_descriptors(daemon)
    return {
        **{key: stats[key] for key in ("memory_bytes", "region_bytes", "connections", "queued_rows")},
        "descriptors": descriptors,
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
