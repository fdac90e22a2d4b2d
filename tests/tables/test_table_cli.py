"""Tables through matmulctl, and through the C library."""

import json
import os
import shlex
import signal
import sqlite3
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from harness import BUILD, MATMULCTL, SANITIZER, run, wait_until
from harness.docs import doc_blocks
from harness.tables import WireTable

pytestmark = pytest.mark.skipif(SANITIZER == "thread", reason="the clients here have one thread")

TYPES = {"price": "float", "shop": "str", "stock": "int", "new": "bool"}
VECTORS = (np.random.default_rng(0).standard_normal((40, 3)) * [1, 1, 0]).astype("f4")  # with both zeros
IDS = [*range(0, 390, 10), 2**63 - 1]


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon()


@pytest.fixture
def ctl(daemon, tmp_path):
    def call(*words, status=0, **options):
        result = run(MATMULCTL, *words, cwd=tmp_path, env={"MATMULD_SOCKET": daemon.socket}, **options)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    yield call
    for entry in daemon.call("tables")["tables"]:
        daemon.call("drop_table", table=entry["name"])


@pytest.fixture
def table(daemon, ctl):
    with daemon.connect() as wire:
        yield WireTable(wire).create(3, attributes=TYPES)


def fill(table):
    columns = {
        "price": [0.1, "-Infinity", None, 3] * 10,
        "shop": ["é\n", None] * 20,
        "stock": IDS,
        "new": [True, False] * 20,
    }
    table.upsert(IDS, VECTORS, [b"text", None, b"\0\xff", b""] * 10, attributes=columns)
    return table.get(IDS)


def test_the_manuals_commands(ctl, tmp_path):
    lines = "".join(doc_blocks("tables.md", "sh")).splitlines()
    (tmp_path / "items.jsonl").write_text("".join(doc_blocks("tables.md", "jsonl")))
    outputs = {words[1]: ctl(*words[1:]) for words in (shlex.split(line, comments=True) for line in lines)}
    assert outputs["search"] == "7:1\n"
    assert json.loads(outputs["get"])["attributes"] == {"price": 9.5, "shop": "a"}
    assert json.loads(ctl("tables", "--json"))["tables"][0]["rows"] == 2


def test_search_and_get(ctl, table, tmp_path):
    fill(table)
    np.save(tmp_path / "q.npy", np.asfortranarray(VECTORS[:2].astype(">f8")))
    filters = [
        "--where",
        "stock < @most and shop == @s",
        "--param",
        "most=200",
        "--param",
        "s=é\n",
        "--exclude",
        "-",
    ]
    reply = json.loads(ctl("search", "t", "q.npy", "-k", 12, *filters, "--json", input="\ufeff0\r\n20"))
    scores, ids = table.search(VECTORS[:2], 12, only=list(range(40, 200, 20)))
    assert (reply["ids"], np.float32(reply["scores"][1][:8]).tolist()) == (
        ids.tolist(),
        scores[1, :8].tolist(),
    )
    ctl("upsert", "t", '{\n"id":0,\n"attributes":{"price":0.12345678901234568}\n}')
    assert "the row" in ctl("upsert", "t", "", status=1)
    assert json.loads(ctl("get", "t", 0))["attributes"]["price"] == 0.12345678901234568
    assert "no row with id 5" in ctl("get", "t", "0,5", status=1)
    assert "an id is an integer" in ctl("delete", "t", "1,x", status=2)


@pytest.mark.parametrize("name", ["t.jsonl", "t.npy", "t.safetensors"])
def test_what_is_exported_imports_as_it_was(ctl, table, tmp_path, name):
    rows = fill(table)
    ctl("export", "t", name)
    copy = WireTable(table.wire, "copy").create(3, attributes=TYPES)
    assert json.loads(ctl("import", "copy", name, "--json"))["rows"] == 40
    if name != "t.jsonl":
        rows = {row_id: (row[0], dict.fromkeys(TYPES), None) for row_id, row in rows.items()}
        if name == "t.npy":
            arrays = {"vectors": np.load(tmp_path / name), "ids": np.load(tmp_path / "t.ids.npy")}
        else:
            arrays = safetensors.numpy.load_file(tmp_path / name)
        assert (arrays["vectors"].tobytes(), arrays["ids"].tolist()) == (VECTORS.tobytes(), IDS)
    assert copy.get(IDS) == rows


