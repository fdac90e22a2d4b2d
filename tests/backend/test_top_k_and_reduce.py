"""top_k, reduce and normalize, judged by the daemon's own f32 result and by float64."""

import warnings

import numpy as np
import pytest

from harness import DTYPES, assert_right, assert_same_bits, random_rows, reference

REDUCTIONS = ("sum", "min", "max", "nanmin", "nanmax", "logsumexp")
K = 24


def small_integers(rows, seed):
    """Products of these tie all the time, and their zeros turn an infinite input into NaN."""
    return np.random.default_rng(seed).integers(-2, 3, (rows, K)).astype(np.float16)


def awkward_rows(count):
    """Rows whose results are ordinary, tied, all zero, all NaN, or a mix of NaN and both infinities."""
    a = random_rows(count, K, seed=2)
    a[1::6] = small_integers(len(a[1::6]), 3)
    a[2::6, 0] = np.inf
    a[3::6] = 0
    a[4::6, 5] = np.nan
    a[5::6, 1] = -np.inf
    return a


@pytest.fixture(scope="module")
def weights():
    rising = np.zeros((20000, K), np.float16)  # each column beats the last: the worst case for a threshold
    rising[:, 0], rising[:, 1] = np.divmod(np.arange(20000), 256)
    return {
        "one": random_rows(1, K),
        "odd": small_integers(33, 0),
        "middling": random_rows(1500, K, "bf16"),
        "tied": small_integers(5003, 1),
        "tall": random_rows(70001, K),
        "rising": rising,
    }


@pytest.fixture(scope="module")
def table():
    """Rows of very different lengths, one of them zero."""
    table = random_rows(301, 77, "f32") * np.logspace(-6, 6, 301, dtype=np.float32)[:, None]
    table[7] = 0
    return table


@pytest.fixture(scope="module")
def daemon(start_shared_daemon, weights, table):
    cosines = {f"cosine_{t}": {"weights": table, "dtype": t, "normalize": True} for t in ("f16", "bf16")}
    signed_zeros = {"weights": weights["tied"], "epilogue": "x * 0"}
    return start_shared_daemon({**weights, **cosines, "signed_zeros": signed_zeros})


def scores_of(daemon, name, a):
    return daemon.gemm(a, matrix=name, out_dtype="f32")


def ranking(scores):
    return np.argsort(-scores, axis=1, kind="stable").astype(np.int32)  # NaN sorts last


def assert_top_k(reply, scores, order, k):
    assert_same_bits(reply.indices, order[:, :k])
    assert_same_bits(reply.array, np.take_along_axis(scores, order[:, :k], axis=1))


def reduced(scores, reduction):
    scores = scores.astype(np.float64)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        if reduction != "logsumexp":
            return getattr(np, reduction)(scores, axis=1, keepdims=True)
        most = scores.max(axis=1, keepdims=True)
        shift = np.where(np.isfinite(most), most, 0)
        return shift + np.log(np.exp(scores - shift).sum(axis=1, keepdims=True))


def assert_reduced(result, scores, reduction):
    expected = reduced(scores, reduction)
    assert (result.shape, result.dtype) == (expected.shape, np.float32)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    assert (result.view("u4")[np.isnan(result)] == 0x7FFFFFFF).all()
    slack = {"sum": 1e-6 * reduced(np.abs(scores), "sum"), "logsumexp": 1e-5 * (1 + np.abs(expected))}
    error = np.abs(result[finite] - expected[finite])
    assert (error <= slack.get(reduction, np.zeros_like(expected))[finite]).all()


HEIGHT = {"one": 300, "odd": 300, "middling": 300, "tied": 70, "tall": 12}


@pytest.mark.parametrize("name", HEIGHT)
def test_top_k_is_a_stable_sort_of_the_f32_result(daemon, weights, name):
    a = awkward_rows(HEIGHT[name]).astype(weights[name].dtype)
    scores = scores_of(daemon, name, a)
    order = ranking(scores)
    with daemon.connect() as wire:
        for k in sorted({min(k, scores.shape[1]) for k in (1, 2, 10, 33, 100, 1024, 1025)}):
            for rows in [slice(None), slice(6), *(slice(i, i + 1) for i in range(6))]:
                wire.send_gemm(a[rows], matrix=name, top_k=k)
                assert_top_k(wire.receive(), scores[rows], order[rows], k)


@pytest.mark.parametrize("k", [1, 10, 1024, 1025, 20000])
def test_top_k_of_scores_that_only_rise_or_only_fall(daemon, k):
    a = np.zeros((2, K), np.float16)
    a[:, :2] = [[256, 1], [-256, -1]]
    with daemon.connect() as wire:
        wire.send_gemm(a, matrix="rising", top_k=k)
        reply = wire.receive()
    assert reply.indices.tolist() == [list(range(19999, 19999 - k, -1)), list(range(k))]
    np.testing.assert_array_equal(reply.array, reply.indices * np.array([[1], [-1]]))


