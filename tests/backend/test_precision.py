"""No digits are lost in silence: f32 matrices, rows of any magnitude, and cosines."""

import numpy as np
import pytest

from harness import DTYPES, assert_same_bits, random_rows

CHAIN_K = 128
B = random_rows(70, 300, "f32")
ODD = random_rows(33, 1031, "f32")
TINY = B * np.float32(3e-9)
BIAS = random_rows(1, 70, "f32", seed=1)[0]


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    matrices = {"f32": B, "odd": ODD, "tiny": TINY, "subnormal": B * np.float32(2.0**-75)}
    matrices |= {t: {"weights": B, "dtype": t} for t in ("f16", "bf16")}
    matrices |= {f"cosine_{t}": {"weights": ODD, "dtype": t, "normalize": True} for t in DTYPES}
    matrices |= {
        f"layer_{t}": {"weights": B, "dtype": t, "vectors": {"bias": BIAS}, "epilogue": "relu(x + bias)"}
        for t in ("f16", "f32")
    }
    matrices["pair"] = np.full((1, 2), 200, np.float16)
    return start_shared_daemon(matrices)


def in_the_documented_order(a, b):
    """A long double holds each product exactly, and so many more bits that rounding twice does no harm."""
    a, b = a.astype(np.longdouble), b.astype(np.longdouble)
    total = np.zeros((len(a), len(b)), np.float32)
    for first in range(0, a.shape[1], CHAIN_K):
        chain = np.zeros_like(total)
        for k in range(first, min(first + CHAIN_K, a.shape[1])):
            chain = (np.outer(a[:, k], b[:, k]) + chain).astype(np.float32)
        total += chain
    return total


def top_k(daemon, a, matrix, k):
    with daemon.connect() as wire:
        wire.send_gemm(a, matrix=matrix, top_k=k)
        return wire.receive()


def row_errors(c, a, b):
    exact = a.astype(np.float64) @ b.astype(np.float64).T
    return np.linalg.norm(c - exact, axis=1) / np.linalg.norm(exact, axis=1)


@pytest.mark.parametrize(("name", "b"), [("f32", B), ("odd", ODD), ("tiny", TINY)])
def test_an_f32_product_has_the_documented_bits_at_any_height(daemon, name, b):
    a = random_rows(150, b.shape[1], "f32", seed=2)
    expected = in_the_documented_order(a, b)
    assert row_errors(expected, a, b).max() < 1e-6
    with daemon.connect() as wire:
        for m in (1, 1, 1, 1, 2, 7, 8, 9, 33, 150):
            assert_same_bits(wire.gemm(a[-m:], matrix=name), expected[-m:])


def test_an_f32_product_keeps_subnormals(daemon):
    a = random_rows(3, 300, "f32") * np.float32(2.0**-65)
    expected = in_the_documented_order(a, B * np.float32(2.0**-75))
    assert 0 < np.abs(expected).max() < np.finfo(np.float32).tiny
    assert_same_bits(daemon.gemm(a, matrix="subnormal"), expected)


@pytest.mark.parametrize("out_dtype", [None, *DTYPES])
@pytest.mark.parametrize("dtype", list(DTYPES))
def test_an_f32_matrix_takes_and_gives_every_type(daemon, dtype, out_dtype):
    a = random_rows(40, 300, dtype)
    expected = in_the_documented_order(a.astype(np.float32), B).astype(DTYPES[out_dtype or dtype])
    fields = {"out_dtype": out_dtype} if out_dtype else {}
    for m in (1, 1, 1, 40):
        assert_same_bits(daemon.gemm(a[:m], matrix="f32", **fields), expected[:m])


def test_an_f32_matrix_has_epilogues_top_k_and_reductions(daemon):
    a = random_rows(20, 300, "f32")
    expected = np.maximum(in_the_documented_order(a, B) + BIAS, 0)
    assert_same_bits(daemon.gemm(a, matrix="layer_f32"), expected)
    assert_same_bits(daemon.gemm(a, matrix="layer_f32", reduce="max"), expected.max(axis=1, keepdims=True))
    best = top_k(daemon, a, "layer_f32", 5)
    values, indices = best.array, best.indices
    assert (indices == np.argsort(-expected, axis=1, kind="stable")[:, :5]).all()
    assert_same_bits(values, np.take_along_axis(expected, indices, axis=1))


@pytest.mark.parametrize("m", [1, 5, 70, 300])
@pytest.mark.parametrize(("dtype", "bound"), [("f16", 4e-4), ("bf16", 3e-3)])
def test_f32_rows_are_as_accurate_at_any_magnitude(daemon, dtype, bound, m):
    magnitudes = np.resize(np.array([2e-7, 1, 1e-39, 1e-20, 1e-4, 3e4, 1e9, 1e35], np.float32), 300)
    a = random_rows(300, 300, "f32") * magnitudes[:, None]
    with daemon.connect() as wire:
        c = np.concatenate([wire.gemm(a[i : i + m], matrix=dtype) for i in range(0, min(8 * m, 300), m)])
        assert_same_bits(c, wire.gemm(a, matrix=dtype)[: len(c)])
    assert row_errors(c, a[: len(c)], B.astype(DTYPES[dtype])).max() < bound


@pytest.mark.parametrize("shift", [-30, 20])
def test_a_scaled_row_is_scaled_back_before_epilogues_and_top_k(daemon, shift):
    a = random_rows(130, 300, "f16").astype(np.float32)
    expected = np.ldexp(daemon.gemm(a, matrix="f16"), shift)
    for m in (1, 1, 1, 130):
        scaled = np.ldexp(a[:m], shift)
        assert_same_bits(daemon.gemm(scaled, matrix="layer_f16"), np.maximum(expected[:m] + BIAS, 0))
        assert_same_bits(daemon.gemm(scaled, matrix="f16", top_k=3), -np.sort(-expected[:m])[:, :3])


def test_the_greatest_f32_does_not_overflow_bf16(daemon):
    a = np.zeros((1, 300), np.float32)
    a[0, 0] = np.finfo(np.float32).max
    b = B.astype(DTYPES["bf16"]).astype(np.float64)[:, 0]
    small = np.abs(b) < 1
    assert np.allclose(daemon.gemm(a, matrix="bf16")[0, small], (a[0, 0] * b)[small], rtol=1e-6)


def test_a_result_has_the_type_of_its_rows(daemon):
    c = daemon.gemm(np.full((1, 2), 300, np.float32), matrix="pair")
    assert (c.dtype, c[0, 0]) == (np.float32, 120000)


@pytest.mark.parametrize("dtype", list(DTYPES))
def test_a_cosine_is_never_past_one(daemon, dtype):
    a = np.concatenate([ODD, -ODD * np.float32(1e-30)] * 3)
    c = daemon.gemm(a, matrix=f"cosine_{dtype}")
    assert (c.min(), c.max()) == (-1, 1)
    assert np.abs(c[:33].diagonal() - 1).max() < 2e-3
    assert daemon.gemm(a, matrix=f"cosine_{dtype}", top_k=1).max() == 1
    for row in range(33):
        assert_same_bits(daemon.gemm(a[row : row + 1], matrix=f"cosine_{dtype}"), c[row : row + 1])


@pytest.mark.cuda_only
def test_f32_cosines_have_the_bits_of_the_cpu(daemon, start_daemon):
    cpu = start_daemon({"cosine_f32": {"weights": ODD, "normalize": True}}, backend="cpu")
    a = random_rows(500, ODD.shape[1], "f32")
    assert_same_bits(daemon.gemm(a, matrix="cosine_f32"), cpu.gemm(a))
