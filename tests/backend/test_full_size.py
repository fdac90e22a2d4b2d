"""The real shapes and heights on a GPU, through regions, against float64 from PyTorch on the same GPU."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from harness import DTYPES, HEIGHTS, assert_same_bits, random_rows

pytestmark = [pytest.mark.cuda_only, pytest.mark.plain_build]

REFERENCE = (2048, 4096)
OTHER_SHAPES = [(128, 2048), (5120, 2048), (256, 7168), (6144, 4096), (4096, 4096), (28672, 4096)]
OTHER_SHAPES += [(4096, 14336), (50257, 768)]
MILLION = (1_000_003, 64)
MATRICES = [(*REFERENCE, "bf16")] + [(*shape, "f16") for shape in (REFERENCE, *OTHER_SHAPES, MILLION)]
NORM_TOLERANCE = {"f16": 5e-4, "bf16": 4e-3}
HALF_REGION_BYTES = 128 << 20


def name_of(n, k, dtype="f16"):
    return f"{dtype}_{n}x{k}"


@pytest.fixture(scope="module")
def torch(backend):
    torch = pytest.importorskip("torch", reason="the float64 reference at this size needs PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch cannot use the GPU")
    return torch


def normal(torch, rows, columns, dtype, seed):
    generator = torch.Generator("cuda").manual_seed(seed)
    values = torch.randn((rows, columns), generator=generator, device="cuda")
    return values.to({"f16": torch.float16, "bf16": torch.bfloat16}[dtype])


@pytest.fixture(scope="module")
def weights(torch):
    return {name_of(*matrix): normal(torch, *matrix, seed=0) for matrix in MATRICES}


@pytest.fixture(scope="module")
def files(weights):
    from safetensors.torch import save_file

    with tempfile.TemporaryDirectory(prefix="matmuld-") as folder:
        files = {name: Path(folder) / f"{name}.safetensors" for name in weights}
        for name, path in files.items():
            save_file({"t": weights[name].cpu()}, os.fspath(path))
        yield files


@pytest.fixture(scope="module")
def daemon(start_shared_daemon, files):
    return start_shared_daemon(files)


class RegionClient:
    """Takes and gives GPU tensors through one host region: A in its first half, the result in its second."""

    def __init__(self, torch, daemon):
        self.torch = torch
        self.wire = daemon.connect()
        self.region, memory = self.wire.alloc(2 * HALF_REGION_BYTES)
        self.input, self.output = torch.frombuffer(memory, dtype=torch.uint8).split(HALF_REGION_BYTES)

    def load(self, a):
        self.a = a
        self.input.view(a.dtype)[: a.numel()].copy_(a.flatten())

    def gemm(self, name, rows, columns, dtype, **fields):
        """Multiplies the first rows that were loaded, and checks that nothing past the result is written."""
        size = rows * columns * dtype.itemsize
        self.output.numpy()[: size + 4096] = 0xFF
        fields["in"] = {"region": self.region, "offset": 0}
        fields["out"] = {"region": self.region, "offset": HALF_REGION_BYTES}
        self.wire.call("gemm", matrix=name, shape=[rows, self.a.shape[1]], dtype=name.split("_")[0], **fields)
        assert (self.output.numpy()[size : size + 4096] == 0xFF).all()
        return self.output[:size].cuda().view(dtype).view(rows, columns)


@pytest.fixture(scope="module")
def client(torch, daemon):
    return RegionClient(torch, daemon)


def check_heights(client, weights, matrix, heights):
    n, k, dtype = matrix
    name = name_of(*matrix)
    a = normal(client.torch, max(heights), k, dtype, seed=1)
    client.load(a)
    expected = a.double() @ weights[name].double().T
    tallest = None
    for m in sorted(heights, reverse=True):
        c = client.gemm(name, m, n, a.dtype)
        error = (c.double() - expected[:m]).abs()
        wrong = ~(error <= 0.01 * expected[:m].abs().clamp(min=1))  # so that NaN is wrong
        assert not wrong.any(), f"M={m}: {wrong.sum()} values are wrong, the first at {wrong.nonzero()[0]}"
        assert error.norm() <= NORM_TOLERANCE[dtype] * expected[:m].norm(), f"M={m}"
        tallest = c if tallest is None else tallest
        assert c.equal(tallest[:m]), f"M={m} has other bits than M={max(heights)}"


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_the_reference_matrix_at_every_workload_height(client, weights, dtype):
    check_heights(client, weights, (*REFERENCE, dtype), HEIGHTS)


@pytest.mark.parametrize("shape", OTHER_SHAPES, ids=lambda shape: name_of(*shape))
def test_the_other_shapes(client, weights, shape):
    check_heights(client, weights, (*shape, "f16"), (1, 2, 8, 16, 17, 64, 172, 1024))


@pytest.mark.parametrize(("shape", "height"), [((50257, 768), 300), (MILLION, 24)], ids=str)
def test_top_k_and_reductions_of_tall_matrices(torch, client, shape, height):
    name = name_of(*shape)
    client.load(normal(torch, height, shape[1], "f16", seed=2))
    scores = client.gemm(name, height, shape[0], torch.float32, out_dtype="f32")
    values, indices = scores.sort(dim=1, descending=True, stable=True)
    for m in (1, 8, height):
        for k in (1, 10, 1024):
            both = client.gemm(name, m, 2 * k, torch.float32, top_k=k).view(2, m, k)
            assert both[1].view(torch.int32).equal(indices[:m, :k].int()), f"M={m}, k={k}"
            assert both[0].equal(values[:m, :k]), f"M={m}, k={k}"

    wide = scores.double()
    for reduction, expected, slack in (
        ("max", wide.amax(1), 0),
        ("sum", wide.sum(1), 1e-6 * wide.abs().sum(1)),
        ("logsumexp", wide.logsumexp(1), 1e-5 * wide.amax(1)),
    ):
        result = client.gemm(name, height, 1, torch.float32, reduce=reduction)
        assert ((result[:, 0] - expected).abs() <= slack).all(), reduction
        assert client.gemm(name, 1, 1, torch.float32, reduce=reduction).equal(result[:1]), reduction


def extreme_rows(k, dtype):
    """Unlike the rows that a plan is admitted on: zeros, and sums that underflow or overflow."""
    sizes = {"f16": (2.0**-24, 2.0**-14, 6e4), "bf16": (2.0**-133, 2.0**-126, 3e38)}[dtype]
    signs = np.sign(random_rows(1, k, "f32")[0])
    first, last = np.eye(1, k)[0], np.eye(1, k, k - 1)[0]
    rows = [np.zeros(k), -np.zeros(k), np.where(last, np.inf, signs), np.where(first, -np.nan, signs)]
    rows += [size * pattern for size in sizes for pattern in (signs, first, last)]
    return np.array(rows).astype(DTYPES[dtype])


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_extreme_rows_have_the_same_bits_from_every_kernel(daemon, dtype):
    name = name_of(*REFERENCE, dtype)
    rows = extreme_rows(REFERENCE[1], dtype)
    with daemon.connect() as wire:
        for out_dtype in (dtype, "f32"):
            alone = np.concatenate([wire.gemm(row[None], matrix=name, out_dtype=out_dtype) for row in rows])
            for m in (len(rows), 34, 64, 128, 172, 289, 969):
                picks = np.arange(m) % len(rows)
                assert_same_bits(wire.gemm(rows[picks], matrix=name, out_dtype=out_dtype), alone[picks])


def test_32_connections_and_a_new_daemon_get_one_result_for_one_row(daemon, client, files, start_daemon):
    name = name_of(*REFERENCE)
    fields = {"matrix": name, "out_dtype": "f32"}
    rows = random_rows(289, REFERENCE[1])
    expected = daemon.gemm(rows[:1], **fields)
    client.load(normal(client.torch, max(HEIGHTS), REFERENCE[1], "f16", seed=3))

    def repeat_the_row(seed):
        random = np.random.default_rng(seed)
        out_dtype = ("f16", "f32")[seed % 2]  # only f16 results ever come from cuBLASLt
        with daemon.connect() as wire:
            for m in random.choice([1] * 16 + [m for m in HEIGHTS if m <= len(rows)], 20):
                place = random.integers(m)
                c = wire.gemm(np.roll(rows[:m], place, axis=0), matrix=name, out_dtype=out_dtype)
                assert_same_bits(c[place : place + 1], expected.astype(c.dtype))

    with ThreadPoolExecutor(32) as threads:
        repeats = [threads.submit(repeat_the_row, seed) for seed in range(32)]
        random = np.random.default_rng(0)
        while not all(repeat.done() for repeat in repeats):
            client.gemm(name, int(random.choice(HEIGHTS)), REFERENCE[0], client.a.dtype)
        for repeat in repeats:
            repeat.result()
    assert_same_bits(start_daemon({name: files[name]}).gemm(rows[:1], **fields), expected)
