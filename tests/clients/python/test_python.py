"""The Python package: what it takes, what it gives, and what it refuses."""

import asyncio
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import DTYPES, assert_right, assert_same_bits, random_rows, reference
from harness.package import import_package

matmuld = import_package()

N, K = 300, 64
B = random_rows(N, K)
A = random_rows(240, K)
WIDE = random_rows(9, 4096)
TRANSPORTS = ["auto", "payload", "regions", "ring"]


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    matrices = {
        "w": {"weights": B, "label": "first"},
        "brain": random_rows(N, K, "bf16"),
        "layer": {"weights": B, "epilogue": "relu(x - 1)"},
        "wide": WIDE,
        "table": {"weights": B, "writable": True},
    }
    return start_shared_daemon(matrices, config={"default_matrix": "w"})


@pytest.fixture(scope="module")
def expected(daemon):
    result = daemon.gemm(A)
    assert_right(result, reference(A, B))
    return result


@pytest.fixture
def client(daemon):
    with matmuld.connect(daemon.socket) as client:
        yield client


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_transport_gives_the_same_bits(daemon, expected, transport):
    scores = daemon.gemm(A, matrix="layer", out_dtype="f32")
    order = np.argsort(-scores, axis=1, kind="stable")[:, :70]
    with matmuld.connect(daemon.socket, transport=transport) as client:
        for m in (0, 1, 1, 7, 240):
            assert_same_bits(client.gemm(A[:m]), expected[:m])
            assert_same_bits(client.gemm(A[:m], "layer", out_dtype="f32"), scores[:m])
            assert_same_bits(client.reduce(A[:m], "max", "layer"), scores[:m].max(axis=1))
            values, indices = client.top_k(A[:m], 70, "layer")
            assert_same_bits(indices, order[:m].astype(np.int32))
            assert_same_bits(values, np.take_along_axis(scores[:m], indices, 1))


def test_any_layout_and_any_leading_dimensions(client, expected):
    assert_same_bits(client.gemm(A[5]), expected[5])
    assert_same_bits(client.gemm(A.reshape(4, 6, 10, K)), expected.reshape(4, 6, 10, N))
    assert_same_bits(client.gemm(A[::-3]), expected[::-3])
    assert_same_bits(client.gemm(np.asfortranarray(A)), expected)
    assert_same_bits(client.gemm(np.broadcast_to(A[0], (3, K))), expected[[0, 0, 0]])
    assert_same_bits(client.gemm(A.astype(">f2")), expected)
    assert client.top_k(A[0], 3).indices.shape == (3,)
    assert client.top_k(A.reshape(4, 60, K), 3).values.shape == (4, 60, 3)
    assert client.reduce(A[0], "sum").shape == ()


def test_the_result_follows_the_inputs_dtype(daemon, client, expected):
    wide = daemon.gemm(A, out_dtype="f32")
    assert_same_bits(client.gemm(A.astype(np.float32)), wide)
    for a in (A.astype(np.float64), A.tolist()):
        assert_same_bits(client.gemm(a), wide.astype(np.float64))
        assert_same_bits(client.gemm(a, out_dtype=np.float16), expected)
    assert_same_bits(client.gemm(A, out=np.empty((240, N))), wide.astype(np.float64))
    assert_same_bits(client.gemm(A.astype(np.float32), out_dtype=np.float16), expected)
    assert_same_bits(client.gemm([1] + [0] * (K - 1)), B[:, 0].astype(np.float64))
    brain = A.astype(DTYPES["bf16"])
    assert_same_bits(client.gemm(brain, "brain"), daemon.gemm(brain, matrix="brain"))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda c: c.gemm(A[:, 1:]), "ShapeError", r"K=64, got shape \(240, 63\)"),
        (lambda c: c.gemm(np.float32(1)), "ShapeError", r"K=64, got shape \(\)"),
        (lambda c: c.gemm(A, out=np.empty((240, 3), "f2")), "ShapeError", r"\(240, 300\), got \(240, 3\)"),
        (lambda c: c.gemm(A, "brain"), "DtypeError", "takes bfloat16, float32 or float64, not float16"),
        (lambda c: c.gemm(A.astype(np.uint16)), "DtypeError", "float64, got uint16"),
        (lambda c: c.gemm(A, out=np.empty((240, N), "i4")), "DtypeError", "float64, got int32"),
        (lambda c: c.gemm(A, out=np.empty((240, 3))), "ShapeError", r"\(240, 300\), got \(240, 3\)"),
        (lambda c: c.empty(3, np.float64), "DtypeError", "use float32"),
        (lambda c: c.gemm(A, "nothing"), "UnknownMatrixError", "nothing.*brain"),
        (lambda c: c.gemm(A, version="0" * 16), "VersionError", "0{16}"),
        (lambda c: c.top_k(A, 1, label="second"), "VersionError", "first"),
        (lambda c: c.top_k(A, N + 1), "Error", "300"),
        (lambda c: c.gemm(np.ma.masked_less(A, 0)), "Error", "masked"),
        (lambda c: c.put("w", B), "Error", "writable"),
    ],
)
def test_errors_say_what_was_wanted_and_what_came(client, expected, call, kind, message):
    with pytest.raises(getattr(matmuld, kind), match=message) as caught:
        call(client)
    assert pickle.loads(pickle.dumps(caught.value)).code == caught.value.code
    assert_same_bits(client.gemm(A[0]), expected[0])


