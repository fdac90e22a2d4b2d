"""The table operations on the socket, on rings and over HTTP: their rules, errors and limits."""

import collections
import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import DTYPES, MATMULD, WireError, frame, random_rows, run, wait_until
from harness.ring import Ring
from harness.tables import WireTable, assert_same_results, reference_search, search_results, upsert_request
from harness.users import NOBODY, connection_of, needs_root

ATTRIBUTES = {"price": "float", "shop": "str", "stock": "int", "new": "bool"}
VECTORS = np.random.default_rng(0).standard_normal((300, 8)).astype("f4")
COLUMNS = {"price": list(range(300)), "shop": ["a", "b", None] * 100}
ONE = [[1] * 8]


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    daemon = start_shared_daemon({"m": random_rows(4, 8)}, http=True, options={"http.infer": True})
    with daemon.connect() as wire:
        WireTable(wire).create(8, attributes=ATTRIBUTES).upsert(range(300), VECTORS, attributes=COLUMNS)
    return daemon


@pytest.fixture
def table(daemon):
    with daemon.connect() as wire:
        yield WireTable(wire)


@pytest.fixture
def new_table(daemon):
    with daemon.connect() as wire:
        yield WireTable(wire, "new")
        wire.request({"op": "drop_table", "table": "new"})


def two_rows(**fields):
    return {"op": "upsert", "ids": [0, 7], "vectors": ONE * 2, **fields}


def search(**fields):
    return {"op": "search", "queries": ONE, "k": 1, **fields}


