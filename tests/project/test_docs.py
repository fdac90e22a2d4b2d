"""The README's and the manual's examples run. The rest of them are tested with their topics."""

import json
import re
import shlex

import numpy as np
import pytest
import safetensors.numpy

from harness import BUILD, MATMULCTL, MATMULD, ROOT, assert_right, need, random_rows, reference, run
from harness.docs import doc_block, doc_blocks
from harness.package import import_package, run_python

pytestmark = pytest.mark.plain_build

HEAD, SMALL = random_rows(1000, 768), random_rows(40, 16)


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    matrices = {"head": HEAD, "o_proj": SMALL, "words": SMALL}
    return start_shared_daemon(matrices, options={"default_matrix": "o_proj"})


def test_the_readmes_example(backend, tmp_path):
    import_package()
    example = doc_block(ROOT / "README.md", "python", "matmuld.start(")
    example = example.replace('"state"', f"{str(tmp_path)!r}, backend={backend!r}")
    check = "print(np.allclose(action, reading @ weights.T.astype(float), rtol=0.01, atol=0.1))"
    assert run_python("-c", example + check) == "[7 9]\n(8, 2048)\nTrue\n"


def test_the_example_on_precision(backend):
    import_package()
    example = doc_block("precision.md", "python", "matmuld.serve(").replace('"cpu"', repr(backend))
    assert run_python("-c", example) == "[120000.]\n[8.e-07]\n"


def test_the_protocols_first_command(daemon):
    need("socat")
    command, reply = doc_block("protocol.md", "console", "socat").removeprefix("$ ").splitlines()
    output = run("sh", "-c", command.replace("/run/matmuld/matmuld.sock", str(daemon.socket))).stdout
    assert output == f"{reply}\n"


@pytest.mark.parametrize("page", ["protocol.md", "ring.md"])
def test_requests_get_the_replies_that_are_shown(daemon, page):
    text = (ROOT / "docs" / page).read_text()
    exchanges = re.findall(r"^→ (\{.*\}).*\n← (\{.*\})", text, re.M)
    assert len(exchanges) == text.count("\n→ ") > 0
    with daemon.connect() as wire:
        for request, reply in exchanges:
            wire.send_raw(f"{request}\n".encode() + bytes(json.loads(request).get("bytes", 0)))
            got, shown = wire.receive().header, json.loads(reply)
            assert len(got.pop("version", "")) == len(shown.pop("version", ""))
            assert got == shown


def test_matmulctls_examples(daemon, tmp_path):
    a = random_rows(3, 16)
    np.save(tmp_path / "A.npy", a)
    np.save(tmp_path / "hidden.npy", random_rows(2, 768))
    lines = "".join([*doc_blocks("cli.md", "sh"), doc_block("epilogues.md", "sh", "matmulctl")]).splitlines()
    for line in lines:
        program, *words = shlex.split(line, comments=True)
        assert program == "matmulctl"
        briefly = ["--seconds", 0.01, "--warm-up", 0, "--spin-us", 0] if words[0] == "bench" else []
        result = run(MATMULCTL, *words, *briefly, cwd=tmp_path, env={"MATMULD_SOCKET": daemon.socket})
        assert result.returncode == 0, f"{line}: {result.stderr}"
    assert_right(np.load(tmp_path / "C.npy"), reference(a, SMALL))
    assert np.load(tmp_path / "columns.npy").shape == (2, 5)


@pytest.mark.cpu_only
def test_the_daemon_started_by_hand(tmp_path):
    np.save(tmp_path / "gain.npy", SMALL)
    example = doc_block("install.md", "sh", "--wait")
    script = f"trap 'kill $!; wait' EXIT\n{example}matmulctl put -m gain gain.npy"
    env = {"PATH": MATMULD.parent, "XDG_STATE_HOME": tmp_path}
    result = run("/bin/sh", "-ec", script, cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr


@pytest.mark.cpu_only
def test_the_request_with_curl(start_daemon):
    need("curl")
    served = start_daemon({"small": np.float32([[3, 4]])}, options={"http.infer": True}, http=True)
    command = doc_block("kserve.md", "sh", "curl").splitlines()[-1].replace("8642", str(served.http_port))
    assert json.loads(run(*shlex.split(command)).stdout)["outputs"][0]["data"] == [11]


@pytest.mark.cpu_only
def test_the_example_config(start_daemon, tmp_path):
    np.save(tmp_path / "embeddings.npy", SMALL)
    layer = {"h.0.mlp.c_fc.weight": random_rows(16, 24), "h.0.mlp.c_fc.bias": random_rows(1, 24)[0]}
    safetensors.numpy.save_file(layer, tmp_path / "gpt2.safetensors")
    (tmp_path / "matmuld.json").write_text(doc_block("configuration.md", "json", "matrices"))
    served = start_daemon(flags=["--config", tmp_path / "matmuld.json"], http=True)
    assert np.allclose(served.gemm(SMALL).diagonal(), 1, atol=0.01)  # the default matrix gives cosines
    assert served.gemm(SMALL, matrix="layer").shape == (40, 24)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("page", "marker"),
    [("configuration.md", "--check"), ("epilogues.md", "--emit"), ("kserve.md", "--http")],
)
def test_the_daemons_command_lines(page, marker, tmp_path):
    """Those that would go on to serve are given --check."""
    safetensors.numpy.save_file({"lm_head.weight": SMALL}, tmp_path / "model.safetensors")
    config = {"matrices": {"mlp": {"random": "40x16", "epilogue": "gelu_tanh(x)"}}}
    (tmp_path / "matmuld.json").write_text(json.dumps(config))
    text = doc_block(page, "sh", marker).replace("/etc/matmuld/", "")
    commands = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("matmuld ")]
    assert commands
    for words in commands:
        if "ptx" in words and not (BUILD / "lib/matmuld/cuda.so").exists():
            pytest.skip("PTX needs the CUDA toolkit")
        more = [] if "--emit" in words else ["--backend", "cpu", "--check"]
        result = run(MATMULD, *words, *more, cwd=tmp_path)
        assert result.returncode == 0, f"{words}: {result.stderr}"
        assert "--emit" not in words or "matmuld_epilogue" in result.stdout
