"""Python, asyncio and matmulctl keep the digits of f32 matrices, and of f32 and f64 rows of any magnitude."""

import asyncio
import json

import numpy as np
import pytest

from harness import DTYPES, MATMULCTL, assert_same_bits, random_rows, run
from harness.package import ENVIRONMENT, import_package

B, A = random_rows(9, 40, "f32"), random_rows(4, 40, "f32").astype(np.float64)
# One for each row. The third fits f32, but its products do not.
SCALES = np.array([1, 2.0**-900, 2.0**126, 2.0**700])[:, None]


class RefusedError(Exception):
    pass


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon(
        {
            "f32": B,
            "f16": B.astype("f2"),
            "bf16": B.astype(DTYPES["bf16"]),
            "tiny": B * np.float32(3e-9),
            "cosine": {"weights": B, "normalize": True, "writable": True},
            "layer": {"weights": B, "epilogue": "relu(x - 1)"},
            "slot": {"weights": B, "writable": True},
        }
    )


def by_python(daemon, _folder, method, a, *arguments, **options):
    matmuld = import_package()
    try:
        with matmuld.connect(daemon.socket) as client:
            return getattr(client, method)(a, *arguments, **options)
    except matmuld.Error as error:
        raise RefusedError(error) from error


def by_asyncio(daemon, _folder, method, a, *arguments, **options):
    matmuld = import_package()

    async def main():
        async with await matmuld.connect_async(daemon.socket) as client:
            return await getattr(client, method)(a, *arguments, **options)

    try:
        return asyncio.run(main())
    except matmuld.Error as error:
        raise RefusedError(error) from error


def by_matmulctl(daemon, folder, method, a, *arguments, matrix, out_dtype=None):
    np.save(folder / "a.npy", a)
    flags = [f"--{method.replace('_', '-')}", *arguments] if arguments else []
    flags += ["--out-dtype", out_dtype] if out_dtype else []
    flags += ["-m", matrix, "-o", "c.npy", "--json", "--socket", daemon.socket]
    result = run(MATMULCTL, "gemm", "a.npy", *flags, cwd=folder)
    if result.returncode != 0:
        raise RefusedError(result.stderr)
    c = np.load(folder / "c.npy").view(DTYPES.get(json.loads(result.stdout)["dtype"], np.float64))
    if method == "top_k":
        return c, np.load(folder / "c.indices.npy")
    return c[..., 0] if method == "reduce" else c


@pytest.fixture(params=[by_python, by_asyncio, by_matmulctl])
def call(request, daemon, tmp_path):
    if request.param is not by_matmulctl:
        import_package()
    return lambda *arguments, **options: request.param(daemon, tmp_path, *arguments, **options)


def assert_close(result, expected, bound=1e-6):
    assert np.abs(result - expected).max() <= bound * np.abs(expected).max()


def test_an_f32_matrix_gives_the_type_of_the_rows(call):
    full = call("gemm", A.astype("f4"), matrix="tiny")
    assert full.dtype == np.float32
    assert_close(full, A @ B.T * 3e-9)
    assert_same_bits(call("gemm", A, matrix="tiny"), full.astype("f8"))
    half = A.astype("f2")
    full = call("gemm", half.astype("f4"), matrix="f32")
    assert_same_bits(call("gemm", half, matrix="f32"), full.astype("f2"))
    assert_same_bits(call("gemm", half, matrix="f32", out_dtype="bf16"), full.astype(DTYPES["bf16"]))
    assert_same_bits(call("gemm", half, matrix="f32", out_dtype="f64"), full.astype("f8"))


@pytest.mark.parametrize("scale", [2e-7, 1e6])
def test_f32_rows_reach_the_daemon_unrounded(call, scale):
    a = (A * scale).astype("f4")
    assert_close(call("gemm", a, matrix="f16"), a.astype("f8") @ B.astype("f2").T, 1e-3)


