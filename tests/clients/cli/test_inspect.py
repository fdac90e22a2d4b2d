"""matmulctl inspect says of a file what the daemon will make of it, and a load shows its progress."""

import contextlib
import json
import os
import pty
import socketserver
import subprocess
import threading

import numpy as np
import pytest
import safetensors.numpy

from harness import DTYPES, MATMULCTL, assert_right, random_rows, reference, run

B, BIAS = random_rows(12, 40, "f32"), random_rows(1, 12, "f32")[0]


def inspect(path, *flags):
    result = run(MATMULCTL, "inspect", path.name, "--json", *flags, cwd=path.parent)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    return {tensor["name"]: tensor for tensor in report["tensors"]}, report["config"]


def test_it_lists_memory_losses_and_refusals(tmp_path):
    tiny, huge = B.copy(), B.astype("f8")
    tiny[7] *= 3e-9
    huge[3] *= 1e6
    tensors = {
        "b": B,
        "tiny": tiny,
        "huge": huge,
        "half": B.astype("f2"),
        "ids\x1b[2J": np.arange(3),
        "v": BIAS,
    }
    safetensors.numpy.save_file(tensors, tmp_path / "m.safetensors")
    found, _ = inspect(tmp_path / "m.safetensors")
    assert [found[name].get("bytes") for name in tensors] == [1920, 1920, 1920, 960, None, None]
    for dtype in ("f16", "bf16"):
        errors = np.linalg.norm(B - B.astype(DTYPES[dtype]).astype("f8"), axis=1) / np.linalg.norm(B, axis=1)
        assert found["b"][dtype]["error"] == pytest.approx(errors.max(), rel=1e-5)
    assert found["half"]["f16"] == {"error": 0}
    assert found["tiny"]["f16"] == {"refused": "too small", "row": 7}
    assert found["huge"]["f16"] == {"refused": "too large", "row": 3}
    assert "error" in found["tiny"]["bf16"]
    text = run(MATMULCTL, "inspect", tmp_path / "m.safetensors").stdout
    assert ("row 7 too small" in text, "is I64" in text, "\x1b" in text) == (True, True, False)


@pytest.mark.cpu_only
def test_its_configs_load(start_daemon, tmp_path):
    layer = {"fc.weight": np.ascontiguousarray(B.T), "fc.bias": BIAS}
    square = {"square.weight": np.eye(12, dtype="f4"), "square.bias": BIAS}
    safetensors.numpy.save_file({**layer, **square}, tmp_path / "1.safetensors")
    safetensors.numpy.save_file({"conv/1": B[:5, :, None]}, tmp_path / "2.safetensors")
    shards = {"fc.weight": "1.safetensors", "conv/1": "2.safetensors", "fc.bias": "1.safetensors"}
    (tmp_path / "m.index.json").write_text(json.dumps({"weight_map": shards}))
    np.save(tmp_path / "f.npy", np.asfortranarray(B))
    found, config = inspect(tmp_path / "m.index.json")
    assert sorted(found) == sorted([*shards, *square])
    assert found["square.weight"]["layout"] == "kn"
    plain, plain_config = inspect(tmp_path / "f.npy")
    assert plain[None]["f16"] == found["fc.weight"]["f16"]
    conv_config = inspect(tmp_path / "m.index.json", "--tensor", "conv/1")[1]

    daemon = start_daemon(
        {**config["matrices"], **plain_config["matrices"], "conv": conv_config["matrices"]["weights"]}
    )
    a = random_rows(2, 40, "f32")
    assert_right(daemon.gemm(a, matrix="fc"), reference(a, B) + BIAS)
    assert_right(daemon.gemm(a, matrix="weights"), reference(a, B))
    assert_right(daemon.gemm(a, matrix="conv"), reference(a, B[:5]))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"<html>", "HTML"),
        (b"{}", "weight_map"),
        (b'{"a', "line 1"),
        (b"\x93NUMPY\x01", "cut short"),
    ],
)
def test_other_files_are_explained(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    result = run(MATMULCTL, "inspect", tmp_path / "file")
    assert (result.returncode, words in result.stderr.partition("file")[2]) == (1, True), result.stderr


@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_a_reload_shows_its_progress_on_a_terminal(start_daemon):
    daemon = start_daemon({"w": B})
    daemon.write_config({f"m{i}": {"random": "512x1024"} for i in range(4000)})
    ours, theirs = pty.openpty()
    with (
        subprocess.Popen([MATMULCTL, "reload", "--socket", daemon.socket], stderr=theirs),
        open(ours, "rb", 0) as terminal,
    ):
        os.close(theirs)
        shown = b""
        while b"MiB" not in shown:
            shown += terminal.read(100)
        daemon.stop()
    assert b" of 4000): " in shown


@pytest.mark.cpu_only
def test_waiting_for_health_shows_a_tables_load(tmp_path):
    reply = {"ok": True, "status": "starting", "reason": 'loading table "items": 4096 rows'}

    class Starting(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(ConnectionError):
                for _ in self.rfile:
                    self.wfile.write(json.dumps(reply).encode() + b"\n")

    ours, theirs = pty.openpty()
    command = [MATMULCTL, "health", "--wait", "30", "--socket", tmp_path / "socket"]
    with (
        socketserver.ThreadingUnixStreamServer(str(tmp_path / "socket"), Starting) as server,
        subprocess.Popen(command, stderr=theirs) as process,
        open(ours, "rb", 0) as terminal,
    ):
        os.close(theirs)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        shown = b""
        while b"rows" not in shown:
            shown += terminal.read(100)
        reply["status"] = "ready"
        assert process.wait() == 0
        server.shutdown()
    assert b'loading table "items": 4096 rows' in shown
