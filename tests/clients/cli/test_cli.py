"""matmulctl's commands, but for bench."""

import io
import json
import re
import socket
import subprocess

import numpy as np
import pytest

from harness import MATMULCTL, ROOT, assert_right, assert_same_bits, random_rows, reference, run, wait_until

B = random_rows(33, 17)
BF16 = random_rows(5, 17, "bf16")
A = random_rows(6, 17, seed=1)


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    matrices = {"w": {"weights": B, "label": "first"}, "bf": BF16, "slot": {"weights": B, "writable": True}}
    return start_shared_daemon(matrices, config={"default_matrix": "w"})


@pytest.fixture
def ctl(daemon, tmp_path):
    """Runs in a folder that holds A as a.npy."""
    np.save(tmp_path / "a.npy", A)
    return lambda *words: run(MATMULCTL, *words, cwd=tmp_path, env={"MATMULD_SOCKET": daemon.socket})


def answer(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(result, status=1):
    assert result.returncode == status, result.stdout + result.stderr
    error = json.loads(result.stdout)["error"]
    assert error["message"] in result.stderr
    return error


def test_questions_print_the_daemons_replies(ctl, daemon):
    assert answer(ctl("info", "--json"))["matrices"] == daemon.call("info")["matrices"]
    assert answer(ctl("--json", "health"))["status"] == "ready"
    daemon.gemm(A)
    assert answer(ctl("stats", "--json"))["rows"] >= len(A)
    assert "w  shape=[33, 17]  dtype=f16" in ctl("info").stdout
    assert "status: ready" in ctl("health").stdout


def test_health_fails_without_a_daemon_and_on_a_silent_one(tmp_path):
    path = tmp_path / "s"
    error = refusal(run(MATMULCTL, "health", "--json", "--wait", 0.05, "--socket", "s", cwd=tmp_path))
    assert (error["code"], error["retry"]) == ("no_daemon", True)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(path))
        silent.listen()
        error = refusal(run(MATMULCTL, "health", "--json", "--timeout", 0.05, "--socket", path))
    assert "did not answer within 0.05 s" in error["message"]


