"""A put that was acknowledged is what is served, until the configured weights change or it is reverted."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from harness import (
    MATMULCTL,
    MATMULD,
    StartError,
    assert_right,
    dtype_name,
    need,
    random_rows,
    reference,
    run,
)

A = random_rows(2, 64)
FILE, FIRST, SECOND = (random_rows(48, 64, seed=seed) for seed in range(3))
BIAS, GAIN = random_rows(2, 48, "f32")
WRITABLE = {"weights": FILE, "writable": True, "label": "file"}
BIASED = {**WRITABLE, "vectors": {"bias": BIAS}, "epilogue": "x + bias"}
FIXTURES = Path(__file__).with_name("state_folders")


def put(daemon, b, vectors=None, matrix="w", **fields):
    if vectors is not None:
        fields["vectors"] = list(vectors)
    payload = b"".join(array.tobytes() for array in [b, *(vectors or {}).values()])
    with daemon.connect() as wire:
        return wire.request(
            {"op": "put", "matrix": matrix, "shape": b.shape, "dtype": dtype_name(b), **fields}, payload
        )


def served(daemon, name="w"):
    return next(matrix for matrix in daemon.call("info")["matrices"] if matrix["name"] == name)


def assert_serves(daemon, b, source, bias=0):
    assert served(daemon)["source"] == source
    assert_right(daemon.gemm(A, matrix="w"), reference(A, b) + bias)


def restart(daemon):
    daemon.kill()
    daemon.start()


def reload(daemon):
    daemon.call("reload")


def edit_entry(daemon, **keys):
    config = json.loads(daemon.config_path.read_text())
    config["matrices"]["w"].update(keys)
    daemon.config_path.write_text(json.dumps(config))


def saved_files(daemon):
    return sorted(path.name for path in daemon.state_dir.glob("*/puts/*"))


@pytest.mark.parametrize("again", [restart, reload])
def test_a_put_outlives_all_but_new_configured_weights(start_daemon, again):
    daemon = start_daemon({"w": BIASED})
    path = daemon.folder / "w.safetensors"
    version = put(daemon, FIRST, {"bias": GAIN}, label="put").check()["version"]

    def copy_in_another_format():
        np.save(daemon.folder / "copy.npy", FILE)
        edit_entry(daemon, file="copy.npy")

    for change in [
        lambda: None,
        lambda: (path.touch(), path.chmod(0o600), os.link(path, daemon.folder / "link")),
        lambda: edit_entry(daemon, label="other"),
        lambda: safetensors.numpy.save_file({"t": -BIAS}, daemon.folder / "w.bias.safetensors"),
        copy_in_another_format,
    ]:
        change()
        again(daemon)
        assert [served(daemon)[key] for key in ("version", "label")] == [version, "put"]
    assert_serves(daemon, FIRST, "put", GAIN)

    np.save(daemon.folder / "more.npy", BIAS)
    vectors = {"more": {"file": "more.npy"}, "bias": {"file": "w.bias.safetensors"}}
    edit_entry(daemon, vectors=vectors, epilogue="x + more - bias", dtype="f32", writable=False)
    again(daemon)
    assert_serves(daemon, FIRST, "put", BIAS - GAIN)

    for content in (SECOND, FILE):  # the put does not come back with the weights that it replaced
        np.save(daemon.folder / "copy.npy", content)
        again(daemon)
        assert_serves(daemon, content, "config", 2 * BIAS)
    assert saved_files(daemon) == []


@pytest.mark.cpu_only
def test_a_put_wins_over_a_change_to_the_file_from_before_it(start_daemon):
    daemon = start_daemon({"w": WRITABLE})
    safetensors.numpy.save_file({"t": SECOND}, daemon.folder / "w.safetensors")
    put(daemon, FIRST).check()
    for again in (reload, restart):
        again(daemon)
        assert_serves(daemon, FIRST, "put")


def test_an_unsaved_put_leaves_the_disk_alone_and_revert_ends_any(start_daemon):
    daemon = start_daemon({"w": WRITABLE})
    put(daemon, SECOND, durable=False).check()
    assert not daemon.state_dir.exists()
    put(daemon, FIRST).check()
    put(daemon, SECOND, durable=False).check()
    (daemon.folder / "w.safetensors").touch()
    edit_entry(daemon, label="newer")
    reload(daemon)
    assert_serves(daemon, SECOND, "unsaved_put")
    restart(daemon)
    assert_serves(daemon, FIRST, "put")

    assert daemon.call("revert", matrix="w")["label"] == "newer"
    assert_serves(daemon, FILE, "config")
    restart(daemon)
    assert_serves(daemon, FILE, "config")


def test_a_put_must_give_every_vector_and_name_a_kn_layout(start_daemon):
    entry = {
        **BIASED,
        "weights": FILE.T,
        "layout": "kn",
        "vectors": {"bias": BIAS, "gain": GAIN},
        "epilogue": "gain * x + bias",
    }
    daemon = start_daemon({"w": entry, "plain": WRITABLE})
    both = {"gain": GAIN, "bias": BIAS}
    for reply, words in [
        (put(daemon, FIRST, both), "must name its layout"),
        (put(daemon, FIRST, layout="nk"), '("bias", "gain") in "vectors"'),
        (put(daemon, FIRST, {"bias": BIAS, "gian": GAIN}, layout="nk"), 'gives "bias", "gian"'),
        (put(daemon, FIRST, {**both, "gain": GAIN * np.nan}, layout="nk"), 'vector "gain": the value at 0'),
        (put(daemon, FIRST, both, "plain"), "it has none"),
    ]:
        assert (reply.code, words in reply.message) == ("bad_request", True), reply
    assert saved_files(daemon) == []

    tall = random_rows(9001, 64, "f32")  # in several of the daemon's buffers
    gain, bias = random_rows(2, 9001, "f32")
    version = put(daemon, tall, {"bias": bias, "gain": gain}, layout="nk").check()["version"]
    assert put(daemon, tall.T, {"gain": gain, "bias": bias}, layout="kn").check()["version"] == version
    restart(daemon)
    assert served(daemon)["version"] == version
    a = A.astype("f4")
    np.testing.assert_allclose(daemon.gemm(a, matrix="w"), gain * (a @ tall.astype("f2").T) + bias, atol=1e-3)


@pytest.mark.cpu_only
def test_matmulctl_can_do_all_of_it(start_daemon, tmp_path):
    daemon = start_daemon({"w": {**BIASED, "weights": FILE.T, "layout": "kn"}})
    np.save(tmp_path / "b.npy", FIRST.T)
    np.save(tmp_path / "v.npy", GAIN)

    def ctl(*words):
        return run(MATMULCTL, "--socket", daemon.socket, *words, "-m", "w", cwd=tmp_path)

    assert "must name its layout" in ctl("put", "b.npy").stderr
    for flags, source in [(["--not-durable"], "unsaved_put"), ([], "put")]:
        assert ctl("put", "b.npy", "--vector", "bias=v.npy", "--layout", "kn", *flags).returncode == 0
        assert_serves(daemon, FIRST, source, GAIN)
    assert ctl("revert").returncode == 0
    assert_serves(daemon, FILE, "config", BIAS)


# One of these follows each mkdir and open, so every state that the folder passes through is tried.
DISK_CALLS = "/^(pwrite|f(data)?sync|rename)"


def start_traced(daemon, *options):
    """Starts a stopped daemon under strace, and gives the file that lists its calls which change the disk."""
    if run(need("strace"), "-qq", "-e", "trace=none", "true").returncode != 0:
        pytest.skip("strace may not trace here")
    trace, command = daemon.folder / "trace", daemon.command
    daemon.command = [
        need("strace"),
        "-Dfqqy",
        "-o",
        str(trace),
        "-e",
        f"trace={DISK_CALLS}",
        *options,
        *command,
    ]
    daemon.start()
    daemon.command = command
    return trace


@pytest.mark.cpu_only
@pytest.mark.plain_build
@pytest.mark.parametrize(
    ("fault", "old"), [("signal=KILL", FILE), ("signal=KILL", FIRST), ("error=ENOSPC", FIRST)]
)
def test_a_fault_at_any_step_of_the_write_leaves_a_whole_version(start_daemon, tmp_path, fault, old):
    daemon = start_daemon({"w": BIASED})
    if old is FIRST:
        put(daemon, FIRST, {"bias": BIAS}).check()
        shutil.copytree(daemon.state_dir, tmp_path / "before")

    def begin(*options):
        daemon.kill()
        shutil.rmtree(daemon.state_dir, ignore_errors=True)
        if old is FIRST:
            shutil.copytree(tmp_path / "before", daemon.state_dir)
        return start_traced(daemon, *options)

    trace = begin()
    put(daemon, SECOND, {"bias": GAIN}).check()
    lines = trace.read_text().splitlines()
    assert re.search(r"fdatasync\(\S+w\.new>.*\n.*rename.*w\.put.*\n.*fsync\(\S+/puts>.*$", "\n".join(lines))
    calls = [re.search(r"(\w+)\(", line)[1] for line in lines]

    for step in range(len(calls)):
        begin("-e", f"inject={calls[step]}:{fault}:when={calls[: step + 1].count(calls[step])}")
        is_renamed = step == len(calls) - 1
        version = (SECOND, "put", GAIN) if is_renamed else (old, "put" if old is FIRST else "config", BIAS)
        if fault == "signal=KILL":
            with pytest.raises(EOFError):
                put(daemon, SECOND, {"bias": GAIN})
            assert daemon.wait() == -signal.SIGKILL
        else:
            reply = put(daemon, SECOND, {"bias": GAIN})
            assert (reply.code, "power cut" in reply.message) == ("storage_failed", is_renamed), lines[step]
            assert_serves(daemon, *version)
        restart(daemon)
        assert_serves(daemon, *version)
        assert "w.new" not in saved_files(daemon)
        put(daemon, SECOND, {"bias": GAIN}).check()


@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_a_put_that_waits_for_the_disk_holds_up_nothing_else(start_daemon):
    daemon = start_daemon({"w": WRITABLE, "slow": WRITABLE})
    daemon.stop()
    start_traced(daemon, "-e", "inject=fdatasync:delay_enter=2s")
    with daemon.connect() as slow:
        slow.send({"op": "put", "matrix": "slow", "shape": FIRST.shape, "dtype": "f16"}, FIRST.tobytes())
        daemon.wait_log("from a put")
        edit_entry(daemon, label="new")
        reload(daemon)
        assert served(daemon)["label"] == "new"
        put(daemon, SECOND, durable=False).check()
        assert_serves(daemon, SECOND, "unsaved_put")
        assert served(daemon, "slow")["source"] == "config"
        slow.receive().check()
    assert [served(daemon, name)["source"] for name in ("w", "slow")] == ["unsaved_put", "put"]


@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_a_full_disk_fails_the_put_and_frees_what_it_took(start_daemon, tmp_path):
    script = 'mount -t tmpfs -o size=64k tmpfs "$0" && exec "$@"'
    on_a_small_disk = [need("unshare"), "-rm", "sh", "-c", script, tmp_path]
    if run(*on_a_small_disk, "true").returncode != 0:
        pytest.skip("a small disk needs the right to make namespaces")
    daemon = start_daemon({"w": WRITABLE}, options={"state_dir": tmp_path}, prefix=on_a_small_disk)
    put(daemon, FIRST).check()
    reply = put(daemon, random_rows(4800, 64))
    assert (reply.code, "No space left" in reply.message) == ("storage_failed", True)
    assert_serves(daemon, FIRST, "put")
    edit_entry(daemon, dtype="f32")  # so that the put is read back
    reload(daemon)
    assert_serves(daemon, FIRST, "put")
    put(daemon, SECOND.astype("f4")).check()


def refusal(daemon):
    with pytest.raises(StartError) as failure:
        daemon.start()
    assert failure.value.status == 78
    return failure.value.log.splitlines()[-1]


@pytest.mark.cpu_only
def test_a_damaged_or_newer_state_folder_is_refused_and_left_alone(start_daemon):
    daemon = start_daemon({"w": WRITABLE})
    put(daemon, FIRST, label="abc").check()
    daemon.stop()
    (path,) = daemon.state_dir.glob("*/puts/w.put")
    assert (safetensors.numpy.load_file(path)["weights"] == FIRST).all()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-2], whole[:-1] + bytes([whole[-1] ^ 1]), whole.replace(b'"abc"', b'"abd"')):
        path.write_bytes(damaged)
        assert f"saved put is damaged; restore {path}" in refusal(daemon)
        assert path.read_bytes() == damaged
    (path.parents[1] / "format").write_text("matmuld state 2\n")
    assert "has format 2" in refusal(daemon)


@pytest.mark.cpu_only
def test_each_socket_has_its_own_folder_and_a_check_changes_none(start_daemon, tmp_path):
    first, second = (
        start_daemon({"w": WRITABLE}, env={"STATE_DIRECTORY": "", "XDG_STATE_HOME": tmp_path})
        for _ in range(2)
    )
    put(first, FIRST).check()
    put(second, SECOND).check()
    assert len(list(tmp_path.glob("matmuld/*/puts/w.put"))) == 2
    safetensors.numpy.save_file({"t": SECOND}, first.folder / "other.safetensors")
    check = run(
        *first.command,
        "--check",
        "--set",
        f"state_dir={tmp_path}/matmuld",
        "--set",
        f"matrices.w.file={first.folder}/other.safetensors",
    )
    assert (check.returncode, "ends its put" in check.stderr) == (0, True), check.stderr

    first.socket.unlink()  # so that only the folder's lock stands in the way
    twin = run(*first.command, "--set", f"state_dir={tmp_path}/matmuld")
    assert (twin.returncode, "another matmuld" in twin.stderr) == (78, True), twin.stderr
    for daemon, b in [(first, FIRST), (second, SECOND)]:
        restart(daemon)
        assert_serves(daemon, b, "put")


@pytest.mark.parametrize("release", ["0.2.0"])
def test_the_state_folder_of_each_release_opens(start_daemon, tmp_path, release):
    """Each holds what that release wrote for the socket /tmp/matmuld-fixture.sock. Never write one again."""
    fixture = shutil.copytree(FIXTURES / release, tmp_path / release)
    flags = ["--config", fixture / "matmuld.json", "--set", f"state_dir={fixture}"]
    check = run(MATMULD, "--backend=cpu", "--socket=/tmp/matmuld-fixture.sock", "--check", *flags)
    assert check.stderr.count(".put:weights") == 2, check.stderr

    daemon = start_daemon({"w": WRITABLE})
    put(daemon, FIRST).check()
    daemon.stop()
    (folder,) = daemon.state_dir.iterdir()
    shutil.copytree(next(fixture.glob("*.sock-*")), folder, dirs_exist_ok=True)
    daemon.command[daemon.command.index("--config") + 1] = str(fixture / "matmuld.json")
    daemon.start()
    a = np.array([[1, 10]], "f4")
    assert daemon.gemm(a, matrix="file", label="März").tolist() == [[21.5, 43.25, 64]]
    assert daemon.gemm(a, matrix="random").tolist() == [[87]]
