"""The list of sections, and the running of one so that its failure costs no other."""

import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from suite import (
    exact_search,
    growth,
    health,
    http_trip,
    kernels,
    layers,
    one_row,
    overload,
    puts,
    python_client,
    rings,
    serving,
    tables,
)
from suite.figures import Figure
from suite.programs import BenchError, Skipped
from suite.session import Session


@dataclass(frozen=True)
class Section:
    name: str
    group: str
    measure: Callable[[Session], Iterator[Figure]]
    timeout_s: float
    summary: str


SECTIONS = [
    Section("start", "core", serving.start, 30, "time to ready, and GPU memory"),
    Section("one-row", "core", rings.one_row, 60, "M=1 and 8 on a ring and on regions, against cuBLASLt"),
    Section("heights", "core", rings.heights, 60, "the workload's heights on a ring, against cuBLASLt"),
    Section("shapes", "core", one_row.shapes, 60, "one row on five other shapes, against cuBLASLt"),
    Section(
        "kinds", "core", one_row.kinds, 30, "f32 and normalised rows, two matrices in turn, and a top 10"
    ),
    Section("f32", "core", one_row.f32, 60, "f32 matrices, against cuBLASLt in f32"),
    Section("paced", "core", rings.paced, 45, "a row every 1 to 100 ms, and at random times"),
    Section("payload", "core", serving.payload, 20, "rows through the socket, against cuBLASLt"),
    Section(
        "pipelined", "core", rings.pipelined, 20, "many processes pipelining single rows, against the link"
    ),
    Section("stream", "core", rings.stream, 20, "the largest height, alone and beside single rows"),
    Section("idle", "core", serving.idle, 15, "CPU and GPU use with no traffic"),
    Section("alternating", "core", rings.alternating, 30, "mixed traffic, against no resident kernel"),
    Section("server", "core", serving.server, 60, "payloads against an asyncio and PyTorch server"),
    Section("kernels-warm", "kernels", kernels.warm, 60, "kernel time against cuBLASLt, B in the cache"),
    Section("kernels-cold", "kernels", kernels.cold, 60, "the same with B not in the cache"),
    Section("kernels-shapes", "kernels", kernels.shapes, 90, "the same for seven other shapes"),
    Section("swap", "service", serving.swap, 30, "a 2 kHz client while its matrix is replaced each second"),
    Section("puts", "host", puts.puts, 90, "a durable put, against an unsaved one and a plain write"),
    Section("tables", "host", tables.tables, 240, "a table's import, restart, memory and writes"),
    Section("http", "service", http_trip.http_trip, 20, "one row over KServe, and what HTTP itself costs"),
    Section("health", "service", health.health, 30, "/health while starting and under load"),
    Section("overload", "limits", overload.overload, 40, "ten times the payloads that its memory holds"),
    Section("overload-http", "limits", overload.overload_http, 40, "the same for KServe requests"),
    Section("scale", "limits", growth.scale, 60, "ten times the usual rows, connections and matrices"),
    Section("epilogue", "layers", layers.epilogue, 20, "what bias and GELU add"),
    Section("top-k", "layers", layers.top_k, 60, "the top 10, against PyTorch"),
    Section("search", "layers", layers.search, 60, "many clients searching one table, and its reload"),
    Section("huge", "layers", layers.huge, 90, "the top 10 of a matrix past 2^32 elements"),
    Section("exact-wide", "exact", exact_search.wide, 120, "a table of wide rows, against cuVS; filters"),
    Section("exact-narrow", "exact", exact_search.narrow, 90, "ten times as many narrow rows, against cuVS"),
    Section("exact-real", "exact", exact_search.real, 90, "real embeddings from a .npy file, against cuVS"),
    Section("exact-others", "exact", exact_search.others, 120, "the same against Faiss GPU and FlashLib"),
    Section("exact-cpu", "host", exact_search.cpu, 120, "a table on the CPU backend, against faiss-cpu"),
    Section("python", "clients", python_client.python_client, 90, "the Python package, against PyTorch"),
    Section("cpu", "host", kernels.cpu, 60, "the CPU backend's arithmetic, against OpenBLAS"),
]


@dataclass
class Outcome:
    name: str
    status: str = "done"  # or "skipped" or "failed"
    reason: str = ""
    seconds: float = 0
    figures: list[Figure] = field(default_factory=list)


def run_section(section: Section, session: Session, patience: float) -> Outcome:
    """Figures from before a failure are kept. After one, the next section gets a new daemon."""
    timeout_s = section.timeout_s * patience

    def give_up(*_: object) -> None:
        raise BenchError(f"no end after {timeout_s:g} s")

    outcome = Outcome(section.name)
    judged = session.on_gpu or section.group == "host"  # the other targets are a GPU's
    began = time.monotonic()
    signal.signal(signal.SIGALRM, give_up)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, timeout_s)
            for figure in section.measure(session):
                outcome.figures.append(figure if judged else replace(figure, target=None))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except Skipped as reason:
        outcome.status, outcome.reason = "skipped", str(reason)
    except Exception as error:
        outcome.status, outcome.reason = "failed", f"{type(error).__name__}: {error}"
        session.stop()
    outcome.seconds = time.monotonic() - began
    return outcome