def test_versions_and_labels(daemon, client, expected):
    version = next(entry["version"] for entry in daemon.call("info")["matrices"] if entry["name"] == "w")
    assert client.describe() == matmuld.Matrix("w", N, K, "f16", version, "first")
    best = pickle.loads(pickle.dumps(client.top_k(A, 1)))
    assert (len(best), best.version, best.label) == (2, version, "first")
    assert_same_bits(client.gemm(A, version=version, label="first"), expected)
    assert client.health() == "ready" and client.info()["protocol"] == 1 and client.stats()["requests"] > 0


def test_a_put_may_change_the_shape_under_another_client(daemon, client):
    with matmuld.connect(daemon.socket) as publisher:
        for n, k in [(N, K), (N + 50, K), (20, K), (20, 8)]:
            version = publisher.put("table", random_rows(n, k), label=f"{n}x{k}")
            a = random_rows(3, k)
            assert_right(client.gemm(a, "table", version=version), reference(a, random_rows(n, k)))
    client.reload()
    assert client.describe("table").label == "20x8"


def test_empty_and_out(client, expected):
    a, c = client.empty(A.shape), client.empty((240, N))
    a[...], c[...] = A, np.nan
    assert client.gemm(a, out=c) is c
    assert_same_bits(c, expected)
    c[...] = 0
    client.gemm(a[3:5], out=c[1:3])  # at an offset that is no multiple of 16
    assert_same_bits(c[1:3], expected[3:5])
    assert not c[0].any() and not c[3:].any()

    strided = np.zeros((N, 240), np.float16).T
    assert_same_bits(client.gemm(A, out=strided), expected)
    both = np.zeros(N, np.float16)
    both[:K] = A[0]
    assert_same_bits(client.gemm(both[:K], out=both), expected[0])
    with pytest.raises(ValueError, match="read-only"):
        client.gemm(A, out=expected)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_tall_array_goes_in_pieces_with_the_same_bits(daemon, transport):
    a = np.resize(random_rows(251, WIDE.shape[1]), (4200, WIDE.shape[1]))  # more than one staging buffer
    expected = np.resize(daemon.gemm(a[:251], matrix="wide"), (4200, len(WIDE)))
    with matmuld.connect(daemon.socket, transport=transport) as client:
        for m in (128, 971, 4200):
            before = client.stats()["requests"]
            assert_same_bits(client.gemm(a[:m], "wide"), expected[:m])
            assert (client.stats()["requests"] - before > 1) == (transport != "payload")
        out = client.empty(expected[:300].shape)
        assert_same_bits(client.gemm(a[:300].astype(np.float32), "wide", out=out), expected[:300])

        shared = client.empty(a[:300].shape)
        shared[...], before = a[:300], client.stats()["requests"]
        assert_same_bits(client.gemm(shared[100:], "wide"), expected[100:300])
        assert client.stats()["requests"] == before + 1


