"""Flags and the config file: what wins, what editors may do to the file, and what a mistake is told."""

import json
import re

import numpy as np
import pytest

from harness import MATMULD, ROOT, assert_right, random_rows, reference, run

B = random_rows(5, 3)
NAME = "poids é: 1.npy"
TEXT = json.dumps(
    {"limits": {"regions": 7}, "matrices": {"tête": {"file": NAME}}}, indent=2, ensure_ascii=False
)
MATRIX = ["--matrix", "w=random:2x2"]


def check(*flags, **options):
    return run(MATMULD, "--check", "--backend", "cpu", *flags, **options)


def entry(**keys):
    return json.dumps({"matrices": {"w": keys}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my modèles")
    np.save(folder / NAME, B)
    return folder


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "bom"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_any_unicode_encoding_with_crlf_loads(folder, encoding, mark):
    (folder / "saved.json").write_bytes((mark + TEXT.replace("\n", "\r\n")).encode(encoding))
    result = check("--config", folder / "saved.json")
    assert result.returncode == 0, result.stderr
    assert 'matrix "tête": loaded 5x3' in result.stderr


MISTAKES = [
    ('{\n"spin_us": 1, // fast\n}', "line 2: JSON has no comments"),
    ("# settings\n{}", "line 1: JSON has no comments"),
    ('{"socket": "a//b#",\n"spin_us": 1,\n\n}', "line 2: JSON allows no trailing comma"),
    ("{'spin_us': 1}", "straight double quotes"),
    ("{\u201cspin_us\u201d: 1}", "straight double quotes"),
    ('{"http": {"infer": True}}', "true, false and null"),
    ('{"socket": "C:\\models"}', "write a backslash as"),
    ('{"spin_us": 1\n"device": 0}', "line 2"),
    ('{"device": 0, "device": 1}', "duplicate object key near '\"device\"'"),
    ('{"log.level": "info", "log": {"level": "debug"}}', "log.level is given both"),
    ("```json\n{}\n```", "line 1: this is a Markdown fence"),
    ('{"socket": "a\\u0000b"}', "may not hold a NUL"),
    (" \n", "it is empty"),
    ("[]", "it holds a list"),
    ('{"sokcet": "s"}', 'unknown key "sokcet"; the nearest is "socket"'),
    ('{"matrixes": {}}', 'the nearest is "matrices"'),
    ('{"limits": {"line_byte": 1}}', 'the nearest is "limits.line_bytes"'),
    ('{"listen": "x"}', 'the nearest is "http.listen"'),
    ('{"http": "127.0.0.1:1"}', 'http must be an object such as {"listen": ...}, not text'),
    ('{"spin_us": -2}', "spin_us must be an integer from -1 to 60000000, not -2"),
    ('{"spin_us": 1.5}', "not 1.5"),
    ('{"http": {"infer": 1}}', "must be true or false"),
    ('{"limits": {"line_bytes": "8MB"}}', 'a size from 256 to 1GiB, not "8MB"'),
    ('{"socket_mode": 660}', "octal digits in quotes"),
    ('{"backend": "gpu"}', 'backend must be cuda or cpu, not "gpu"'),
    ('{"matrices": {"w": "w.npy"}}', 'matrix "w": it must be an object'),
    ('{"matrices": {"a/b": {"random": "1x1"}}}', "no slash"),
    (json.dumps({"matrices": {"n" * 64: {"random": "1x1"}}}), "1 to 63 bytes"),
    (json.dumps({"matrices": {str(i): {} for i in range(4097)}}), "4097 matrices are over the limit of 4096"),
    ("{}" + " " * 2**22, "over the limit of 4194304 bytes"),
    (entry(file="w", normalise=True), 'unknown key "normalise"; the nearest is "normalize"'),
    (entry(), 'exactly one of "file" and "random"'),
    (entry(file="w", layout="NK"), "layout must be nk or kn"),
    (entry(file="w", dtype="f64"), "must be f32, f16 or bf16"),
    (entry(file="w", writable="yes"), "writable must be true or false, not text"),
    (entry(file="w", label="l" * 128), "at most 127 bytes"),
    (entry(file="w", epilogue="x", epilogue_ir="e.ll"), "keep one"),
    (entry(file="w", vectors={"b": {"name": "b"}}), 'vector "b": unknown key "name"'),
    (entry(file="w", vectors={f"v{i}": {"tensor": "b"} for i in range(17)}), "limit of 16"),
    (entry(random="0x4"), "N from 1"),
    (entry(random="4x262145"), "K from 1 to 262144"),
]


@pytest.mark.parametrize(("text", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_gets_the_file_the_place_and_the_remedy(folder, text, words):
    (folder / "wrong.json").write_text(text, "utf-8")
    result = check("--config", folder / "wrong.json")
    assert result.returncode == 78
    assert f"{folder}/wrong.json: " in result.stderr
    assert words in result.stderr


def test_a_legacy_encoding_is_not_guessed(folder):
    (folder / "legacy.json").write_text(TEXT, "cp1252")
    assert re.search(r"line 6.*save the file as UTF-8", check("--config", folder / "legacy.json").stderr)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--conf", "x"], "unknown flag --conf; the nearest is --config"),
        (["weights.npy"], "--matrix NAME=FILE"),
        (["--socket"], "--socket needs PATH"),
        (["--matrix", "weights.npy"], "--matrix takes NAME=SOURCE"),
        ([*MATRIX, *MATRIX], '"w" twice'),
        ([*MATRIX, "--device=first"], 'device must be an integer from 0 to 1023, not "first"'),
        ([*MATRIX, "--set", "spin=1"], 'the nearest is "spin_us"'),
        ([*MATRIX, "--set", "default_matrix=v"], 'no matrix "v"; the matrices are: w'),
        ([*MATRIX, "--set", 'matrices.w.vectors={"b":{"file":"b.npy"}}'], "no epilogue to use them"),
        ([*MATRIX, "--set", "matrices.w.epilogue=x +* 2"], "x +* 2\n"),
        ([*MATRIX, "--targets", "sm_90"], "--targets goes with --supports"),
        ([*MATRIX, "--version"], "cannot go with"),
    ],
)
def test_bad_flags_exit_78(flags, words):
    result = check(*flags)
    assert result.returncode == 78
    assert words in result.stderr


@pytest.mark.cpu_only
def test_flags_win_over_the_file(start_daemon, folder):
    config = {"limits": {"regions": 7, "connections": 9, "tensor_bytes": 1e6}, "limits.line_bytes": "2 MiB"}
    daemon = start_daemon(
        {"a": {"random": "1x1", "label": "lost"}, "b": {"random": "2x2"}},
        config={**config, "default_matrix": "b"},
        options={"limits.regions": 8, "default_matrix": "a", "matrices.a.layout": "kn"},
        flags=[f"--matrix=a={folder / NAME}"],
    )
    limits = daemon.call("info")["limits"]
    assert [limits[key] for key in ("regions", "connections", "tensor_bytes", "line_bytes")] == [
        8,
        9,
        10**6,
        2**21,
    ]
    a = random_rows(2, 5)
    assert_right(daemon.gemm(a), reference(a, B.T))


@pytest.mark.cpu_only
def test_the_socket_comes_from_the_flag_then_the_environment_then_the_file(start_daemon):
    daemon = start_daemon({"w": B}, config={"socket": "from-file"})
    flag = daemon.command.index("--socket")
    bare = daemon.command[:flag] + daemon.command[flag + 2 :]
    environment = ["env", f"MATMULD_SOCKET={daemon.folder}/from-environment"]
    for command, name in [
        (environment + daemon.command, "socket"),
        (environment + bare, "from-environment"),
        (bare, "from-file"),
    ]:
        daemon.stop()
        daemon.command, daemon.socket = command, daemon.folder / name
        daemon.start()
        assert [path.name for path in daemon.folder.iterdir() if path.is_socket()] == [name]


def test_emit_needs_neither_weights_nor_a_device(tmp_path):
    (tmp_path / "c.json").write_text(entry(file="absent", vectors={"b": {"tensor": "b"}}, epilogue="x + b"))
    result = run(MATMULD, "--config", tmp_path / "c.json", "--emit", "ir", "w")
    assert result.returncode == 0, result.stderr
    assert "@matmuld_epilogue" in result.stdout
    assert "nothing to compile" in run(MATMULD, *MATRIX, "--emit", "ir", "w").stderr


def test_the_manual_holds_the_table_and_every_flag():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    table = run(MATMULD, "--reference", "markdown").stdout
    assert table.count("\n| `") > 30
    assert table in manual, "paste the output of `matmuld --reference markdown` into the manual"
    flags = re.findall(r"^  (--\w+)", run(MATMULD, "--help").stdout, re.MULTILINE)
    assert len(flags) > 10
    assert [flag for flag in flags if f"| `{flag}" not in manual] == []


def test_every_default_is_a_valid_value():
    rows = re.findall(r"^\| `(\S+)` \| .*? \| (\S+) \|", run(MATMULD, "--reference", "markdown").stdout, re.M)
    keys = [key for key, _ in rows]
    settings = [f"--set={key}={value}" for key, value in rows[: keys.index("file")] if value != "none"]
    assert len(settings) > 15
    result = run(MATMULD, *settings, *MATRIX, "--check", "--backend", "cpu")
    assert result.returncode == 0, result.stderr