@pytest.mark.parametrize("matrix", ["f32", "bf16"])
def test_f64_rows_are_as_accurate_at_any_magnitude(call, matrix):
    assert_same_bits(call("gemm", A * SCALES, matrix=matrix), call("gemm", A, matrix=matrix) * SCALES)


def test_the_scale_is_undone_in_every_kind_of_result(call):
    near_one = call("gemm", A, matrix="f32")
    values, indices = call("top_k", A * SCALES, 3, matrix="f32")
    assert_same_bits(indices, np.argsort(-near_one)[:, :3].astype("i4"))
    assert_same_bits(values, np.take_along_axis(near_one, indices, 1) * SCALES)
    assert_same_bits(call("reduce", A * SCALES, "max", matrix="f32"), values[:, 0])
    assert_same_bits(call("reduce", A[1] * SCALES[1], "max", matrix="f32"), values[1, 0, ...])
    for dtype in ("f32", "bf16"):
        result = call("gemm", A * 2.0**-80, matrix="f32", out_dtype=dtype)
        assert_same_bits(result, (near_one * 2.0**-80).astype("f4").astype(DTYPES[dtype]))


def test_a_cosine_does_not_depend_on_the_scale(call):
    cosines = A @ B.T / np.outer(np.linalg.norm(A, axis=1), np.linalg.norm(B, axis=1))
    for scale in (SCALES, 1e-60):
        assert_close(call("gemm", A * scale, matrix="cosine"), cosines)


def test_rows_are_never_scaled_through_an_epilogue_or_logsumexp(call):
    assert_close(call("gemm", A * 1e15, matrix="layer"), np.maximum(A @ B.T * 1e15 - 1, 0))
    assert_close(call("reduce", A * 1e-15, "logsumexp", matrix="f32"), np.log(len(B)))
    with pytest.raises(RefusedError, match=r"row 1.*too small.*epilogue"):
        call("gemm", A * SCALES, matrix="layer")
    with pytest.raises(RefusedError, match=r"row 0.*too large.*logsumexp"):
        call("reduce", A * 1e60, "logsumexp", matrix="f32")


def test_big_endian_arrays_hold_the_same_numbers(daemon):
    brain = A.astype(DTYPES["bf16"])
    with import_package().connect(daemon.socket) as client:
        for a in (brain, A.astype("f2"), A.astype("f4"), A):
            expected = client.gemm(a, "f32")
            swapped = a.byteswap().view(a.dtype.newbyteorder(">"))
            assert_same_bits(client.gemm(swapped, "f32"), expected)
            out = client.gemm(a, "f32", out=np.empty(expected.shape, swapped.dtype))
            assert_same_bits(out.byteswap().view(a.dtype), expected)


def test_a_put_of_f64_keeps_f32_or_says_what_it_would_lose(daemon):
    matmuld, wide = import_package(), B.astype("f8")
    with matmuld.connect(daemon.socket) as client:
        client.put("slot", wide * 1e-20)
        assert_close(client.gemm(A, "slot"), A @ B.T * 1e-20)
        for scale, size in ((1e-60, "small"), (1e60, "large")):
            with pytest.raises(matmuld.Error, match=f"row 0 .* too {size} for float32"):
                client.put("slot", wide * scale)
        before = client.gemm(A, "cosine")
        client.put("cosine", wide * 2.0**-200)
        assert_same_bits(client.gemm(A, "cosine"), before)


def test_serve_lets_the_daemon_see_every_digit(backend, monkeypatch):
    matmuld = import_package()
    monkeypatch.setenv("PATH", ENVIRONMENT["PATH"])
    with matmuld.serve({"w": B.astype("f8") * 3e-9}, backend=backend) as client:
        assert_close(client.gemm(A), A @ B.T * 3e-9)
    entry = {"weights": B, "vectors": {"id": [16_777_217] * len(B)}, "epilogue": "id"}
    with pytest.raises(matmuld.StartError, match="16777217"), matmuld.serve({"w": entry}, backend=backend):
        pass
