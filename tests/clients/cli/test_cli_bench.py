"""matmulctl bench: what it counts, and that it cannot be fooled by wrong or stale results."""

import contextlib
import itertools
import json
import os
import pty
import re
import signal
import socketserver
import subprocess
import sys
import threading
import time
import xml.etree.ElementTree

import numpy as np
import pytest

from harness import MATMULCTL, ROOT, frame, run, wait_until


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    matrices = {"r": {"random": "40x24"}, "other": {"random": "9x7:3", "dtype": "bf16"}}
    matrices["single"] = {"random": "33x300", "dtype": "f32"}
    return start_shared_daemon(matrices, config={"default_matrix": "r"})


def bench(socket, *flags):
    return run(MATMULCTL, "bench", "--socket", socket, "--warm-up", 0, *flags)


def runs(socket, *flags):
    result = bench(socket, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["runs"]


@pytest.mark.parametrize("transport", ["payload", "regions", "ring"])
def test_each_height_gets_a_run_that_counts_all_clients(daemon, transport):
    flags = ["--heights", "1,200", "--clients", 2, "--depth", 3, "--requests", 10, "--random-seed", 0]
    short, tall = runs(daemon.socket, "--transport", transport, *flags)
    assert (short["heights"], short["requests"], short["rows"], short["checked_rows"]) == ([1], 20, 20, 20)
    assert (tall["heights"], tall["requests"], tall["rows"], tall["checked_rows"]) == ([200], 20, 4000, 100)
    assert 0 < short["p50_us"] <= short["p90_us"] <= short["p99_us"] <= short["p999_us"] <= short["max_us"]
    assert tall["mean_batch_rows"] > 1


def test_heights_and_matrices_can_take_turns(daemon):
    flags = [
        "-m",
        "r",
        "-m",
        "other",
        "--heights",
        "1,9",
        "--mix",
        "--requests",
        8,
        "--top-k",
        3,
        "--spin-us",
        0,
    ]
    (mixed,) = runs(daemon.socket, *flags)
    assert (mixed["heights"], mixed["rows"]) == ([1, 9], 40)


def test_a_fixed_rate_sends_the_whole_schedule_and_no_sooner(daemon):
    (paced,) = runs(daemon.socket, "--rate", 200, "--seconds", 0.1, "--clients", 2, "--reduce", "sum")
    assert paced["requests"] + paced["unsent"] == 20
    assert paced["seconds"] >= 0.1


@pytest.mark.parametrize("flags", [[], ["--top-k", 2], ["--out-dtype", "f16"], ["--out-dtype", "bf16"]])
def test_an_f32_matrix_is_checked_against_float64(daemon, flags):
    (only,) = runs(daemon.socket, "-m", "single", "--random-seed", 0, "--heights", 3, "--requests", 4, *flags)
    assert only["checked_rows"] == 12


def test_float64_tells_one_random_matrix_from_another(daemon):
    assert runs(daemon.socket, "-m", "other", "--random-seed", 3, "--top-k", 2, "--requests", 1)
    result = bench(daemon.socket, "-m", "other", "--random-seed", 4, "--requests", 1)
    assert result.returncode == 3
    assert "in float64" in result.stderr


@pytest.mark.cpu_only
def test_a_search_that_misses_the_last_rows_is_caught(start_daemon):
    daemon = start_daemon({"blind": {"random": "40x24", "epilogue": "n < 39 ? x : -inf"}})
    result = bench(daemon.socket, "--random-seed", 0, "--top-k", 2, "--requests", 1)
    assert result.returncode == 3
    assert "as the best score, but column 39" in result.stderr


def test_a_terminal_shows_progress_and_an_interrupt_still_reports(daemon):
    ours, theirs = pty.openpty()
    command = [MATMULCTL, "bench", "--socket", daemon.socket, "--seconds", "1000", "--rate", "100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, text=True) as process:
        os.close(theirs)
        try:
            wait_until(lambda: re.search(rb" [1-9]\d* requests", os.read(ours, 4096)), "a progress line")
        finally:
            process.send_signal(signal.SIGINT)
        table = process.communicate()[0]
    os.close(ours)
    assert process.returncode == 0
    assert "p99.9 us" in table


@contextlib.contextmanager
def pretend_daemon(path, tamper):
    """Serves a 4 x 4 identity. `tamper(count, result)` gives each result's bytes and version."""
    matrix = {"name": "i", "shape": [4, 4], "dtype": "f16", "version": "0" * 16, "label": None}
    info = {"protocol": 1, "default_matrix": "i", "matrices": [matrix], "rows": 0, "batches": 0}
    counter = itertools.count()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(ConnectionError):
                for request in map(json.loads, self.rfile):
                    reply, result = {"ok": True, **info}, None
                    if request["op"] == "gemm":
                        result, version = tamper(next(counter), self.rfile.read(request["bytes"]))
                        reply = {
                            "ok": True,
                            "shape": request["shape"],
                            "dtype": "f16",
                            "version": f"{version:016x}",
                        }
                    self.wfile.write(frame(reply, result))

    with socketserver.ThreadingUnixStreamServer(str(path), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield [path, "--transport", "payload"]
        finally:
            server.shutdown()
            thread.join()


def honest(count, result):
    return result, 0


def new_version(count, result):
    return (result, 0) if count < 50 else (bytes(byte ^ 1 for byte in result), 1)


def one_wrong_bit(count, result):
    return (result[:-1] + bytes([result[-1] ^ 1]) if count == 50 else result), 0


def stale():
    """From some point on, each slot keeps getting an answer that was right for it once."""
    kept = {}
    return lambda count, result: (kept.setdefault(count % 2, result) if count >= 50 else result, 0)


@pytest.mark.parametrize(
    ("tamper", "height", "status"),
    [(honest, 2, 0), (new_version, 2, 0), (one_wrong_bit, 2, 3), (stale(), 1, 3), (stale(), 100, 3)],
)
def test_wrong_and_stale_results_are_caught(tmp_path_factory, tamper, height, status):
    with pretend_daemon(tmp_path_factory.mktemp("s") / "s", tamper) as target:
        result = bench(*target, "--heights", height, "--requests", 21)
    assert result.returncode == status, result.stderr
    assert ("WRONG RESULT" in result.stderr) == (status == 3)


def test_a_stall_counts_against_every_request_that_it_delays(tmp_path_factory):
    def stall_once(count, result):
        time.sleep(0.3 if count == 35 else 0)
        return result, 0

    with pretend_daemon(tmp_path_factory.mktemp("s") / "s", stall_once) as target:
        (paced,) = runs(*target, "--rate", 1000, "--requests", 20)
    assert paced["p50_us"] > 250_000


@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_the_suite_runs_its_sections_and_draws_the_chart(backend, tmp_path):
    flags = ["--backend", backend, "--out", tmp_path, "--longer", 0.2, "--skip", "cpu", "--skip", "python"]
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).standard_normal((5000, 32), np.float32))
    embeddings = {"MATMULD_BENCH_EMBEDDINGS": tmp_path / "rows.npy"}
    result = run(sys.executable, ROOT / "bench" / "run.py", *flags, env=embeddings, timeout=170)
    assert result.returncode == 0, result.stdout + result.stderr
    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    assert all(section["figures"] for section in sections if not section["name"].startswith("kernels"))
    chart = xml.etree.ElementTree.parse(tmp_path / "latency.svg")
    assert len(chart.findall("{*}polyline")) == 2
