"""The Python package through forks, signals, restarts and limits, with `serve` and pip."""

import asyncio
import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from harness import DTYPES, assert_right, assert_same_bits, has_gpu, random_rows, reference, wait_until
from harness.docs import doc_block
from harness.machine import PATIENCE_S
from harness.package import ENVIRONMENT, import_package, run_python

matmuld = import_package()

B, A = random_rows(300, 64), random_rows(240, 64)

# What is tested here is the client's own, whichever backend answers.
pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


@pytest.fixture
def daemon(start_daemon):
    return start_daemon({"w": B})


@pytest.fixture
def daemon_on_path(monkeypatch):
    monkeypatch.setenv("PATH", ENVIRONMENT["PATH"])


@contextlib.contextmanager
def frozen(daemon):
    daemon.signal(signal.SIGSTOP)
    try:
        threads = Path(f"/proc/{daemon.pid}/task")
        wait_until(lambda: all("(stopped)" in path.read_text() for path in threads.glob("*/status")))
        yield
    finally:
        daemon.signal(signal.SIGCONT)


def test_children_and_parent_go_on_after_a_fork(daemon):
    forking = multiprocessing.get_context("fork")
    expected, parent_is_done = daemon.gemm(A), forking.Event()
    with matmuld.connect(daemon.socket) as client:
        inherited = [client.gemm(A)]

        def child():
            assert_same_bits(client.gemm(A[::-1]), expected[::-1])
            client.close()
            parent_is_done.wait()
            assert_same_bits(inherited[0], expected)

        children = [forking.Process(target=child) for _ in range(2)]
        for process in children:
            process.start()
        inherited.clear()
        for _ in range(5):
            assert_same_bits(client.gemm(A[1:]), expected[1:])
        parent_is_done.set()
        for process in children:
            process.join()
        assert [process.exitcode for process in children] == [0, 0]
        with pickle.loads(pickle.dumps(client)) as copy:
            assert_same_bits(copy.gemm(A), expected)


def test_after_a_fork_a_result_is_each_sides_own(start_daemon):
    forking = multiprocessing.get_context("fork")
    daemon = start_daemon({"w": random_rows(64, 64)})
    a, parent_wrote = random_rows(600, 64), forking.Event()
    expected = daemon.gemm(a)
    with matmuld.connect(daemon.socket) as client:
        results = [client.gemm(a) for _ in range(3)]
        assert not results[0].flags.owndata

        def child():
            results[0][...] = 1
            parent_wrote.wait()
            assert_same_bits(results[1], expected)
            assert_same_bits(results[2], expected)

        process = forking.Process(target=child)
        process.start()
        results[1][...] = a[::-1]
        client.gemm(results[1], out=results[2])
        parent_wrote.set()
        process.join()
        assert process.exitcode == 0
        assert_same_bits(results[0], expected)
        assert_same_bits(results[2], expected[::-1])
        results.clear()
        assert_same_bits(client.gemm(a), expected)


@pytest.mark.parametrize("rows", [1, 240])
def test_after_a_fork_an_array_from_empty_is_each_sides_own(daemon, rows):
    forking = multiprocessing.get_context("fork")
    expected, parent_wrote = daemon.gemm(A[:rows]), forking.Event()
    with matmuld.connect(daemon.socket) as client:
        a, c = client.empty((rows, 64)), client.empty((rows, 300))
        a[...], c[...] = A[:rows], 0

        def child():
            parent_wrote.wait()
            assert_same_bits(client.gemm(a, out=c), expected)

        process = forking.Process(target=child)
        process.start()
        a[...] = 0
        parent_wrote.set()
        process.join()
        assert process.exitcode == 0
        assert not c.any()
        mappings = Path("/proc/self/maps").read_text().splitlines()
        below = [line for line in mappings if int(line.split("-")[0], 16) <= a.ctypes.data]
        assert " rw-s " in below[-1], "the parent's array is no longer shared with the daemon"


@pytest.mark.parametrize("transport", ["auto", "payload"])
def test_ctrl_c_and_timeouts_end_a_wait_and_spoil_nothing(daemon, transport):
    expected = daemon.gemm(A)
    with matmuld.connect(daemon.socket, transport=transport, spin_us=-1) as client:
        client.gemm(A)
        out = np.zeros_like(expected)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with frozen(daemon):
            with pytest.raises(KeyboardInterrupt):
                # The timer's thread runs only if the wait has let go of the GIL.
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                client.gemm(A, out=out)
            with pytest.raises(matmuld.RequestTimeoutError):
                client.gemm(A, timeout=0.02)
        signal.signal(signal.SIGINT, previous)
        assert_same_bits(client.gemm(A[::-1]), expected[::-1])
        assert not out.any()


def test_a_harmless_signal_ends_no_call(daemon):
    previous = signal.signal(signal.SIGUSR1, lambda *_: daemon.signal(signal.SIGCONT))
    with matmuld.connect(daemon.socket) as client:
        for call in (client.health, lambda: client.gemm(A).shape):
            expected = call()
            with frozen(daemon):
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
                assert call() == expected
    signal.signal(signal.SIGUSR1, previous)