FORMS = {
    "f16": A,
    "f32": A.astype("f4"),
    "f64": A.astype("f8"),
    "big-endian": A.astype(">f2"),
    "fortran": np.asfortranarray(A),
    "one row": A[0],
    "batched fortran": np.asfortranarray(A.reshape(2, 3, 17)),
    "integers": np.arange(-17, 17).reshape(2, 17),
    "no rows": A[:0],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_file_gives_the_same_bits(ctl, daemon, tmp_path, form):
    a = FORMS[form]
    np.save(tmp_path / "é a.npy", a)
    result = ctl("gemm", "é a.npy", "-o", "c.npy")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    wanted = daemon.gemm(a.astype("<f2").reshape(-1, 17), out_dtype="f32").reshape(*a.shape[:-1], 33)
    wanted = wanted.astype(a.dtype.name if a.dtype.kind == "f" else "f4")
    assert_same_bits(np.load(tmp_path / "c.npy"), wanted)


@pytest.mark.parametrize("transport", ["payload", "regions", "ring"])
def test_top_k_writes_values_and_indices(ctl, daemon, tmp_path, transport):
    reply = answer(ctl("gemm", "a.npy", "--top-k", 4, "-o", "c.npy", "--transport", transport, "--json"))
    assert (reply["shape"], reply["dtype"], reply["label"]) == ([6, 4], "f32", "first")
    full = daemon.gemm(A, out_dtype="f32")
    order = np.argsort(-full, axis=1, kind="stable")[:, :4]
    assert_same_bits(np.load(tmp_path / "c.indices.npy"), order.astype("i4"))
    assert_same_bits(np.load(tmp_path / "c.npy"), np.take_along_axis(full, order, 1))


def test_printed_results_carry_every_bit(ctl, daemon, tmp_path):
    full = daemon.gemm(A, out_dtype="f32")
    assert_same_bits(np.loadtxt(io.StringIO(ctl("gemm", "a.npy", "--out-dtype", "f32").stdout), "f4"), full)
    maxima = answer(ctl("gemm", "a.npy", "--reduce", "max", "--json"))["c"]
    assert_same_bits(np.array(maxima, "f4"), full.max(axis=1, keepdims=True))
    assert answer(ctl("gemm", "a.npy", "--top-k", 1, "--json"))["indices"] == full.argmax(1)[:, None].tolist()
    np.save(tmp_path / "nan.npy", np.full(17, np.nan))
    assert answer(ctl("gemm", "nan.npy", "--json"))["c"] == [["NaN"] * 33]


def test_gemm_works_between_pipes(daemon):
    file = io.BytesIO()
    np.save(file, A)
    command = [MATMULCTL, "gemm", "-", "-o", "/dev/stdout", "--socket", daemon.socket]
    output = subprocess.run(command, input=file.getvalue(), stdout=subprocess.PIPE, check=True).stdout
    assert_same_bits(np.load(io.BytesIO(output)), daemon.gemm(A))


def test_bfloat16_must_be_declared(ctl, daemon, tmp_path):
    a = A.astype(BF16.dtype)
    np.save(tmp_path / "b.npy", a)
    assert "--bf16" in refusal(ctl("gemm", "b.npy", "-m", "bf", "--json"))["message"]
    assert "holds f16" in refusal(ctl("gemm", "a.npy", "-m", "bf", "--bf16", "--json"))["message"]
    answer(ctl("gemm", "b.npy", "-m", "bf", "--bf16", "-o", "c.npy", "--json"))
    assert_same_bits(np.load(tmp_path / "c.npy").view(BF16.dtype), daemon.gemm(a, matrix="bf"))


def test_version_and_label_can_be_required(ctl):
    version = answer(ctl("gemm", "a.npy", "--json"))["version"]
    assert (
        answer(ctl("gemm", "a.npy", "--version", version, "--label", "first", "--json"))["version"] == version
    )
    assert refusal(ctl("gemm", "a.npy", "--version", "0" * 16, "--json"))["code"] == "version_mismatch"
    assert refusal(ctl("gemm", "a.npy", "--label", "second", "--json"))["code"] == "version_mismatch"


@pytest.mark.parametrize(
    ("contents", "code", "words"),
    [
        (A[:, :16], "shape_mismatch", "K=17 values, got the shape [6,16]"),
        (np.float32(1), "shape_mismatch", "got the shape []"),
        (b"<!DOCTYPE html><html>", "file", "HTML"),
        (b"", "file", "empty"),
    ],
    ids=["wrong K", "scalar", "web page", "empty"],
)
def test_a_bad_input_is_explained_and_the_old_output_stays(ctl, tmp_path, contents, code, words):
    if isinstance(contents, bytes):
        (tmp_path / "a.npy").write_bytes(contents)
    else:
        np.save(tmp_path / "a.npy", contents)
    (tmp_path / "c.npy").write_text("earlier")
    error = refusal(ctl("gemm", "a.npy", "-o", "c.npy", "--json"))
    assert error["code"] == code
    assert words in error["message"]
    assert (tmp_path / "c.npy").read_text() == "earlier"


def test_paths_that_cannot_be_used_are_named(ctl):
    assert "cannot open gone.npy" in refusal(ctl("gemm", "gone.npy", "--json"))["message"]
    assert "is a folder" in refusal(ctl("gemm", ".", "--json"))["message"]
    assert "cannot write gone/c.npy" in refusal(ctl("gemm", "a.npy", "-o", "gone/c.npy", "--json"))["message"]
    assert "\\x1b[2J" in ctl("gemm", "\x1b[2J").stderr


def test_put_replaces_a_matrix_from_either_layout(ctl, daemon, tmp_path):
    weights = random_rows(33, 17, seed=5)
    np.save(tmp_path / "nk.npy", weights)
    np.save(tmp_path / "kn.npy", np.ascontiguousarray(weights.T, "f8"))
    first = answer(ctl("put", "--matrix", "slot", "nk.npy", "--label", "new", "--json"))
    assert_right(daemon.gemm(A, matrix="slot", label="new", version=first["version"]), reference(A, weights))
    assert (
        answer(ctl("put", "-m", "slot", "kn.npy", "--layout", "kn", "--json"))["version"] == first["version"]
    )
    assert "writable" in refusal(ctl("put", "-m", "w", "nk.npy", "--json"))["message"]


@pytest.mark.cpu_only
def test_put_gets_past_the_limit_of_connections(start_daemon, tmp_path):
    daemon = start_daemon({"slot": {"weights": B, "writable": True}}, options={"limits.connections": 1})
    np.save(tmp_path / "b.npy", -B)

    def last_free_connection():
        wire = daemon.connect()
        return wire.request({"op": "info"})["ok"] and wire

    wire = wait_until(last_free_connection)
    answer(run(MATMULCTL, "put", "-m", "slot", tmp_path / "b.npy", "--json", "--socket", daemon.socket))
    assert_right(wire.gemm(A), reference(A, -B))


def test_reload_fails_when_the_daemons_does(ctl, daemon):
    config = daemon.config_path.read_text()
    daemon.config_path.write_text("{")
    failed = ctl("reload", "--json")
    daemon.config_path.write_text(config)
    assert refusal(failed)["code"] == "reload_failed"
    assert answer(ctl("reload", "--json"))["ok"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["multiply"], 'no command "multiply"'),
        ([], "wanted a command"),
        (["info", "--colour"], "no option --colour"),
        (["info", "extra"], "got 1 operand"),
        (["gemm"], "A.npy"),
        (["gemm", "a.npy", "--matrix"], "--matrix needs a value"),
        (["gemm", "a.npy", "--top-k", "65537"], "from 1 to 65536"),
        (["gemm", "a.npy", "--reduce", "mean"], "logsumexp"),
        (["gemm", "a.npy", "--version", "7"], "16 hex digits"),
        (["gemm", "a.npy", "--indices", "i.npy"], "goes with --top-k"),
        (["put", "b.npy"], "--matrix NAME"),
        (["bench", "--heights", "1,,2"], "commas"),
        (["bench", "--seconds", "nan"], "takes a number"),
    ],
)
def test_a_mistake_in_the_arguments_exits_2(words, message):
    assert message in refusal(run(MATMULCTL, "--json", "--socket", "unused", *words), 2)["message"]


def test_the_manual_names_only_options_that_the_help_has():
    commands = re.findall(r"^  ([a-z-]+) ", run(MATMULCTL, "--help").stdout, re.M)
    helps = "".join(run(MATMULCTL, command, "--help").stdout for command in commands)
    named, known = (
        set(re.findall(r"--[a-z][a-z0-9-]+", text)) for text in ((ROOT / "docs/cli.md").read_text(), helps)
    )
    assert "--random-seed" in named
    assert named <= known
