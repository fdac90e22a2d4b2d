"""Tables through the Python package."""

import asyncio
import pickle
import signal
import threading

import numpy as np
import pytest

from harness import assert_same_bits
from harness.package import import_package
from harness.tables import assert_same_results, reference_search

matmuld = import_package()

VECTORS = np.random.default_rng(0).standard_normal((50, 6)).astype("f4")
TYPES = {"price": float, "shop": str, "stock": int, "new": bool}


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon()


@pytest.fixture
def client(daemon):
    with matmuld.connect(daemon.socket, spin_us=0) as client:
        yield client
        for name in client.tables():
            client.drop_table(name)


@pytest.fixture
def items(client):
    table = client.create_table("items", dim=6, metric="l2", attributes=TYPES)
    attributes = {"price": np.arange(50) / 2, "shop": np.array(["a", "b"] * 25), "new": [np.True_] * 50}
    table.upsert(
        np.arange(50, dtype="u2"), VECTORS, attributes=attributes, payloads=[f"é{i}" for i in range(50)]
    )
    return table


@pytest.mark.parametrize("transport", ["ring", "regions", "payload"])
def test_search(daemon, items, transport):
    with matmuld.connect(daemon.socket, transport=transport, spin_us=0) as client:
        table = client.table("items")
        for fields, ids in [
            ({}, range(50)),
            (
                {
                    "where": "price < @most and shop in @shops",
                    "params": {"most": np.float32(5), "shops": {"b"}},
                },
                range(1, 10, 2),
            ),
            ({"only": np.arange(7, 3000), "exclude": [49, -1]}, range(7, 49)),  # too long for a ring's slot
            ({"only": []}, range(0)),
        ]:
            assert_same_results(
                table.search(VECTORS[:3], 7, **fields),
                reference_search("l2", VECTORS[:3], ids, VECTORS[ids], 7),
            )
        assert table.search(VECTORS[:6].reshape(2, 3, 6), 5000).ids.shape == (2, 3, 5000)
        assert table.search(VECTORS[:0], 2).scores.shape == (0, 2)
        assert table.search(VECTORS[4].tolist(), 2, threshold=0).ids.tolist() == [4, -1]