def test_all_pieces_come_from_one_version(client):
    a, tables = np.ones((8192, 4096), np.float16), [np.full((3, 4096), x, np.float16) for x in (1, 2)]
    client.put("table", tables[0])
    with ThreadPoolExecutor(1) as thread:
        products = thread.submit(lambda: [client.gemm(a, "table") for _ in range(4)])
        while not products.done():
            tables.reverse()
            client.put("table", tables[0])
    for result in products.result():
        assert np.unique(result).tolist() in ([4096], [8192])


@pytest.mark.parametrize("transport", ["auto", "payload"])
def test_products_succeed_while_puts_alternate_between_two_heights(daemon, expected, transport, monkeypatch):
    """Each description is out of date by the time of the product, and looks the same as the one before."""
    describe, heights = matmuld._pool.PooledConnection.describe, []

    def describe_between_puts(pooled, name):
        daemon.call("put", B[:50].tobytes(), matrix="table", shape=[50, K], dtype="f16")
        description = describe(pooled, name)
        n = heights.pop() if heights else 50
        daemon.call("put", B[:n].tobytes(), matrix="table", shape=[n, K], dtype="f16")
        return description

    async def multiply_in_a_loop():
        async with await matmuld.connect_async(daemon.socket, transport=transport) as client:
            return await client.gemm(A, "table")

    monkeypatch.setattr(matmuld._pool.PooledConnection, "describe", describe_between_puts)
    with matmuld.connect(daemon.socket, transport=transport) as client:
        for multiply in (lambda: client.gemm(A, "table"), lambda: asyncio.run(multiply_in_a_loop())):
            heights[:] = [90, 90, 20, 20]
            assert_same_bits(multiply(), expected[:, :50])
            assert not heights


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_asyncio_gathers_of_mixed_heights_end(daemon, expected, transport):
    """Each new height needs new shared memory, and setting that up reads the other tasks' answers."""

    async def multiply(client, m, pauses):
        for _ in range(pauses):
            await asyncio.sleep(0)
        time.sleep(0.001)  # as a task's own work does, during which answers arrive
        assert_same_bits(await client.gemm(A[:m]), expected[:m])

    async def main():
        for _ in range(4):
            async with await matmuld.connect_async(daemon.socket, transport=transport, timeout=10) as client:
                await client.gemm(A[0])
                for m in (3, 9, 30, 100, 240):
                    await asyncio.gather(multiply(client, 1, 0), multiply(client, m, 2))

    asyncio.run(main())


def test_results_never_change_and_outlive_the_client(client, expected):
    results = [client.gemm(np.roll(A, shift, 0))[1:] for shift in range(100)]
    assert sum(result.base.flags.owndata for result in results) in range(1, 100)
    client.close()
    for shift, result in enumerate(results):
        assert_same_bits(result, np.roll(expected, shift, 0)[1:])
    with pytest.raises(matmuld.Error, match="closed"):
        client.gemm(A)


def test_threads_share_a_client(client, expected):
    def work(row):
        out = client.empty(N, np.float16)
        for _ in range(20):
            assert_same_bits(client.gemm(A[row : row + 120]), expected[row : row + 120])
            assert_same_bits(client.gemm(A[row], out=out), expected[row])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(8)))


@pytest.mark.parametrize("transport", ["auto", "payload"])
def test_asyncio_tasks_each_get_their_own_answer(daemon, expected, transport):
    async def main():
        async with await matmuld.connect_async(daemon.socket, transport=transport) as client:
            await client.gemm(A[0])
            rows = [i % 240 for i in range(700)]  # more than a connection takes at once
            tasks = [asyncio.create_task(client.gemm(A[row])) for row in rows]
            refused = asyncio.create_task(client.gemm(A, label="second"))
            await asyncio.sleep(0)
            for task in tasks[::7]:
                task.cancel()
            for i, result in enumerate(await asyncio.gather(*tasks, return_exceptions=True)):
                if i % 7:
                    assert_same_bits(result, expected[rows[i]])
            with pytest.raises(matmuld.VersionError):
                await refused

            for n in (40, 90):
                await client.put("table", B[:n], label=f"{n} rows")
                assert_same_bits(await client.gemm(A, "table"), expected[:, :n])
            best = await client.top_k(A, 2, "table")
            assert best.label == "90 rows"
            assert_same_bits(await client.reduce(A, "max", "table"), best.values[:, 0])

    asyncio.run(main())