def test_a_call_outlasts_a_restart(daemon):
    with (
        matmuld.connect(daemon.socket, reconnect=60) as client,
        matmuld.connect(daemon.socket, reconnect=0) as hasty,
    ):
        before, a, c = client.gemm(A), client.empty(A.shape), client.empty((240, 300))
        a[...] = A
        daemon.kill()
        with pytest.raises(matmuld.ConnectionLostError, match="start matmuld"):
            hasty.gemm(A)
        restart = threading.Timer(0.05, daemon.start)
        restart.start()
        assert_same_bits(client.gemm(a, out=c), before)
        restart.join()
        assert_same_bits(hasty.gemm(A), before)


def test_asyncio_waits_without_blocking_and_outlasts_a_restart(daemon):
    expected = daemon.gemm(A)

    async def main():
        async with await matmuld.connect_async(daemon.socket, reconnect=60) as client:
            await client.gemm(A[0])
            with frozen(daemon):
                pending = asyncio.gather(*map(client.gemm, A[:10]))
                with pytest.raises(matmuld.RequestTimeoutError):
                    await client.gemm(np.tile(A, (100, 1)), timeout=0.02)  # needs new shared memory
                daemon.kill()
            await asyncio.to_thread(daemon.start)
            assert_same_bits(np.stack(await pending), expected[:10])

    asyncio.run(main())


def test_without_shared_memory_it_goes_on_by_socket(start_daemon):
    daemon = start_daemon({"w": B}, options={"limits.region_bytes": 65536})
    with matmuld.connect(daemon.socket) as client:
        assert_right(client.gemm(A), reference(A, B))
        with pytest.raises(matmuld.Error, match="region_bytes"):
            client.empty((1000, 1000))


def test_the_memory_in_use_is_kept_and_the_stale_is_freed(daemon):
    with matmuld.connect(daemon.socket) as client:
        stale = [client.empty(mebibytes << 19) for mebibytes in (112, 128)]
        stale.clear()
        for mebibytes in (20, 24):
            client.empty(mebibytes << 19)[0] = 7
            assert client.empty(mebibytes << 19)[0] == 7  # a new region would be zeroed


def test_an_idle_client_gives_its_shared_memory_back(start_daemon, monkeypatch):
    monkeypatch.setattr(matmuld._pool, "IDLE_S", 0.05)
    daemon = start_daemon({"w": B[:1]})
    tall = np.zeros((200_000, 64), np.float16)

    def wait_for_little():
        wait_until(lambda: daemon.call("stats")["region_bytes"] < tall.nbytes, "the regions' end", 10)

    async def in_a_loop():
        async with await matmuld.connect_async(daemon.socket) as client:
            await client.reduce(tall, "sum")
            await asyncio.to_thread(wait_for_little)

    with matmuld.connect(daemon.socket) as client:
        client.reduce(tall, "sum")
        wait_for_little()
        held = client.empty(tall.shape)
        time.sleep(0.15)
        assert daemon.call("stats")["region_bytes"] >= held.nbytes
        del held
        wait_for_little()
    asyncio.run(in_a_loop())


def test_a_put_with_no_answer_says_that_its_outcome_is_unknown(start_daemon):
    daemon = start_daemon({"w": {"weights": B, "writable": True}})
    unknown = "outcome of the put is unknown.* version and label"
    with (
        matmuld.connect(daemon.socket, timeout=0.05) as client,
        frozen(daemon),
        pytest.raises(matmuld.RequestTimeoutError, match=unknown),
    ):
        client.put("w", A[:1])
    with matmuld.connect(daemon.socket, reconnect=0) as client:
        with frozen(daemon), pytest.raises(matmuld.ConnectionLostError, match=unknown):
            threading.Timer(0.05, daemon.signal, [signal.SIGKILL]).start()
            client.put("w", A[:1])
        daemon.wait()


@pytest.mark.parametrize("ending", [matmuld.RequestTimeoutError, KeyboardInterrupt])
def test_no_later_call_finishes_a_write_that_was_given_up_half_sent(start_daemon, ending):
    """It would undo whatever had been written on the client's other connections meanwhile."""
    daemon = start_daemon({"w": {"weights": B, "writable": True}})
    large = np.tile(B, (400, 1))
    expected = daemon.gemm(A[:1])
    interrupted = ending is KeyboardInterrupt
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with matmuld.connect(daemon.socket, transport="payload", timeout=None if interrupted else 0.05) as client:
        with frozen(daemon), pytest.raises(ending):
            if interrupted:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            client.put("w", large)
        signal.signal(signal.SIGINT, previous)
        assert_same_bits(client.gemm(A[:1], timeout=PATIENCE_S), expected)


