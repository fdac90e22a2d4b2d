"""Sections on the daemon as a service: its start, socket payloads, idleness and swaps of a matrix."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from suite import gpu
from suite.figures import Figure, at_least_times, at_most
from suite.programs import listed, script
from suite.session import Session

SWAP_RATE = 2000
SWAPS = 3


def start(session: Session) -> Iterator[Figure]:
    session.stop()
    before_mib = gpu.total("memory.used") if session.on_gpu else 0
    yield Figure("start to ready", session.restart(), "s", target=at_most(3))
    if session.on_gpu:
        yield Figure("GPU memory", gpu.total("memory.used") - before_mib, "MiB", target=at_most(1024))


def payload(session: Session) -> Iterator[Figure]:
    heights = [m for m in session.scale.heights if m in (8, 64, 289, 969)]
    (alone,) = session.bench(0.3, transport="payload", random_seed=0)
    yield Figure("payload M=1 p50", alone["p50_us"], "us", session.cublas_us(1))
    runs = [alone, *session.bench(0.06, transport="payload", heights=listed(heights))]
    session.series["payload"] = [
        Figure(f"M={m}", run["p50_us"], "us", session.cublas_us(m))
        for m, run in zip([1, *heights], runs, strict=True)
    ]


def server(session: Session) -> Iterator[Figure]:
    clients = session.scale.clients
    (alone,) = session.bench(0.2, transport="payload")
    (together,) = session.bench(0.5, transport="payload", clients=clients)
    peer: list[dict[str, float]] = [{}, {}]
    if session.on_gpu:
        peer = session.run(
            [*script("torch_server_peer.py"), *session.scale.reference, "--clients", 1, clients]
        )
    yield Figure("payload M=1 p50 vs PyTorch server", alone["p50_us"], "us", peer[0].get("p50_us"))
    yield Figure(
        f"payload {clients} clients vs PyTorch server",
        together["requests_per_s"],
        "req/s",
        peer[1].get("requests_per_s"),
        at_least_times(3),
    )


def idle(session: Session) -> Iterator[Figure]:
    session.bench(0.02)
    time.sleep(2 if session.on_gpu else 0.05)  # until no caller is expected
    began, cpu_s = time.monotonic(), session.daemon.cpu_seconds()
    time.sleep(session.seconds(1.1))
    share = (session.daemon.cpu_seconds() - cpu_s) / (time.monotonic() - began)
    yield Figure("idle CPU", 100 * share, "% core", target=at_most(1))
    if session.on_gpu:  # the driver rounds up, so a health probe can show as 1
        yield Figure("idle GPU", gpu.total("utilization.gpu"), "% busy", target=at_most(1))


def swap_under_traffic(session: Session, way: str, swap_to: Callable[[int], object]) -> Iterator[Figure]:
    with session.traffic(matrix="swapped", rate=SWAP_RATE) as run:
        for turn in range(1, SWAPS + 1):
            due = time.monotonic() + session.seconds(1)
            swap_to(turn % 2)
            time.sleep(max(0, due - time.monotonic()))
    yield Figure(f"2 kHz, a {way} each second: p99.9", run["p999_us"], "us", target=at_most(250))
    yield Figure(f"2 kHz, a {way} each second: max", run["max_us"], "us")


def swap(session: Session) -> Iterator[Figure]:
    files = [session.daemon.folder / f"swapped{index}.npy" for index in range(2)]
    for file in files:
        np.save(
            file, np.random.default_rng().standard_normal(session.scale.reference, np.float32).astype("f2")
        )

    def reload(index: int) -> object:
        return session.serve({"swapped": {"file": str(files[index]), "writable": True}})

    def put(index: int) -> object:
        return session.run(session.ctl("put", "--matrix", "swapped", files[index]))

    reload(0)
    (calm,) = session.bench(1, matrix="swapped", rate=SWAP_RATE)
    yield Figure("2 kHz, no swap: p99.9", calm["p999_us"], "us")
    yield from swap_under_traffic(session, "reload", reload)
    reload(0)
    yield from swap_under_traffic(session, "put", put)
