"""Reload and put change what is served wholly or not at all, and never under a request."""

import contextlib
import fcntl
import itertools
import os
import re
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from harness import (
    SANITIZER,
    StartError,
    assert_right,
    assert_same_bits,
    random_rows,
    reference,
    run,
    wait_until,
)
from harness.wire import dtype_name

A = random_rows(2, 64)
FIRST, SECOND, THIRD = (random_rows(48, 64, seed=seed) for seed in range(3))
BIAS = random_rows(1, 48, "f32")[0]


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon({"w": FIRST}, http=True)


@pytest.fixture
def wire(daemon):
    with daemon.connect() as wire:
        yield wire


@pytest.fixture
def serve(daemon, wire):
    def serve(matrices, **config):
        daemon.write_config(matrices, config)
        return wire.request({"op": "reload"})

    serve({"left_over": FIRST}).check()
    return serve


def served(wire):
    return {matrix["name"]: matrix for matrix in wire.call("info")["matrices"]}


def counts(reply):
    return reply.check()["loaded"], reply["kept"], reply["removed"]


def put(wire, b, matrix="w", tail=b"", **fields):
    """Unsaved, so that it does not outlast its test in the shared daemon."""
    header = {"op": "put", "matrix": matrix, "shape": b.shape, "dtype": dtype_name(b), "durable": False}
    return wire.request({**header, **fields}, b.tobytes() + tail)


def save_by_rename(path, array):
    np.save(path.with_suffix(".new.npy"), array)
    path.with_suffix(".new.npy").rename(path)