@pytest.mark.parametrize(
    ("header", "error"),
    [
        (two_rows(ids=[0, -1]), "bad_request: row 1: an id must be 0 or more"),
        (two_rows(ids=[0, 1.5]), "bad_request: row 1: an id must be an integer"),
        (two_rows(ids=[7, 7]), r"bad_request: row 1 \(id 7\): the id comes twice"),
        (two_rows(vectors=[*ONE, [1]]), r"shape_mismatch: row 1 \(id 7\): the table has dim=8"),
        (two_rows(vectors=[*ONE, ["NaN"] * 8]), r"bad_request: row 1 \(id 7\): value 0"),
        (two_rows(vectors=[*ONE, [1e30] * 8]), r"bad_request: row 1 \(id 7\).*could overflow"),
        (two_rows(vectors=[*ONE, [1e-60] * 8]), r"bad_request: row 1 \(id 7\).*too small for f32"),
        (two_rows(vectors=ONE), "shape_mismatch: there are 2 ids, but vectors has 1"),
        (two_rows(attributes={"stock": [1, 2.5]}), r"row 1 \(id 7\): stock must be an integer, got 2.5"),
        (two_rows(attributes={"new": [True, 1]}), "row 1 .*new must be true or false"),
        (two_rows(attributes={"price": [1, "2"]}), "row 1 .*price must be a number"),
        (two_rows(attributes={"shop": ["a", "x" * 65537]}), "too_large: row 1 .*65536 bytes"),
        (two_rows(attributes={"a0; --": [1, 2]}), "no attribute .*it has price, shop, stock, new"),
        (two_rows(payloads=["", "x" * (2**20 + 1)]), "too_large: row 1 .*1048576 bytes"),
        (two_rows(payloads=["", {"base64": "?"}]), "row 1 .*a payload must be"),
        (two_rows(payload=["a", "b"]), 'upsert has no field "payload"'),
        (two_rows(**{"import": 5}), "import 5 is not under way"),
        ({"op": "upsert", "rows": 2}, "the payload is shorter"),
        (
            {"op": "upsert", "ids": [0, 300], "attributes": {"price": [5, 5]}},
            r"row 1 \(id 300\).*needs a vector",
        ),
        ({"op": "delete", "ids": [0, -1]}, "row 1: an id must be 0 or more"),
        ({"op": "delete"}, "give the ids"),
        ({"op": "import", "step": "end"}, "step must be"),
        ({"op": "get", "table": "m", "ids": []}, "unknown_matrix: .*which is a matrix; the tables are: t"),
        ({"op": "create_table", "dim": 8, "attributes": ATTRIBUTES}, "exists already"),
        ({"op": "create_table", "dim": 8, "exist_ok": True}, "exists with another definition"),
        ({"op": "create_table", "table": "m", "dim": 8}, "the name of a matrix"),
        ({"op": "create_table", "table": "../x", "dim": 8}, "no slash"),
        ({"op": "create_table", "table": "x" * 64, "dim": 8}, "1 to 63 bytes"),
        ({"op": "create_table", "table": "x", "dim": 16385}, "from 1 to 16384"),
        ({"op": "create_table", "table": "x", "dim": 1, "metric": "ip"}, "metric must be"),
        (
            {"op": "create_table", "table": "x", "dim": 1, "attributes": {"a b": "int"}},
            "letters, digits and _",
        ),
        ({"op": "create_table", "table": "x", "dim": 1, "attributes": {"ID": "int"}}, "a meaning in filters"),
        (search(k=65537), "from 1 to 65536"),
        (search(queries=[[1, 2]]), "shape_mismatch: query 0: the table has dim=8"),
        (search(queries=[*ONE, [1e30] * 8]), "bad_request: query 1 .*could overflow"),
        (search(filter="x"), 'search has no field "filter"'),
        (search(only=[1, "2"]), r"only\[1\]: an id must be"),
        (search(threshold="NaN"), "threshold must be a number"),
        (search(where=""), "column 1: expected an attribute's name"),
        (search(where="prize < 1"), 'column 1: the table has no attribute "prize"'),
        (search(where="price = 1"), "column 7: .*compare with =="),
        (search(where="1 < price < 2"), "column 11: comparisons do not chain"),
        (search(where="shop < 'a'"), "takes only ==, != and in"),
        (search(where="shop == 1"), "for shop, the value must be a string"),
        (search(where="shop == a"), "column 9: expected a number, a quoted string"),
        (search(where="shop == 'a"), "no closing quote"),
        (search(where="shop == null"), "write NAME is null"),
        (search(where="price < @most"), 'params has no "most"'),
        (search(where="price < @p", params={"p": "1 or 1"}), "must be a number"),
        (search(where="shop in @p", params={"p": "a"}), "must be a list"),
        (search(where="(" * 70 + "new" + ")" * 70), "nested more than 64 deep"),
        (search(where=" or ".join(["new"] * 1025)), "too_large: .*1024 comparisons"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_cause_and_changes_nothing(table, header, error):
    before = table.get([0, 7, 300])
    with pytest.raises(WireError, match=error):
        table.wire.request({"table": "t", **header}).check()
    assert table.get([0, 7, 300]) == before
    assert [entry["name"] for entry in table.wire.call("tables")["tables"]] == ["t"]


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        ("f16", 1e5, "too large for f16"),
        ("f16", 1e-7, "too small for f16"),
        ("f32", np.nan, "NaN"),
        ("bf16", np.inf, "NaN"),
    ],
)
def test_a_vector_that_the_table_would_ruin_is_refused(new_table, dtype, value, error):
    with pytest.raises(WireError, match=rf"row 1 \(id 6\).*{error}"):
        new_table.create(2, dtype=dtype).upsert([5, 6], np.array([[1, 1], [value, 1.3 * value]], "f4"))
    assert new_table.ids() == []


def test_distances_come_from_the_differences(new_table):
    new_table.create(2, metric="l2").upsert([3], np.array([[4096, 0]], "f4"))
    scores, ids = new_table.search(np.array([[4096, 1]], "f4"), 2)
    assert (scores.tolist(), ids.tolist()) == ([[1, np.inf]], [[3, -1]])


def test_a_cosine_takes_any_scale(new_table):
    rows = [[3e300, 4e300], [0, 0], [-3e-300, -4e-300], [4e-30, -3e-30]]
    new_table.create(2, metric="cosine").call("upsert", ids=[0, 1, 2, 3], vectors=rows)
    reply = new_table.call("search", queries=[[3e-200, 4e-200]], k=5)
    assert (reply["ids"][0][0], reply["ids"][0][3:], reply["scores"][0][4]) == (0, [2, -1], "-Infinity")
    assert reply["scores"][0][:4] == pytest.approx([1, 0, 0, -1], abs=1e-6)


def test_rows_in_json_come_back_as_they_went_in(new_table):
    names = [f"a{i}" for i in range(64)]
    payloads = ["é", None, *({"base64": text} for text in ("AA==", "/wA=", "//4A"))]
    columns = {name: [i, None, -i, 2**63 - 1, 0] for i, name in enumerate(names)}
    new_table.create(1, attributes=dict.fromkeys(names, "int"))
    new_table.call(
        "upsert", ids=[4, 3, 2, 1, 2**63 - 1], vectors=[[0.5]] * 5, attributes=columns, payloads=payloads
    )
    new_table.call("upsert", ids=[4, 3], payloads=[{}, None], attributes={"a63": [{}, None]})
    reply = new_table.call("get", ids=[4, 3, 2, 1, 2**63 - 1, -1])
    assert (reply["found"], reply["vectors"]) == ([True] * 5 + [False], [[0.5]] * 5 + [None])
    assert reply["payloads"] == [*payloads, None]
    assert reply["attributes"] == {name: [*values, None] for name, values in columns.items()}
    assert [row[2] for row in new_table.get([2, 1, 2**63 - 1]).values()] == [b"\0", b"\xff\0", b"\xff\xfe\0"]
    assert new_table.passing(where="a63 == 63") == [4]
    page = new_table.call("ids", count=2, **{"from": 2})
    assert (page["ids"], page["next"], new_table.call("ids", **{"from": 5})["next"]) == ([2, 3], 4, None)


def test_pipelined_writes_keep_their_order_and_fail_alone(daemon, new_table):
    new_table.create(1)
    requests = [upsert_request("new", [i % 3], np.full((1, 1), i, "f4")) for i in range(200)]
    requests[100] = upsert_request("new", [9], None)
    requests[199] = ({"op": "delete", "table": "new", "ids": [1]}, None)
    new_table.wire.send_raw(b"".join(frame(*request) for request in requests))
    assert [i for i in range(200) if not new_table.wire.receive()["ok"]] == [100]
    assert [each.tolist() for each in new_table.search(np.ones((1, 1), "f4"), 2)] == [[[198, 197]], [[0, 2]]]
    metrics = dict(line.rsplit(" ", 1) for line in daemon.http("/metrics").body.decode().splitlines())
    assert metrics['matmuld_table_rows{table="new"}'] == "2"
    assert metrics['matmuld_table_writes_total{table="new"}'] == "199"
    assert int(metrics['matmuld_table_commits_total{table="new"}']) < 199


def test_searches_with_different_filters_and_k_share_passes(start_daemon):
    """Together they have more tests and more results than one pass takes."""
    daemon = start_daemon(options={"batch.max_delay_us": 20_000})
    table = WireTable(daemon.connect()).create(8, attributes=ATTRIBUTES)
    table.upsert(range(300), VECTORS, attributes=COLUMNS)
    cases = [({"where": f"price >= {i}"}, range(i, 300), 1 + i) for i in range(40)]
    cases += [({"where": " or ".join(f"id == {i}" for i in range(5, 1005))}, range(5, 300), 3)] * 20
    cases += [({}, range(300), 65536)] * 6
    header = {"op": "search", "table": "t", "shape": [2, 8], "dtype": "f32"}
    requests = b"".join(frame({**header, "k": k, **fields}, VECTORS[:2].tobytes()) for fields, _, k in cases)
    threading.Thread(target=table.wire.send_raw, args=(requests,)).start()
    for _, ids, k in cases:
        wanted = reference_search("dot", VECTORS[:2], ids, VECTORS[ids], k)
        assert_same_results(search_results(table.wire.receive().check().payload, 2, k), wanted)
    assert daemon.call("stats")["batches"] < len(cases)


def test_a_bad_query_is_named_among_many(table):
    queries = np.tile(VECTORS, (10, 1))
    queries[2345, 3] = np.nan
    with pytest.raises(WireError, match="query 2345 holds NaN"):
        table.search(queries, 1)


@pytest.mark.plain_build
def test_no_search_sees_part_of_a_write_that_reaches_the_device_in_parts(daemon, new_table):
    rows, seen = 1200, set()
    new_table.create(2048).upsert(range(rows), np.zeros((rows, 2048), "f4"))

    def write():
        for stamp in (1, 2):
            new_table.upsert(range(rows), np.full((rows, 2048), stamp, "f4"))

    writer = threading.Thread(target=write)
    writer.start()
    with daemon.connect() as wire:
        while writer.is_alive() or (2, 2) not in seen:
            scores = WireTable(wire, "new").search(np.eye(1, 2048, dtype="f4"), 2, only=[0, rows - 1])[0]
            seen.add(tuple(scores[0].tolist()))
    assert seen <= {(0, 0), (1, 1), (2, 2)}


def test_an_import_with_a_refused_part_cannot_be_committed(new_table):
    number = {"import": new_table.create(8).call("import", step="begin")["import"]}
    new_table.upsert(range(10), VECTORS[:10], **number)
    with pytest.raises(WireError, match=r"row 11 \(id 11\)"):
        new_table.upsert([10, 11], VECTORS[:2] * np.array([[1], [np.inf]], "f4"), **number)
    with pytest.raises(WireError, match="not under way"):
        new_table.call("import", step="commit", **number)
    assert new_table.ids() == []


@pytest.mark.plain_build
def test_the_order_of_an_imports_ids_does_not_change_what_is_written(new_table):
    """Rows that reach SQLite out of order split its pages, which is slow and leaves them part empty."""
    sizes = []
    for ids in (np.arange(2000), np.random.default_rng(0).permutation(2000)):
        number = {"import": new_table.create(384).call("import", step="begin")["import"]}
        for part in np.split(ids, 40):
            new_table.upsert(part, np.ones((len(part), 384), "f4"), **number)
        new_table.call("import", step="commit", replace=True, **number)
        sizes.append(new_table.describe()["disk_bytes"])
        new_table.call("drop_table")
    assert sizes[0] == sizes[1] > 2000 * 384 * 4


def test_a_ring_carries_searches(table):
    region, memory = table.wire.alloc(4096)
    queries = VECTORS[:3].astype(DTYPES["bf16"])
    memory[: queries.nbytes] = queries.tobytes()
    with Ring(table.wire) as ring:

        def call(text, flags=7):
            at = ring.texts_at + 1024 * (ring.submitted % ring.entries)
            ring.memory[at : at + len(text)] = text
            return ring.call(
                (region, 0), (region, 1024), 3, 8, target=("t", None, None), flags=flags, dtype=2, top_k=5
            )

        for text, flags, ids in [(b"", 3, range(300)), (b'{"where":"shop == \'b\'"}\0', 7, range(1, 300, 3))]:
            assert call(text, flags).code is None
            wanted = reference_search("dot", queries, ids, VECTORS[ids], 5)
            assert_same_results(search_results(memory[1024:], 3, 5), wanted)
        assert "no attribute" in call(b'{"where":"x"}\0').text
        assert call(b"{" * 1024).code == call(b'{"k":1}\0').code == "bad_request"
        assert "is a table" in call(b"", flags=1).text


def test_a_dropped_table_frees_its_name_its_memory_and_its_files(daemon, new_table):
    before = daemon.call("stats")["device_memory_bytes"]
    new_table.create(8).upsert(range(300), VECTORS)
    assert daemon.call("stats")["device_memory_bytes"] > before
    new_table.call("drop_table")
    wait_until(lambda: daemon.call("stats")["device_memory_bytes"] == before, "the memory to be freed")
    assert not list(daemon.state_dir.glob("*/tables/new*"))
    assert new_table.create(3).ids() == []


def test_a_matrix_cannot_take_a_tables_name(start_daemon):
    daemon = start_daemon({"m": random_rows(4, 8)})
    WireTable(daemon.connect()).create(8)
    assert daemon.gemm(random_rows(1, 8)).shape == (1, 4)  # still the only matrix
    assert [entry["name"] for entry in daemon.call("info")["tables"]] == ["t"]
    daemon.write_config({"t": random_rows(4, 8)})
    with pytest.raises(WireError, match=r'reload_failed.*cannot both be named "t"'):
        daemon.call("reload")
    checked = run(MATMULD, *daemon.command[1:], "--set", f"state_dir={daemon.state_dir}", "--check")
    assert (checked.returncode, "cannot both be named" in checked.stderr) == (78, True)


@needs_root
@pytest.mark.cpu_only
def test_anyone_may_read_and_only_administrators_write(start_daemon):
    daemon = start_daemon(options={"socket_group": NOBODY})
    daemon.folder.chmod(0o755)
    WireTable(daemon.connect()).create(8).upsert([1], VECTORS[:1])
    with connection_of(daemon.socket, NOBODY, []) as wire:
        for op in ("create_table", "drop_table", "upsert", "delete", "import", "backup"):
            assert wire.request({"op": op, "table": "t"}).code == "forbidden"
        table = WireTable(wire)
        assert table.passing() == table.ids() == list(table.get([1])) == [1]


def post(daemon, path, fields, token=None):
    response = daemon.http(path, "POST", json.dumps(fields), token and {"Authorization": f"Bearer {token}"})
    return response.status, json.loads(response.body)


def test_http_searches_and_reads_but_does_not_write(daemon):
    status, reply = post(
        daemon, "/v2/tables/t/search", {"queries": VECTORS[:2].tolist(), "k": 3, "where": "price < 9"}
    )
    wanted = reference_search("dot", VECTORS[:2], range(9), VECTORS[:9], 3)
    assert (status, reply["scores"], reply["ids"]) == (200, wanted[0].tolist(), wanted[1].tolist())
    assert post(daemon, "/v2/tables/t/get", {"ids": [1]})[1]["attributes"]["shop"] == ["b"]
    assert json.loads(daemon.http("/v2/tables").body)["tables"][0]["rows"] == 300
    broken = daemon.http("/v2/tables/t/ids", "POST", b"{")
    assert json.loads(broken.body)["error"].startswith("the body must be JSON: ")
    assert post(daemon, "/v2/tables/x/get", {"ids": [1]})[0] == 404
    assert post(daemon, "/v2/tables/t/search", {"queries": ONE})[0] == 400
    for op in ("create", "drop", "upsert", "delete", "import"):
        status, reply = post(daemon, f"/v2/tables/t/{op}", {"ids": [1]})
        assert (status, "http.table_writes" in reply["error"]) == (403, True)


@pytest.mark.cpu_only
def test_http_writes_need_their_option_and_the_token(start_daemon, tmp_path):
    token = "a-token-for-this-test"
    (tmp_path / "token").write_text(token)
    (tmp_path / "token").chmod(0o600)
    options = {"http.table_writes": True, "http.token_file": tmp_path / "token"}
    daemon = start_daemon(http=True, options=options)
    assert post(daemon, "/v2/tables/t/create", {"dim": 8})[0] == 401
    assert post(daemon, "/v2/tables/t/create", {"dim": 8}, token)[0] == 200
    assert post(daemon, "/v2/tables/t/upsert", {"ids": [4, 5], "vectors": ONE * 2}, token)[0] == 200
    assert post(daemon, "/v2/tables/t/delete", {"ids": [4]}, token) == (200, {"removed": 1})
    assert WireTable(daemon.connect()).ids() == [5]
    for op in ("get", "ids", "search"):  # which need http.infer
        assert post(daemon, f"/v2/tables/t/{op}", {}, token)[0] == 403
    assert daemon.http("/v2/tables/t/drop", "POST", None, {"Authorization": f"Bearer {token}"}).status == 200
    refused = run(
        MATMULD, "--backend", "cpu", "--check", "--http", "127.0.0.1:0", "--set", "http.table_writes=true"
    )
    assert (refused.returncode, "http.token_file" in refused.stderr) == (78, True)


def test_a_table_is_dropped_and_the_daemon_stopped_under_load(start_daemon):
    daemon = start_daemon(options={"spin_us": 0, "health.probe_ms": 20})
    codes = collections.Counter()

    def repeat(*actions):
        with contextlib.suppress(OSError, EOFError), daemon.connect() as wire:
            for action in itertools.cycle(actions):
                try:
                    action(WireTable(wire))
                    codes["ok"] += 1
                except WireError as error:
                    codes[error.code] += 1

    def write(table):
        table.upsert(range(50), VECTORS[:50], attributes={"shop": [str(codes["ok"] % 7)] * 50})

    work = [
        [
            lambda t: t.create(8, attributes=ATTRIBUTES),
            write,
            lambda t: t.call("backup"),
            lambda t: t.call("drop_table"),
        ],
        [write, lambda t: t.delete(range(25))],
        [lambda t: t.search(VECTORS[:2], 3, where="shop != '3'")],
        [lambda t: t.get([1, 30]), WireTable.describe],
    ]
    with ThreadPoolExecutor(len(work)) as threads:
        running = [threads.submit(repeat, *actions) for actions in work]
        try:
            wait_until(lambda: daemon.log.count("dropped") >= 10, "ten drops")
        finally:
            daemon.stop()
        for each in running:
            each.result()
    assert {"ok", "unknown_matrix"} <= set(codes) <= {"ok", "unknown_matrix", "unavailable"}
