"""libmatmuld against a real daemon. The cases themselves are in tests/clients/c/."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import threading

import numpy as np
import pytest

from harness import BUILD, ROOT, need, random_rows, run, wait_until

PROGRAMS = BUILD / "tests"
EXAMPLES = ROOT / "clients" / "c" / "examples"
SHARED = ("regions", "ring")
EVERY = ("payload", *SHARED)
MATRICES = {
    "w": {"weights": random_rows(40, 24), "label": "one"},
    "big": random_rows(256, 256),
    "table": {"weights": random_rows(2, 2), "writable": True},
}
CASES = {
    "every_option_reaches_the_daemon": EVERY,
    "a_grown_matrix_does_not_overrun_c": EVERY,
    "bits_do_not_depend_on_placement": SHARED,
    "a_deep_pipeline_keeps_its_order": EVERY,
    "mistakes_are_named_and_the_client_goes_on": EVERY,
    "questions_are_answered": ["auto"],
    "buffers_outlive_their_client": EVERY,
    "buffers_never_overlap_and_are_reused": ["auto"],
    "a_busy_buffer_is_not_reused": SHARED,
    "other_threads_free_while_the_client_works_and_closes": ["auto"],
    "a_fork_harms_neither_side": EVERY,
    "running_out_of_descriptors_fails_one_call": ["auto"],
    "device_buffers_are_zeroed_and_usable": SHARED,
    "a_wait_that_ran_out_can_be_resumed": EVERY,
    "abandoning_gives_plain_memory_back": EVERY,
    "setup_that_ran_out_of_time_is_not_repeated": EVERY,
    "a_put_given_up_half_sent_never_takes_effect": ["auto"],
    "a_table_write_given_up_half_sent_ends_the_connection": ["auto"],
    "signals_end_a_wait_only_on_request": EVERY,
    "a_poll_loop_needs_no_other_wait": EVERY,
    "the_steady_path_stays_out_of_malloc_and_the_kernel": EVERY,
    "no_wakeup_is_lost": ["ring"],
}
# A released symbol is never removed, and a new one goes into a new version node.
SYMBOLS = {
    "MATMULD_1": """abandon buffer_alloc buffer_alloc_device buffer_busy buffer_bytes buffer_data buffer_fd
        buffer_free close connect describe gemm health info last_error outstanding poll_fd put release reload
        set_timeout socket_path stats status_name status_retry submit wait""",
    "MATMULD_2": """revert search search_submit table_backup table_create table_delete table_describe
        table_drop table_get table_ids table_import_begin table_import_end table_upsert tables""",
}


def start(starter, **options):
    # No probe and no spinning, so that only a client's wakeup can wake the engine.
    options = {"default_matrix": "w", "spin_us": 0, "health.probe_ms": 3600000, **options}
    return starter(MATRICES, options=options)


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start(start_shared_daemon, **{"limits.pipeline_requests": 4, "limits.pipeline_bytes": 65536})


def run_case(daemon, case, transport):
    environment = {"MATMULD_SOCKET": daemon.socket, "DAEMON_PID": daemon.pid}
    try:
        result = run(PROGRAMS / "client_cases", transport, case, env=environment)
    finally:
        daemon.signal(signal.SIGCONT)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("case", "transport"), [(case, way) for case, ways in CASES.items() for way in ways])
def test_case(daemon, case, transport):
    run_case(daemon, case, transport)


@pytest.mark.cpu_only
def test_transports_under_tight_limits_and_the_daemons_death(start_daemon):
    daemon = start(start_daemon, **{"limits.region_bytes": 300000})
    for transport in ("auto", *EVERY):
        run_case(daemon, "only_the_automatic_transport_falls_back", transport)
    daemon = start(start_daemon)
    run_case(daemon, "a_dead_daemon_is_noticed", "auto")
    assert daemon.wait() == -signal.SIGKILL


@pytest.mark.plain_build
def test_the_short_example_finds_the_default_socket(start_daemon):
    b = np.zeros((2048, 4096), np.float16)
    b[0, 7] = 2
    daemon = start_daemon({"o_proj": b})
    (daemon.folder / "matmuld.sock").symlink_to(daemon.socket)
    result = run(PROGRAMS / "example_one_row", env={"XDG_RUNTIME_DIR": daemon.folder})
    assert re.fullmatch(r"[\d.]+ us a call; c\[0\] = 0x403c\n", result.stdout), result.stderr


@pytest.mark.cpu_only
def test_the_control_loop_survives_a_stall_and_a_restart(start_daemon):
    daemon = start_daemon({"w": random_rows(8, 8)})
    log = daemon.folder / "loop.log"

    def is_served():
        before = daemon.call("stats")["requests"]
        return wait_until(lambda: daemon.call("stats")["requests"] > before + 3, "the loop's requests")

    with log.open("w") as out:
        environment = {"MATMULD_SOCKET": str(daemon.socket)}
        loop = subprocess.Popen([PROGRAMS / "example_control_loop"], stdout=out, stderr=out, env=environment)
    try:
        is_served()
        daemon.signal(signal.SIGSTOP)
        threading.Event().wait(0.02)
        daemon.signal(signal.SIGCONT)
        is_served()
        assert "lost the daemon" not in log.read_text()
        daemon.kill()
        daemon.start()
        is_served()
    finally:
        loop.terminate()
    assert loop.wait() == 0, log.read_text()
    assert re.search(r"connected\n.*lost the daemon: .*connected\n", log.read_text(), re.DOTALL)


def test_the_docs_show_the_example_as_it_is():
    page = (ROOT / "docs" / "clients.md").read_text()
    short = (EXAMPLES / "one_row.c").read_text()
    assert short in page
    assert len(short.splitlines()) < 30


def test_no_daemon_is_explained(tmp_path):
    for path, remedy in ((tmp_path / "none", "start matmuld"), (tmp_path / ("x" * 108), "107 bytes")):
        result = run(PROGRAMS / "example_one_row", env={"MATMULD_SOCKET": path})
        assert result.returncode == 1
        assert f"cannot connect to {path} (" in result.stderr
        assert remedy in result.stderr


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "is this the right socket?"),
        (b'{"ok":true,"region":1', "the daemon closed the connection"),
        (b'{"ok":true}\n', "lacks its region"),
        (
            json.dumps({"ok": False, "error": {"code": "new", "message": "né \U0001f642"}}).encode() + b"\n",
            "né",
        ),
    ],
)
def test_a_strange_peer_is_explained(tmp_path, monkeypatch, answer, message):
    def serve():
        with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
            connection.recv(1000)
            for byte in answer:
                connection.send(bytes([byte]))

    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("peer")
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        result = run(PROGRAMS / "example_one_row", env={"MATMULD_SOCKET": "peer"})
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.plain_build
def test_the_exported_symbols_are_pinned():
    def defined(*arguments):
        lines = run(need("nm"), "--defined-only", "--extern-only", *arguments).stdout.splitlines()
        return {line.split()[2] for line in lines if len(line.split()) == 3} - set(SYMBOLS)

    nodes = {f"mmd_{name}": node for node, names in SYMBOLS.items() for name in names.split()}
    names = set(nodes)
    assert defined("--dynamic", BUILD / "lib" / "libmatmuld.so") == {
        f"{name}@@{nodes[name]}" for name in names
    }
    if (archive := BUILD / "lib" / "libmatmuld.a").exists():
        assert defined(archive) == names