def kernel_tells_of_writers(path_being_written):
    with path_being_written.open("rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def meanwhile(step):
    """Repeats `step` on another thread, at least once."""
    stop = threading.Event()

    def repeat():
        step()
        while not stop.is_set():
            step()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        repeating.result()


def test_a_reload_adds_replaces_keeps_and_removes(serve, wire, tmp_path):
    np.save(tmp_path / "stays.npy", FIRST)
    stays = {"file": tmp_path / "stays.npy"}
    serve({"stays": stays, "changes": FIRST, "goes": FIRST}).check()
    reply = serve({"stays": stays, "changes": SECOND, "comes": THIRD}, default_matrix="comes")
    assert counts(reply) == (2, 1, 1)
    assert list(served(wire)) == ["changes", "comes", "stays"]
    for fields, b in [({"matrix": "stays"}, FIRST), ({"matrix": "changes"}, SECOND), ({}, THIRD)]:
        assert_right(wire.gemm(A, **fields), reference(A, b))


def test_a_failed_reload_changes_nothing(daemon, serve, wire):
    serve({"a": FIRST, "b": FIRST}).check()
    before = served(wire)
    reply = serve({"a": SECOND, "new": SECOND, "z": np.full((1, 1), np.nan)})
    assert (reply.code, "NaN" in reply.message) == ("reload_failed", True)
    assert "absent.npy" in serve({"never_begun": SECOND, "z": {"file": "absent.npy"}}).message
    assert "never_begun" not in daemon.log
    daemon.config_path.write_text("{,}")
    assert "line 1" in wire.request({"op": "reload"}).message
    assert served(wire) == before
    assert_right(wire.gemm(A, matrix="a"), reference(A, FIRST))


def test_every_file_of_a_matrix_is_watched_whatever_its_size_and_mtime(serve, wire, tmp_path):
    np.save(tmp_path / "w.npy", FIRST)
    np.save(tmp_path / "b.npy", BIAS)
    entry = {"file": tmp_path / "w.npy", "vectors": {"b": {"file": tmp_path / "b.npy"}}, "epilogue": "x + b"}
    serve({"w": entry}).check()
    assert counts(serve({"w": entry})) == (0, 1, 0)
    for name, array in [("w.npy", SECOND), ("b.npy", -BIAS)]:
        before = (tmp_path / name).stat()
        np.save(tmp_path / name, array)
        os.utime(tmp_path / name, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert counts(wire.request({"op": "reload"})) == (1, 0, 0)
    assert_right(wire.gemm(A), reference(A, SECOND) - BIAS)
    assert counts(serve({"w": {**entry, "label": "new"}})) == (1, 0, 0)
    assert served(wire)["w"]["label"] == "new"


def test_sighup_reloads(daemon, wire):
    daemon.write_config({"by_signal": SECOND})
    daemon.signal(signal.SIGHUP)
    wait_until(lambda: list(served(wire)) == ["by_signal"], "the reload")


def test_options_that_need_a_restart_are_named(daemon, serve, wire):
    reply = serve({"w": FIRST}, spin_us=5, limits={"regions": 3}, default_matrix="w").check()
    assert re.findall(r"[\w.]+", str(reply["needs_restart"])) == ["spin_us", "limits.regions"]
    assert "need a restart to take effect: spin_us, limits.regions" in daemon.log
    assert wire.call("info")["limits"]["regions"] == 1024
    assert not serve({"w": FIRST}).check().header.get("needs_restart")


@pytest.mark.plain_build
def test_a_file_rewritten_during_a_load_is_never_half_served(serve, wire, tmp_path):
    path = tmp_path / "w.npy"
    contents = [np.full((8192, 1024), value, "f2") for value in (1, 2)]
    np.save(path, contents[0])
    serve({"w": {"file": path}}).check()
    turns = itertools.count()

    def rewrite():
        turn = next(turns)
        with path.open("r+b") as file:
            np.save(file, contents[turn % 2])
        time.sleep(0.012 + 0.002 * (turn % 6))  # about as long as a load waits before it begins

    with meanwhile(rewrite):
        for i in range(12):
            reply = serve({"w": {"file": path, "label": str(i)}})
            assert reply["ok"] or "rename them into place" in reply.message
            assert len(np.unique(wire.gemm(np.ones((1, 1024), "f2")))) == 1


def test_a_writer_that_stalls_halfway_fails_the_reload(serve, wire, tmp_path):
    np.save(tmp_path / "w.npy", FIRST)
    serve({"w": {"file": tmp_path / "w.npy"}}).check()
    with (tmp_path / "w.npy").open("r+b", buffering=0) as file:
        if not kernel_tells_of_writers(tmp_path / "w.npy"):
            pytest.skip("this file system has no leases")
        file.seek(-SECOND.nbytes, os.SEEK_END)
        file.write(SECOND[:24].tobytes())
        reply = wire.request({"op": "reload"})
        assert not reply["ok"]
        assert (reply.code, "open for writing" in reply.message) == ("reload_failed", True)
        assert_right(wire.gemm(A), reference(A, FIRST))
        file.write(SECOND[24:].tobytes())
    wire.call("reload")
    assert_right(wire.gemm(A), reference(A, SECOND))


def test_renaming_a_file_into_place_never_fails_a_reload(serve, wire, tmp_path):
    save_by_rename(tmp_path / "w.npy", FIRST)

    def replace():
        save_by_rename(tmp_path / "w.npy", SECOND)
        time.sleep(0.002)

    with meanwhile(replace):
        for _ in range(4):
            serve({"w": {"file": tmp_path / "w.npy"}}).check()
    wire.call("reload")
    assert_right(wire.gemm(A), reference(A, SECOND))


def test_a_start_on_a_file_that_is_being_written_may_be_retried(start_daemon, tmp_path):
    np.save(tmp_path / "w.npy", FIRST)
    with (tmp_path / "w.npy").open("r+b"):
        if not kernel_tells_of_writers(tmp_path / "w.npy"):
            pytest.skip("this file system has no leases")
        with pytest.raises(StartError, match="open for writing") as failure:
            start_daemon({"w": tmp_path / "w.npy"})
    assert failure.value.status == os.EX_TEMPFAIL


@pytest.mark.parametrize("root", ["/dev/shm", None])
@pytest.mark.parametrize("name", ["w.npy", "b.npy"])
def test_an_edit_through_a_mapping_is_seen(serve, wire, root, name):
    with tempfile.TemporaryDirectory(dir=root) as folder:
        files = {"w.npy": FIRST, "b.npy": BIAS}
        for key, array in files.items():
            np.save(f"{folder}/{key}", array)
        serve(
            {
                "w": {
                    "file": f"{folder}/w.npy",
                    "vectors": {"b": {"file": f"{folder}/b.npy"}},
                    "epilogue": "x + b",
                }
            }
        ).check()
        assert counts(wire.request({"op": "reload"})) == (0, 1, 0)
        mapped = np.load(f"{folder}/{name}", mmap_mode="r+")
        files[name] = -np.array(mapped)  # reading first is what keeps tmpfs from noting the write
        mapped[:] = files[name]
        del mapped
        assert counts(wire.request({"op": "reload"})) == (1, 0, 0)
    assert_right(wire.gemm(A), reference(A, files["w.npy"]) + files["b.npy"])


def test_a_new_label_reads_no_weights(daemon, serve, wire, tmp_path):
    def bytes_read():
        return int(Path(f"/proc/{daemon.pid}/io").read_text().split()[1])

    if run("stat", "-fc%T", tmp_path).stdout.strip() == "tmpfs":
        pytest.skip("a file in memory is always read again")
    b = random_rows(2048, 64)
    np.save(tmp_path / "w.npy", b)
    version = None
    for label in ("a", "b", "c"):
        before = bytes_read()
        serve({"w": {"file": tmp_path / "w.npy", "label": label}}).check()
        assert (bytes_read() - before > b.nbytes) == (version is None)
        version = version or served(wire)["w"]["version"]
        assert_right(wire.gemm(A, version=version, label=label), reference(A, b))


def test_a_put_has_the_version_of_the_same_weights_in_a_file(serve, wire):
    serve({"w": {"weights": FIRST, "writable": True, "label": "old"}, "twin": SECOND}).check()
    version = put(wire, SECOND, label="new").check()["version"]
    assert version == served(wire)["twin"]["version"]
    assert_right(wire.gemm(A, matrix="w", version=version, label="new"), reference(A, SECOND))
    wire.send_gemm(A, matrix="w", label="old")
    assert wire.receive().code == "version_mismatch"


def test_a_put_takes_f32_another_shape_and_a_region(serve, wire):
    serve(
        {"w": {"weights": FIRST, "writable": True, "label": "old"}, "other": FIRST}, default_matrix="w"
    ).check()
    tall = random_rows(3001, 300, "f32")
    version = put(wire, tall).check()["version"]
    a = random_rows(2, 300)
    assert_right(wire.gemm(a), reference(a, tall.astype("f2")))
    assert not served(wire)["w"]["label"]

    region, memory = wire.alloc(16 + tall.size * 2)
    memory[16:] = tall.astype("f2").tobytes()
    place = {"in": {"region": region, "offset": 16}}
    assert (
        wire.call("put", matrix="w", shape=tall.shape, dtype="f16", durable=False, **place)["version"]
        == version
    )


def test_a_put_gets_the_epilogue_and_the_scaling_of_its_matrix(serve, wire):
    treatment = {"vectors": {"b": BIAS}, "epilogue": "x + b", "normalize": True, "writable": True}
    serve({"w": {"weights": FIRST, **treatment}, "twin": {"weights": SECOND, **treatment}}).check()
    assert (
        put(wire, SECOND, tail=BIAS.tobytes(), vectors=["b"]).check()["version"]
        == served(wire)["twin"]["version"]
    )
    assert_same_bits(wire.gemm(A, matrix="w"), wire.gemm(A, matrix="twin"))


def test_a_refused_put_changes_nothing(serve, wire):
    serve({"w": {"weights": FIRST, "writable": True}, "fixed": FIRST}).check()
    before = served(wire)
    spoilt = SECOND.copy()
    spoilt[47, 63] = np.inf
    for reply, code, words in [
        (put(wire, SECOND, "fixed"), "forbidden", '"writable"'),
        (put(wire, SECOND, "absent"), "unknown_matrix", "fixed, w"),
        (put(wire, random_rows(48, 64, "bf16")), "dtype_mismatch", "bf16"),
        (put(wire, spoilt), "bad_request", "row 47, column 63"),
    ]:
        assert (reply.code, words in reply.message) == (code, True), reply
    assert put(wire, SECOND[:0]).code in ("shape_mismatch", "bad_request")
    assert served(wire) == before


@pytest.mark.cpu_only
def test_products_regions_puts_and_a_stop_do_not_wait_for_a_load(start_daemon):
    daemon = start_daemon({"w": {"weights": FIRST, "writable": True}})
    endless = {f"m{i}": {"random": "512x1024"} for i in range(4000)}
    daemon.write_config({"w": {"weights": FIRST, "writable": True, "label": "new"}, **endless})
    with daemon.connect() as reloader, daemon.connect() as wire:
        reloader.send({"op": "reload"})
        daemon.wait_log('matrix "m0": loaded')
        wire.alloc(4096)
        put(wire, SECOND, durable=True).check()
        assert_right(wire.gemm(A), reference(A, SECOND))
        loading = wire.call("health")["loading"]
        assert (loading["matrix"], loading["count"]) == (f"m{loading['index'] - 2}", 4001)
        daemon.stop()
        assert reloader.receive().code == "unavailable"


@pytest.mark.cpu_only
def test_reloads_and_puts_side_by_side_lose_no_put(start_daemon):
    entry = {"weights": FIRST, "writable": True}
    daemon = start_daemon({"w": entry, "slow": {"random": "1x1"}})
    turns = itertools.count()

    def reload():
        turn = next(turns)
        changed = {"file": "w.safetensors", "writable": True, "epilogue": "x" + " + 0" * (turn % 2)}
        daemon.write_config({"w": changed, "slow": {"random": f"64x1024:{turn}"}})
        daemon.call("reload")

    with daemon.connect() as wire, meanwhile(reload):
        for i in range(10 if SANITIZER else 60):
            b = (SECOND, THIRD)[i % 2]
            put(wire, b, durable=True, label=str(i)).check()
            time.sleep(0.002)
            assert_right(wire.gemm(A, matrix="w", label=str(i)), reference(A, b))


def footprint(daemon):
    """Resident bytes, device bytes and descriptors."""
    pages = int(Path(f"/proc/{daemon.pid}/statm").read_text().split()[1])
    device = re.search(rb"^matmuld_device_memory_bytes (\S+)", daemon.http("/metrics").body, re.MULTILINE)
    files = [os.path.realpath(link) for link in Path(f"/proc/{daemon.pid}/fd").iterdir()]
    return pages * os.sysconf("SC_PAGESIZE"), float(device[1]), sum(name.endswith(".npy") for name in files)


def test_reloads_under_traffic_keep_replies_true_and_memory_flat(daemon, serve, wire, tmp_path):
    """MATMULD_RELOADS=1000 makes this the long run: that many good reloads, and a fifth as many that fail."""
    reloads = int(os.environ.get("MATMULD_RELOADS", "4" if SANITIZER else "30"))
    contents = [random_rows(64 if SANITIZER else 512, 512, seed=seed) for seed in range(2)]
    for i, content in enumerate(contents):
        np.save(tmp_path / f"{i}.npy", content)
    np.save(tmp_path / "bad.npy", np.vstack([contents[0][1:], np.full((1, 512), np.nan, "f2")]))
    a = random_rows(1, 512)

    def cycle(count):
        for i in range(count):
            good = {"w": {"file": tmp_path / f"{i % 2}.npy", "label": str(i % 2)}}
            if i % 5 == 0:
                assert serve({**good, "z": {"file": tmp_path / "bad.npy"}}).code == "reload_failed"
            assert counts(serve(good))[0] == 1
            yield served(wire)["w"]["version"]

    expected = {version: (str(i), wire.gemm(a)) for i, version in enumerate(cycle(2))}
    for label, result in expected.values():
        assert_right(result, reference(a, contents[int(label)]))

    def multiply():
        client.send_gemm(a)
        reply = client.receive().check()
        assert reply["label"] == expected[reply["version"]][0]
        assert_same_bits(reply.array, expected[reply["version"]][1])

    with daemon.connect() as client, meanwhile(multiply):
        assert set(cycle(6)) == set(expected)
        host_before, device_before, _ = footprint(daemon)
        assert set(cycle(reloads)) == set(expected)
    wait_until(lambda: footprint(daemon)[1] <= device_before, "old versions to be freed")
    host_after, device_after, open_files = footprint(daemon)
    print(f"host {host_before} -> {host_after} bytes, device {device_before:.0f} -> {device_after:.0f}")
    assert open_files == 0
    assert SANITIZER or host_after - host_before < 8 * 2**20
