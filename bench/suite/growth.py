"""The section on scale: ten times the rows, connections and matrices should cost ten times as much."""

import contextlib
import json
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial

from suite.daemon import Daemon
from suite.figures import Figure, at_most_times
from suite.programs import BenchError
from suite.scale import shape_text
from suite.session import Session

MIB = 1 << 20
IDLE_POOL_BYTES = 17 * MIB
FACTOR = 10
LINEAR = at_most_times(15)

Costs = dict[tuple[str, str], float]  # by name and unit


def settle(daemon: Daemon) -> int:
    """Waits for earlier clients' memory to go, and returns what the daemon then holds beside its buffers."""
    while (stats := daemon.call("stats"))["connections"] > 1 or stats["memory_bytes"] > IDLE_POOL_BYTES:
        time.sleep(0.01)
    resident_bytes = None
    while resident_bytes != (resident_bytes := daemon.resident_bytes()):
        time.sleep(0.05)
    return daemon.unbudgeted_bytes()


def rows(session: Session, daemon: Daemon, transport: str, m: int) -> Costs:
    rest_bytes = settle(daemon)
    with daemon.watch_memory() as seen:
        (run,) = session.bench(1, daemon, transport=transport, heights=m, requests=2, warm_up=0)
    return {("time", "ms"): run["mean_us"] / 1e3, ("memory", "MiB"): (max(seen) - rest_bytes) / MIB}


def connections(session: Session, daemon: Daemon, count: int) -> Costs:
    """All connect, all send one row, and all read its result."""
    n, k = session.scale.reference
    header = {"op": "gemm", "shape": [1, k], "dtype": "f16", "bytes": 2 * k}
    request = json.dumps(header).encode() + b"\n" + bytes(2 * k)
    rest_bytes, began = settle(daemon), time.monotonic()
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(daemon.connect()) for _ in range(count)]
        for each in sockets:
            each.sendall(request)
        for each in sockets:
            with each.makefile("rb") as reply:
                if not json.loads(line := reply.readline())["ok"] or any(reply.read(2 * n)):
                    raise BenchError(f"a row of zeros was answered with {line!r}, and not with zeros")
        seconds, held_bytes = time.monotonic() - began, daemon.resident_bytes() - rest_bytes
    return {("time", "ms"): seconds * 1e3, ("memory", "MiB"): held_bytes / MIB}


def matrices(session: Session, daemon: Daemon, count: int) -> Costs:
    """Each has an eighth of the reference's rows. Their shape is planned beforehand."""
    n, k = session.scale.reference
    served = [(f"m{seed}", {"random": f"{shape_text((n // 8, k))}:{seed}"}) for seed in range(count + 1)]
    daemon.reload(session.reference | dict(served[:1]))
    rest_bytes = daemon.call("stats")["device_memory_bytes"]
    seconds = daemon.reload(session.reference | dict(served))
    held_bytes = daemon.call("stats")["device_memory_bytes"] - rest_bytes
    return {("load", "ms"): seconds * 1e3, ("device memory", "MiB"): held_bytes / MIB}


def compare(what: str, usual: int, measure: Callable[[int], Costs]) -> Iterator[Figure]:
    baselines = measure(usual)
    for (name, unit), cost in measure(FACTOR * usual).items():
        title = f"{FACTOR * usual:,} {what} vs {usual:,}: {name}"
        yield Figure(title, cost, unit, baselines[name, unit], LINEAR)


def scale(session: Session) -> Iterator[Figure]:
    session.stop()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    daemon = session.new_daemon(session.reference, limits={"connections": 8192})
    try:
        daemon.wait_ready()
        for transport in ("ring", "payload"):
            yield from compare(f"rows by {transport}", 16_300, partial(rows, session, daemon, transport))
        yield from compare("matrices", 20, partial(matrices, session, daemon))
        daemon.reload(session.reference)
        yield from compare("connections", 400, partial(connections, session, daemon))
    finally:
        daemon.stop()