def test_writes_and_reads(client, items):
    items.upsert(
        [1, 2], None, attributes={"price": [None, np.inf], "stock": [2**63 - 1, 0]}, payloads=[None, b"\0"]
    )
    items.upsert(60, VECTORS[0].astype("f8"), attributes={"shop": "c"}, payloads="one")
    items.upsert([], [])
    items.upsert([0, 1], np.fromiter(VECTORS[:2], object))  # as a data frame's column holds vectors
    assert (items.delete(range(3, 55)), items.delete([]), len(items)) == (47, 0, 4)
    assert items.ids().tolist() == [0, 1, 2, 60]
    rows = pickle.loads(pickle.dumps(items)).get([60, -1, 2, 1, 0])
    assert rows.found.tolist() == [True, False, True, True, True]
    assert rows.vectors.tolist() == [VECTORS[0].tolist(), [0] * 6, *VECTORS[2::-1].tolist()]
    assert rows.attributes == {
        "price": [None, None, np.inf, None, 0],
        "shop": ["c", None, "a", "b", "a"],
        "stock": [None, None, 0, 2**63 - 1, None],
        "new": [None, None, True, True, True],
    }
    assert rows.payloads == [b"one", None, b"\0", None, "é0".encode()]
    assert items.get([]).vectors.shape == (0, 6)
    again = client.create_table("items", dim=6, metric="l2", attributes=TYPES, exist_ok=True)
    assert (again.dim, again.metric, again.dtype, again.attributes, len(again)) == (6, "l2", "f32", TYPES, 4)
    with pytest.raises(matmuld.Error, match="where must be text"):
        items.search(VECTORS, 1, where={"shop": "a"})
    with pytest.raises(TypeError, match="name"):
        client.table(None)
    client.drop_table("items")
    with pytest.raises(matmuld.UnknownMatrixError):
        items.search(VECTORS, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": [1, 2.0]}, "row 1: an id must be an integer"),
        ({"ids": [1, True]}, "row 1: an id must be an integer"),
        ({"ids": np.array([1, 2**63], "u8")}, "row 1: an id must be an integer"),
        ({"ids": [1, -2]}, "row 1: an id must be 0 or more"),
        ({"vectors": VECTORS[:3]}, "2 ids"),
        ({"vectors": VECTORS[:2, :5]}, "dim=6"),
        ({"vectors": np.ones((2, 6), int)}, "got int64"),
        ({"vectors": [[1] * 6, [1e40] * 6]}, "row 1 .*too large"),
        ({"vectors": [[1] * 6, [1] * 5]}, "row 1 .*6 numbers"),
        ({"vectors": [[1] * 6, None]}, "row 1 .*6 numbers"),
        ({"vectors": [[1] * 6, [1] * 5 + [None]]}, "row 1 .*6 numbers"),
        ({"ids": {1, 2}}, "no order"),
        ({"attributes": [{"stock": 1}, {"stock": 2}]}, "attributes must be a dict"),
        ({"attributes": {"shop": ["a", np.inf]}}, "row 1 .*shop must be a string"),
        ({"attributes": {"price": [1, "Infinity"]}}, "row 1 .*price must be a number"),
        ({"attributes": {"price": [1, np.nan]}}, r"row 1 \(id 2\): price is NaN"),
        ({"attributes": {"stock": [1, 2**63]}}, "row 1 .*64 bits"),
        ({"attributes": {"stock": [1, {}]}}, "row 1 .*64 bits"),
        ({"attributes": {"shop": ["a", "\0"]}}, "row 1 .*NUL"),
        ({"attributes": {"shop": "ab"}}, "must be a list"),
        ({"payloads": ["a", 5]}, "row 1 .*bytes, text or None"),
    ],
)
def test_bad_values_name_their_row(items, change, message):
    with pytest.raises(matmuld.Error, match=message):
        items.upsert(**{"ids": [1, 2], "vectors": VECTORS[:2], **change})
    assert items.get([1]).vectors.tolist() == [VECTORS[1].tolist()]


def test_columns_of_pandas_and_arrow(items):
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    frame = pandas.DataFrame({"stock": [3, np.nan], "shop": [None, "c"]}).convert_dtypes()
    items.upsert([1, 2], None, attributes=frame, payloads=frame["shop"])
    rows = items.get([1, 2])
    assert (rows.attributes["stock"], rows.payloads) == ([3, None], [None, b"c"])

    columns = arrow.table({"id": [2, 1], "vector": list(VECTORS[8:10]), "shop": ["d", None]})
    items.upsert(columns["id"], columns["vector"], attributes={"shop": columns["shop"]})
    rows = items.get([2, 1])
    assert (rows.vectors.tolist(), rows.attributes["shop"]) == (VECTORS[8:10].tolist(), ["d", None])


def test_float64_keeps_its_direction_for_a_cosine(client):
    table = client.create_table("t", dim=2, metric="cosine", dtype="bf16")
    table.upsert([0, 1], [[2.0**80, 0], [3e300, 4e300]])
    assert table.get([0]).vectors.tolist() == [[2.0**80, 0]]
    assert table.search([3e-300, 4e-300], 2).scores.tolist() == pytest.approx([1, 0.6], abs=1e-3)


