"""A durable put through each client: its vectors and layout, the opt-out, and revert."""

import asyncio

import numpy as np
import pytest

from harness import MATMULCTL, assert_right, random_rows, reference, run
from harness.package import import_package

matmuld = import_package()

pytestmark = pytest.mark.cpu_only

A, OLD, NEW = random_rows(3, 8), random_rows(8, 8), random_rows(5, 8, seed=1)
OLD_BIAS, NEW_BIAS = np.full(8, 100, np.float32), np.arange(5.0)
LAYER = {"weights": OLD.T, "layout": "kn", "vectors": {"bias": OLD_BIAS}, "epilogue": "x + bias"}


@pytest.fixture
def daemon(start_daemon):
    return start_daemon({"layer": {**LAYER, "writable": True}})


def blocking(daemon, call, *arguments, **options):
    with matmuld.connect(daemon.socket) as client:
        getattr(client, call)("layer", *arguments, **options)


def in_a_loop(daemon, call, *arguments, **options):
    async def main():
        async with await matmuld.connect_async(daemon.socket) as client:
            await getattr(client, call)("layer", *arguments, **options)

    asyncio.run(main())


def by_command(daemon, call, weights=None, vectors=None, layout=None, durable=True):
    words = [*(["--layout", layout] if layout else []), *([] if durable else ["--not-durable"])]
    if weights is not None:
        np.save(daemon.folder / "b.npy", weights)
        words.append("b.npy")
    for name, vector in (vectors or {}).items():
        np.save(daemon.folder / name, vector)
        words += ["--vector", f"{name}={name}.npy"]
    result = run(MATMULCTL, call, "-m", "layer", "--socket", daemon.socket, *words, cwd=daemon.folder)
    if result.returncode != 0:
        raise matmuld.Error(result.stderr)


def assert_serves(daemon, weights, bias):
    assert_right(daemon.gemm(A), reference(A, weights) + bias)


def restart(daemon):
    daemon.kill()
    daemon.start()


@pytest.mark.parametrize("call", [blocking, in_a_loop, by_command])
def test_a_put_is_kept_until_it_is_reverted(daemon, call):
    with pytest.raises(matmuld.Error, match="layout"):
        call(daemon, "put", OLD, vectors={"bias": OLD_BIAS})
    with pytest.raises(matmuld.Error, match="bias"):
        call(daemon, "put", OLD, layout="nk")
    call(daemon, "put", NEW.T, vectors={"bias": NEW_BIAS}, layout="kn")
    restart(daemon)
    assert_serves(daemon, NEW, NEW_BIAS)
    call(daemon, "revert")
    assert_serves(daemon, OLD, OLD_BIAS)
    call(daemon, "put", -NEW.T.astype("f8"), vectors={"bias": NEW_BIAS}, layout="kn", durable=False)
    assert_serves(daemon, -NEW, NEW_BIAS)
    restart(daemon)
    assert_serves(daemon, OLD, OLD_BIAS)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vectors": {"bias": [0] * 4}}, r"N=5 values, got shape \(4,\)"),
        ({"vectors": {"bias": [0, 0, 2**24 + 1, 0, 0]}}, "at 2 is 16777217, which is a whole number"),
        ({"vectors": {"bias": np.full(5, np.nan, "f4")}}, "at 0 is nan"),
        ({"vectors": {f"v{i}": NEW_BIAS for i in range(17)}}, "up to 16 vectors"),
        ({"layout": "KN"}, '"nk" or "kn"'),
    ],
)
def test_python_refuses_a_wrong_vector_or_layout(daemon, options, words):
    with pytest.raises((matmuld.Error, ValueError), match=words):
        blocking(daemon, "put", NEW, **{"layout": "nk", **options})
    assert_serves(daemon, OLD, OLD_BIAS)
