"""What users wrote for release 0.1.0 works with this build. That release comes from the git history."""

import json
import re
import subprocess
import sysconfig

import numpy as np
import pytest
import safetensors.numpy

from harness import BUILD, MATMULD, ROOT, need, random_rows, run
from harness.docs import doc_block, doc_blocks
from harness.package import run_python

RELEASE = "25f50e6"
CASES = [
    "every_option_reaches_the_daemon",
    "a_grown_matrix_does_not_overrun_c",
    "a_deep_pipeline_keeps_its_order",
    "buffers_outlive_their_client",
    "a_poll_loop_needs_no_other_wait",
]

pytestmark = [pytest.mark.plain_build, pytest.mark.cpu_only]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A folder with the release's source."""
    folder = tmp_path_factory.mktemp("old")
    command = [
        need("git"),
        "-C",
        ROOT,
        "archive",
        RELEASE,
        "clients",
        "config",
        "docs",
        "proto",
        "tests/client",
    ]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode != 0:
        pytest.skip(f"this checkout lacks the git history that holds 0.1.0 ({RELEASE})")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def compile_in(folder, *arguments):
    options = ["-I.", "-D_GNU_SOURCE", '-DMATMULD_RELEASE="0.1.0"', "-fPIC", "-w"]
    result = run(need("cc"), *options, *arguments, cwd=folder)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def old_library(old):
    shared = [f"proto/{name}.c" for name in ("clock", "dtype", "product", "ring", "status", "utf8")]
    compile_in(old, "-r", *old.glob("clients/c/*.c"), *shared, "-o", "library.o")
    return old / "library.o"


@pytest.fixture(scope="module")
def old_cases(old):
    """The library's tests of that release, compiled against its header and not yet linked."""
    sources = [old / "tests/client/cases.c", *old.glob("tests/client/*_cases.c"), old / "proto/dtype.c"]
    compile_in(old, "-r", "-fvisibility=hidden", *sources, "-o", "cases.o")
    return old / "cases.o"


@pytest.mark.parametrize("library", ["old", "new"])
def test_its_c_programs_run_with_either_library(start_daemon, old, old_cases, old_library, library):
    wrapped = [f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "realloc", "send", "sendmsg", "recvmsg")]
    new_library = ["proto/clock.c", BUILD / "lib/libmatmuld.so", f"-Wl,-rpath,{BUILD / 'lib'}"]
    linked = [old_library, "-Wl,--allow-multiple-definition"] if library == "old" else new_library
    compile_in(old, old_cases, *linked, *wrapped, "-lcmocka", "-lm", "-o", library)
    matrices = {
        "w": {"weights": random_rows(40, 24), "label": "one"},
        "big": random_rows(256, 256),
        "table": {"weights": random_rows(2, 2), "writable": True},
    }
    daemon = start_daemon(matrices, options={"default_matrix": "w", "spin_us": 0})
    environment = {"MATMULD_SOCKET": daemon.socket, "DAEMON_PID": daemon.pid}
    for transport in ("payload", "regions", "ring"):
        for case in CASES:
            result = run(old / library, transport, case, env=environment)
            assert result.returncode == 0, result.stdout + result.stderr


def test_its_python_package_runs_its_examples(start_daemon, old, old_library):
    python = old / "clients/python"
    module = ["-shared", f"-I{sysconfig.get_path('include')}", *python.glob("native/*.c"), old_library]
    compile_in(old, *module, "-o", python / "matmuld/_native.abi3.so")
    daemon = start_daemon({"items": random_rows(1000, 64)})
    serve, in_place, concurrent = (
        doc_block(old / "docs/python.md", "python", key) for key in ("serve(", "out=", "async ")
    )
    program = f"{serve}client = matmuld.connect()\n{in_place}{concurrent}print(matmuld.__version__, c.any())"
    environment = {"PYTHONPATH": python, "MATMULD_SOCKET": daemon.socket}
    assert run_python("-c", program, env=environment) == "(8, 1000) (8, 10)\n0.1.0 True\n"
    assert "no wrong id" in run_python(python / "examples/swap_table.py", "cpu", env=environment)
    if (BUILD / "lib/python").exists():
        del environment["PYTHONPATH"]
        assert run_python("-c", program, env=environment).endswith(" True\n")


def assert_opens(folder, config):
    (folder / "old.json").write_text(config.replace("/var/lib/matmuld/", ""))
    result = run(MATMULD, "--check", "--backend", "cpu", "--config", folder / "old.json")
    assert result.returncode == 0, f"{config}\n{result.stderr}"


@pytest.fixture
def weights(tmp_path):
    b = random_rows(6, 4, "f32")
    for name in ("embeddings", "o_proj"):
        np.save(tmp_path / name, b)
    tensors = {"h.0.mlp.c_fc.weight": b, "h.0.mlp.c_fc.bias": b[0], "wte.weight": b}
    safetensors.numpy.save_file(tensors, tmp_path / "gpt2.safetensors")
    return tmp_path


def test_the_configs_of_its_manual_open(old, weights):
    blocks = [block for page in old.glob("docs/*.md") for block in doc_blocks(page, "json")]
    configs = [block for block in blocks if '"matrices": {' in block]
    assert len(configs) == 3
    for config in (*configs, (old / "config/matmuld.json").read_text()):
        assert_opens(weights, config)


def test_every_key_that_it_had_opens_at_its_default_and_its_bounds(old, weights):
    manual = (old / "docs/configuration.md").read_text().partition("### Options")[2]
    options, keys = (
        re.findall(r"^\| `(\S+)` \| (.*?) \| (.*?) \|", part, re.M) for part in manual.split("### Keys")
    )
    (weights / "token").write_text("0123456789abcdef0123456789abcdef\n")
    (weights / "token").chmod(0o600)
    given = {"socket": "s", "socket_group": "root", "admin_group": "root", "default_matrix": "w"}
    given |= {"http.listen": "127.0.0.1:8642", "http.token_file": "token", "socket_mode": "0660"}
    given |= {"limits.memory_bytes": "1GiB", "limits.region_bytes": "512MiB"}
    file = {"file": "gpt2.safetensors", "tensor": "h.0.mlp.c_fc.weight", "layout": "kn", "dtype": "bf16"}
    file |= {"vectors": {"b": {"tensor": "h.0.mlp.c_fc.bias"}}, "epilogue": "x + b", "fastmath": True}
    file |= {"label": "one", "writable": True, "normalize": True}
    matrices = {"w": file, "stats": {"random": "2x2:7", "dtype": "f16"}}
    assert {key for key, _, _ in keys} == {*file, "random", "epilogue_ir"}  # the last needs a GPU

    def value(text):
        return json.loads(text) if re.fullmatch(r"0|-?[1-9]\d*|true|false", text) else text

    defaults = {key: given.get(key, value(default)) for key, _, default in options}
    assert len(defaults) == 32
    assert_opens(weights, json.dumps({**defaults, "matrices": matrices}))
    assert_opens(weights, json.dumps({**dict.fromkeys(defaults), "matrices": matrices}))
    open_http = {"http": {"listen": "127.0.0.1:8642", "infer": True}}
    assert_opens(weights, json.dumps({**open_http, "matrices": matrices}))
    for key, takes, _ in options:
        bounds = re.search(r"from (\S+) to (\S+)", takes)
        if bounds and not key.startswith(("cpu.", "engine.", "health.")):  # which depend on the machine
            for bound in bounds.groups():
                assert_opens(weights, json.dumps({key: value(bound), "matrices": matrices}))