def test_lines_as_people_save_them_change_only_what_they_give(ctl, table):
    rows = fill(table)
    lines = [
        '{"id":0,"vector":null,"attributes":{"stock":5}}',
        "",
        '\ufeff{"id":10,"attributes":null,"payload":"a\\u0000b"}',  # where a second file was joined on
        ' {"vector":[1,2,3],"id":1}',
        r'{"id": 2, "payload": "\"vector\":[7,8,9]", "vector": [-0.0, 1E-1, 25e+1]}',
        '{"id" : 3, "vector" : [ 4 , 5 , 6 ]}',
    ]
    ctl("import", "t", "-", input="\ufeff" + "\r\n".join(lines))
    assert table.get([0, 10, 1, 2, 3]) == {
        0: (rows[0][0], {**rows[0][1], "stock": 5}, rows[0][2]),
        10: (*rows[10][:2], b"a\0b"),
        1: (np.array([1, 2, 3], "f4").tobytes(), dict.fromkeys(TYPES), None),
        2: (np.array([-0.0, 0.1, 250], "f4").tobytes(), dict.fromkeys(TYPES), b'"vector":[7,8,9]'),
        3: (np.array([4, 5, 6], "f4").tobytes(), dict.fromkeys(TYPES), None),
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id":9,"vector":[1,2', "line 3: "),
        ('{"id":9,"vector":[1,2]}', "line 3: the table has dim=3"),
        ('{"id":9,"vector":[1,2,3,4]}', "line 3: the table has dim=3"),
        ('{"id":9,"vector":[[1,2,3]]}', "line 3: a vector is a list of numbers, got a list of lists"),
        ('{"id":9,"vector":[1,,3]}', "line 3: unexpected token"),
        ('{"id":9,"vector":[1,2,0x3]}', "line 3: ']' expected"),
        ('{"id":9,"vector":[1,000,3]}', "line 3: invalid token"),
        ('{"id":9,"vector":[1,+2,3]}', "line 3: invalid token"),
        ('{"id":9,"vector":[1,2.,3]}', "line 3: invalid token"),
        ('{"id":9,"vector":[1,2,1e999]}', "line 3: real number overflow"),
        ('{"id":9,"vector":[1,2,1e39]}', "line 3: 1e+39 is too large"),
        ('{"id":9,"payload":{"vector":[1,2,3]},"vector":[4,5,6]}', "row 2 (id 9): a payload"),
        ('{"id":9.5,"vector":[1,2,3]}', "line 3: a row is"),
        ('{"id":9,"vector":[1,2,3],"price":1}', "line 3: a row is"),
        ('{"id":9,"vector":[1,2,3],"attributes":{"stock":"1"}}', "row 2 (id 9): stock must be an integer"),
        ('{"id":9}', "row 2 (id 9): the table has no such row"),
        ('{"id":1}', "row 2 (id 1): the id comes twice"),
        ('{"id":9,"vector":[1,2,3],"attributes":{"size":1}}', "row 2 (id 9): the table has no attribute"),
        ('{"id":9,"vector":[1,2,3],"attributes":{"shop":"\\u0000"}}', "line 3: shop holds a NUL"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(ctl, table, line, message):
    good = '{"id":1,"vector":[1,2,3]}\n{"id":2,"vector":[1,2,3]}\n'
    assert message in ctl("import", "t", "-", input=good + line, status=1)
    assert table.ids() == []


def staged_files(daemon):
    files = (os.path.realpath(fd) for fd in Path(f"/proc/{daemon.pid}/fd").iterdir())
    return [file for file in files if "/import-" in file]


def test_an_input_that_fails_or_is_interrupted_changes_nothing(daemon, ctl, table):
    fill(table)
    assert "no rows" in ctl("import", "t", "-", "--replace", input="", status=1)
    assert "No space left" in ctl("backup", "t", "/dev/full", status=1)

    # A job in the background inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", MATMULCTL, "import", "t", "-", "--socket", daemon.socket]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as importing:
        wait_until(lambda: staged_files(daemon), "the import to begin")
        importing.send_signal(signal.SIGINT)
        assert "interrupted" in importing.communicate('{"id":1,"vector":[1,2,3]}')[1]
    assert (staged_files(daemon), table.ids()) == ([], IDS)


def test_arrays(ctl, table, tmp_path):
    np.save(tmp_path / "v.npy", VECTORS.astype("f2"))
    np.save(tmp_path / "bad.npy", np.where(np.arange(40)[:, None] == 33, np.nan, VECTORS))
    np.save(tmp_path / "whole.npy", np.ones((40, 3), "i1"))
    np.save(tmp_path / "i.npy", np.arange(200, 240).astype(">u2"))
    (tmp_path / "utf16.jsonl").write_text('{"id":1}\n', "utf-16")
    assert "row 33 (id 33)" in ctl("import", "t", "bad.npy", status=1)
    assert "must be floats" in ctl("import", "t", "whole.npy", status=1)
    assert "wanted 40 integer ids" in ctl("import", "t", "v.npy", "--ids", "v.npy", status=1)
    assert "integer ids" in ctl("import", "t", "v.npy", "--ids", "utf16.jsonl", status=1)
    assert "UTF-8" in ctl("import", "t", "utf16.jsonl", status=1)
    ctl("import", "t", "v.npy")
    np.save(tmp_path / "none.npy", VECTORS[:0])
    assert "no rows" in ctl("import", "t", "none.npy", "--replace", status=1)
    assert "has no ids" in ctl("import", "t", "v.npy", status=2)
    ctl("import", "t", "v.npy", "--first-id", 40)
    assert table.ids() == list(range(80))
    ctl("import", "t", "v.npy", "--ids", "i.npy", "--replace")
    assert table.passing() == list(range(200, 240))
    assert table.get([239])[239][0] == VECTORS[39].astype("f2").astype("f4").tobytes()
    safetensors.numpy.save_file({"v": VECTORS, "ids": np.arange(5, 45, dtype="i4")}, tmp_path / "s")
    ctl("import", "t", "s", "--replace")
    safetensors.numpy.save_file({"v": VECTORS, "id": np.arange(100, 140)}, tmp_path / "s")
    assert 'the tensor "id" may hold ids' in ctl("import", "t", "s", "--replace", status=1)
    assert table.ids() == list(range(5, 45))


def test_backup_and_restore_beside_a_writer(daemon, ctl, table, tmp_path):
    rows, finished = fill(table), threading.Event()

    def write():
        with daemon.connect() as wire:
            for stamp in iter(lambda: None if finished.is_set() else np.random.default_rng().random(), None):
                WireTable(wire).upsert([1, 391], np.full((2, 3), stamp, "f4"))

    table.upsert([1, 391], np.zeros((2, 3), "f4"))
    writer = threading.Thread(target=write)
    writer.start()
    try:
        ctl("backup", "t", "t.sqlite")
    finally:
        finished.set()
        writer.join()
    file = sqlite3.connect(tmp_path / "t.sqlite")
    assert file.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    file.close()

    ctl("restore", "copy", "t.sqlite")
    table.delete(IDS[:5])
    table.upsert([2], VECTORS[:1])
    assert "--replace" in ctl("restore", "t", "t.sqlite", status=2)
    ctl("restore", "t", "t.sqlite", "--replace")
    for restored in (table, WireTable(table.wire, "copy")):
        assert restored.get(IDS) == rows
        assert restored.passing() == sorted([*IDS, 1, 391])
        assert restored.get([1])[1] == restored.get([391])[391]

    (tmp_path / "cut.sqlite").write_bytes((tmp_path / "t.sqlite").read_bytes()[:-16384])
    assert "cut.sqlite" in ctl("restore", "third", "cut.sqlite", status=1)
    assert "no table" in ctl("backup", "third", "t.sqlite", status=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut.sqlite", "t.sqlite"]
    assert len(daemon.call("tables")["tables"]) == 2


@pytest.mark.plain_build
def test_a_restore_without_replace_keeps_what_is_written_meanwhile(daemon, ctl, table, tmp_path):
    table.upsert(range(30_000), np.ones((30_000, 3), "f4"))
    ctl("backup", "t", "t.sqlite")
    copy = WireTable(table.wire, "copy").create(3, attributes=TYPES)
    command = [MATMULCTL, "restore", "copy", tmp_path / "t.sqlite", "--socket", daemon.socket]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as restoring:
        wait_until(lambda: staged_files(daemon) or restoring.poll() is not None, "the restore to begin")
        copy.upsert([30_000], VECTORS[:1])
    assert (restoring.returncode, copy.describe()["rows"]) == (0, 30_001)


def test_the_c_library(daemon):
    result = run(BUILD / "tests" / "table_cases", env={"MATMULD_SOCKET": daemon.socket})
    assert result.returncode == 0, result.stdout + result.stderr
    example = run(BUILD / "tests" / "example_search", env={"MATMULD_SOCKET": daemon.socket})
    assert (example.stdout, example.stderr) == ("id 30 at distance 2\nid 20 at distance 13\n", "")