@pytest.mark.parametrize("change", [{"metric": "dot"}, {"attributes": {"x": str}}], ids=str)
def test_no_value_is_converted_for_a_definition_that_the_name_has_lost(daemon, client, change):
    definition = {"dim": 1, "metric": "cosine", "attributes": {"x": float}}
    old = client.create_table("t", **definition)

    async def search_after_the_change():
        async with await matmuld.connect_async(daemon.socket) as other:
            table = await other.table("t")
            assert (await table.search([2.0**110], 1)).ids == [-1]
            daemon.signal(signal.SIGSTOP)  # a search that held up the loop would never see it go on
            asyncio.get_running_loop().call_later(0.05, daemon.signal, signal.SIGCONT)
            assert (await table.search([2.0**110], 1)).ids == [-1]
            client.drop_table("t")
            client.create_table("t", **{**definition, **change})
            await table.search([2.0**110], 1)

    for call in (
        lambda: asyncio.run(search_after_the_change()),
        lambda: old.search([2.0**110], 1),
        lambda: old.upsert(1, [2.0**-110]),
        lambda: old.upsert(1, [1.0], attributes={"x": np.inf}),
    ):
        with pytest.raises(matmuld.Error, match="another definition; open it again"):
            call()
    assert len(old) == 0


def test_an_upsert_of_many_requests_is_one_write_despite_signals(client):
    count = 70_000
    table = client.create_table("t", dim=1, attributes={"s": str})
    ids, vectors = np.arange(count), np.arange(count, dtype="f4")[:, None]
    with pytest.raises(matmuld.Error, match=r"row 69999 \(id 0\): the id comes twice"):
        table.upsert(ids % (count - 1), vectors)
    with pytest.raises(matmuld.Error, match="row 69999 "):
        table.upsert(ids, np.where(vectors == count - 1, np.nan, vectors))
    assert len(table) == 0
    handler = signal.signal(signal.SIGALRM, lambda *_: None)
    timer = signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    try:
        table.upsert(ids, vectors, attributes={"s": [f"{i:040}" for i in ids]})
        assert table.delete(ids[1::2]) == count // 2
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
    assert table.search([1.0], 65536).ids.tolist() == [*ids[-2::-2], *[-1] * (65536 - count // 2)]
    assert table.get(ids).found.tolist() == [True, False] * (count // 2)


def test_a_get_too_large_for_one_reply(client):
    table, payloads = client.create_table("t", dim=6), [bytes([i]) * 2**20 for i in range(50)]
    table.upsert(range(50), VECTORS, payloads=payloads)
    assert table.get(range(50)).payloads == payloads


def test_a_cancelled_write_does_not_undo_the_next(daemon, client):
    began, may_go_on = threading.Event(), threading.Event()

    class SlowVector:
        def __array__(self, dtype=None, copy=None):
            began.set()
            may_go_on.wait(30)
            return VECTORS[:1]

    async def main():
        async with await matmuld.connect_async(daemon.socket) as other:
            table = await other.create_table("cancelled", dim=VECTORS.shape[1])
            first = asyncio.create_task(table.upsert([1], SlowVector()))
            await asyncio.to_thread(began.wait)
            first.cancel()
            asyncio.get_running_loop().call_later(0.2, may_go_on.set)
            await table.upsert([1], VECTORS[1:2])
            await asyncio.get_running_loop().shutdown_default_executor()

    asyncio.run(main())
    assert_same_bits(client.table("cancelled").get([1]).vectors, VECTORS[1:2])


def test_asyncio(daemon, client):
    async def main():
        async with await matmuld.connect_async(daemon.socket) as client:
            table = await client.create_table("t", dim=6, attributes={"n": int})
            await asyncio.gather(*(table.upsert([i], VECTORS[i], attributes={"n": [i]}) for i in range(20)))
            results = await asyncio.gather(
                *(table.search(VECTORS[:2], 1 + i, where="n >= @i", params={"i": i}) for i in range(20))
            )
            for i, result in enumerate(results):
                assert_same_results(
                    result, reference_search("dot", VECTORS[:2], range(i, 20), VECTORS[i:20], 1 + i)
                )
            assert await table.delete(range(2, 20)) == 18
            daemon.stop()
            daemon.start()
            assert sorted((await table.search(VECTORS[0], 2)).ids) == [0, 1] == (await table.ids()).tolist()
            assert (await (await client.table("t")).count(), await client.tables()) == (2, ["t"])
            assert (await table.get([1])).attributes == {"n": [1]}
            await client.drop_table("t")

    asyncio.run(main())