def test_serve_takes_arrays_files_and_entries(backend, daemon_on_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("my weights.npy", B)
    brain, bias = B.astype(DTYPES["bf16"]), np.arange(300.0)
    layer = {"weights": B.T, "layout": "kn", "vectors": {"bias": bias}, "epilogue": "x + bias"}
    with matmuld.serve({"file": "my weights.npy", "brain": brain, "layer": layer}, backend=backend) as client:
        assert_right(client.gemm(A, "file"), reference(A, B))
        assert_right(client.gemm(A.astype(brain.dtype), "brain"), reference(A, brain))
        result = client.gemm(A, "layer")
    assert_right(result, reference(A, B) + bias)

    with (
        pytest.raises(matmuld.StartError, match="column 4"),
        matmuld.serve({"w": {**layer, "epilogue": "x +"}}, backend=backend),
    ):
        pass
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(matmuld.StartError, match="PATH"), matmuld.serve({"w": B}):
        pass


def test_start_keeps_tables_in_a_folder_that_may_move(backend, daemon_on_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python("-c", doc_block("python.md", "python", "matmuld.start(")) == "[8 7]\n"
    Path("tables").rename("moved é")
    with pytest.raises(ValueError, match="state_dir"):
        matmuld.start("moved é", options={"state_dir": "other"})
    earlier = matmuld.start("moved é")
    with matmuld.start("moved é") as client:
        assert not Path(earlier.socket).exists()
        assert matmuld.connect(client.socket).table("items").ids().tolist() == [7, 8, 9]
        monkeypatch.setattr(matmuld._serve, "_running", [])  # as in another process
        monkeypatch.setattr(matmuld._serve, "_LOCK_WAIT_S", 0)
        with pytest.raises(matmuld.StartError, match="another process has a daemon"):
            matmuld.start("moved é")
        monkeypatch.undo()


def test_a_script_with_no_file_open_holds_its_folders_lock(tmp_path):
    script = f"""
import fcntl, os, matmuld
with matmuld.start({str(tmp_path)!r}, backend="cpu"):
    try:
        fcntl.flock(os.open({str(tmp_path)!r}, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print("locked")
"""
    assert run_python("-c", script) == "locked\n"


def test_start_listens_on_a_chosen_socket_unless_it_is_taken(daemon_on_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with matmuld.start(matrices={"w": B}, backend="cpu", options={"socket": "s"}) as client:
        assert client.socket == str(tmp_path / "s")
        with pytest.raises(matmuld.StartError, match="in use"):
            matmuld.start(backend="cpu", options={"socket": "s"})
        with matmuld.connect("s") as other:
            assert_right(other.gemm(A), reference(A, B))
    assert not Path("s").exists()


def test_of_two_starts_on_one_socket_only_one_gets_a_daemon(daemon_on_path, tmp_path, monkeypatch):
    options, popen, winners = {"socket": tmp_path / "s"}, subprocess.Popen, []

    def overtaken(*arguments, **keywords):
        monkeypatch.setattr(subprocess, "Popen", popen)
        winners.append(matmuld.start(tmp_path / "winner", backend="cpu", options=options))
        return popen(*arguments, **keywords)

    monkeypatch.setattr(subprocess, "Popen", overtaken)
    with pytest.raises(matmuld.StartError, match="in use"):
        matmuld.start(tmp_path / "loser", backend="cpu", options=options)
    with winners[0] as winner:
        assert winner.health() == "ready"


@pytest.mark.skipif(has_gpu(), reason="needs a machine whose GPU cannot be used")
def test_start_warns_if_it_leaves_a_gpu_unused(daemon_on_path, monkeypatch):
    monkeypatch.setattr(matmuld._serve, "_GPU_DRIVER_FILES", ["/"])
    with pytest.warns(RuntimeWarning, match=r"runs on the CPU.*matmuld\[cuda\]"), matmuld.start() as client:
        assert client.info()["backend"] == "cpu"
    with pytest.raises(matmuld.StartError):
        matmuld.start(backend="cuda")


def processes_naming(text):
    def command(path):
        with contextlib.suppress(OSError):
            return path.read_bytes()
        return b""

    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if text.encode() in command(path)]


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_serve_leaves_nothing_behind(backend, ending):
    program = f"""
import os, matmuld
with matmuld.serve({{"w": [[1, 2]]}}, backend="cpu") as client:
    print(os.path.dirname(client.socket), flush=True)
    {ending}
"""
    command = [sys.executable, "-c", program]
    folder = subprocess.run(
        command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True
    ).stdout.strip()
    assert "matmuld-" in folder
    wait_until(lambda: not os.path.exists(folder) and not processes_naming(folder), "the daemon's end")


def test_the_manuals_examples(start_daemon):
    daemon = start_daemon({"items": random_rows(1000, 64)})
    serve, in_place, concurrent = (
        doc_block("python.md", "python", key) for key in ("queries = ", "out=c", "async ")
    )
    program = f"{serve}client = matmuld.connect()\n{in_place}{concurrent}print(len(answers), c.any())"
    assert run_python("-c", program, env={"MATMULD_SOCKET": daemon.socket}) == "(8, 1000) (8, 10)\n8 True\n"