def test_zeros_of_either_sign_tie(daemon):
    a = random_rows(3, K)
    scores = scores_of(daemon, "signed_zeros", a)
    assert set(np.signbit(scores[0, :50])) == {False, True}
    with daemon.connect() as wire:
        wire.send_gemm(a, matrix="signed_zeros", top_k=50)
        assert_top_k(wire.receive(), scores, np.tile(np.arange(50, dtype=np.int32), (3, 1)), 50)


@pytest.mark.parametrize("name", HEIGHT)
def test_reductions_are_right_and_have_the_same_bits_at_any_height(daemon, weights, name):
    a = awkward_rows(HEIGHT[name]).astype(weights[name].dtype)
    a[6] *= 1000  # beyond what exp can take without a shift
    scores = scores_of(daemon, name, a)
    with daemon.connect() as wire:
        for reduction in REDUCTIONS:
            result = wire.gemm(a, matrix=name, reduce=reduction)
            assert_reduced(result, scores, reduction)
            for rows in (slice(0, 1), slice(2, 3), slice(6, 7), slice(0, 7)):
                assert_same_bits(wire.gemm(a[rows], matrix=name, reduce=reduction), result[rows])


@pytest.mark.plain_build
def test_answers_do_not_depend_on_where_a_long_matrix_is_sliced(start_daemon):
    """A GPU takes this N in three slices for few rows, and cuts it elsewhere for 66 and for 258."""
    daemon = start_daemon({"long": small_integers(280_001, 4)})
    a = awkward_rows(6)
    scores = scores_of(daemon, "long", a)
    order = ranking(scores)
    with daemon.connect() as wire:
        for copies, k in ((1, 1), (1, 10), (1, 1024), (11, 1024), (43, 10), (43, 1025), (1, 65536)):
            wire.send_gemm(np.tile(a, (copies, 1)), top_k=k)
            reply = wire.receive()
            assert_same_bits(reply.indices, np.tile(order[:, :k], (copies, 1)))
            assert_same_bits(reply.array, np.tile(np.take_along_axis(scores, order[:, :k], 1), (copies, 1)))
        for reduction in REDUCTIONS:
            result = wire.gemm(a, reduce=reduction)
            assert_reduced(result, scores, reduction)
            if reduction in ("sum", "logsumexp"):
                assert_same_bits(wire.gemm(np.tile(a, (11, 1)), reduce=reduction), np.tile(result, (11, 1)))


def test_one_batch_serves_every_kind_of_output(daemon, start_daemon, weights):
    kinds = [{"top_k": k} for k in (1, 1024, 7, 1500, 64, 1025)] + [{"reduce": r} for r in REDUCTIONS]
    kinds += [{}, {"out_dtype": "f32"}, {"top_k": 3}]
    a = awkward_rows(3 * len(kinds))
    options = {"batch.max_delay_us": 50_000_000, "batch.max_rows": len(a)}
    holding = start_daemon({name: weights[name] for name in ("tied", "tall")}, options=options)
    with holding.connect() as together, daemon.connect() as alone:
        for name in ("tied", "tall"):
            requests = list(zip(np.split(a, len(kinds)), kinds, strict=True))
            for rows, fields in requests:
                together.send_gemm(rows, matrix=name, **fields)
            for rows, fields in requests:
                alone.send_gemm(rows, matrix=name, **fields)
                same = together.receive().check().payload == alone.receive().check().payload
                assert same, (name, fields)
    assert holding.call("stats")["batches"] < len(kinds)


def unit_rows(rows):
    rows = rows.astype(np.float64)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths == 0, 1, lengths)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("m", [3, 200])
def test_normalize_gives_cosines_whatever_the_lengths(daemon, table, dtype, m):
    name = f"cosine_{dtype}"
    a = random_rows(m, 77, "f32") * np.logspace(-12, 12, m, dtype=np.float32)[:, None]
    a[1] = 0
    c = scores_of(daemon, name, a)
    assert_right(c, reference(unit_rows(a), unit_rows(table).astype(DTYPES[dtype])))
    assert not c[1].any()
    assert not c[:, 7].any()
    assert_same_bits(scores_of(daemon, name, a[-1:]), c[-1:])

    narrow = random_rows(m, 77, dtype)
    assert_same_bits(scores_of(daemon, name, narrow), scores_of(daemon, name, narrow.astype(np.float32)))


def test_normalize_copes_with_squares_that_f32_cannot_hold(daemon):
    a = random_rows(1, 77, "f32") * np.array([[1], [2.0**100], [2.0**-100]], np.float32)
    c = scores_of(daemon, "cosine_f16", a)
    assert_right(c, np.tile(c[0].astype(np.float64), (3, 1)))


def test_a_row_is_its_own_nearest_neighbour(daemon, table):
    with daemon.connect() as wire:
        wire.send_gemm(table[8:], matrix="cosine_f16", top_k=2)
        reply = wire.receive()
    assert reply.indices[:, 0].tolist() == list(range(8, 301))
    np.testing.assert_allclose(reply.array[:, 0], 1, atol=1e-3)
