"""The resident kernel gives the bits that launched kernels give. The debug log shows that it did the work."""

import contextlib
import re
import signal
import time

import numpy as np
import pytest

from harness import DTYPES, assert_right, assert_same_bits, random_rows, reference, wait_until
from harness.shm_client import MIB, ShmClient

pytestmark = pytest.mark.cuda_only

# N, K, dtype, and rows that the kernel takes at once on any card. Their weights stay in shared memory or
# stream through it, in one tile for each block or in many.
SHAPES = {
    "reference": (2048, 4096, "f16", 16),
    "ragged": (1001, 520, "bf16", 80),
    "layer": (12001, 264, "f16", 32),
    "long": (300, 9232, "f16", 32),
    "tall": (70001, 392, "f16", 7),
    "unit": (4100, 776, "f16", 32),
    "f32": (2100, 1412, "f32", 16),
    "f32-ragged": (700, 836, "f32", 8),
    "f32-tall": (20001, 132, "f32", 16),
    "short": (600, 72, "f16", 256),
}
SCALE, BIAS = random_rows(2, SHAPES["layer"][0], "f32")
HEIGHTS = (1, 2, 7, 8, 9, 16, 17, 24, 31, 32, 33, 40, 41, 64, 100, 255, 256)
STOCK_ROWS = 300
SPIN_S = 0.35  # longer than the 0.2 s for which the kernel waits for a silent daemon
GUARD = b"\xa5" * 16
DTYPE_CODES = {"f16": 1, "bf16": 2, "f32": 3}


@pytest.fixture(scope="module")
def weights():
    return {name: random_rows(n, k, dtype) for name, (n, k, dtype, _) in SHAPES.items()}


@pytest.fixture(scope="module")
def daemons(start_shared_daemon, weights):
    """One with the resident kernel and one without, which link their epilogues at the same time."""
    layer = {"vectors": {"scale": SCALE, "bias": BIAS}, "epilogue": "x * scale + bias"}
    matrices = weights | {"layer": {"weights": weights["layer"], **layer}}
    matrices["unit"] = {"weights": weights["unit"], "normalize": True}
    options = {"spin_us": int(SPIN_S * 1e6), "log.level": "debug", "health.probe_ms": 3_600_000}
    daemons = [
        start_shared_daemon(matrices, options=options | more, wait=False)
        for more in ({}, {"engine.resident": False})
    ]
    for daemon in daemons:
        daemon.wait_ready()
    return daemons


@pytest.fixture(scope="module")
def daemon(daemons):
    yield daemons[0]
    assert "resident kernel leaves" not in daemons[1].log


@pytest.fixture(scope="module")
def stock(daemons, weights):
    """For each matrix: rows, and their results by dtype from the daemon that only launches."""
    launching = daemons[1]
    stock = {}
    for name, (_, k, dtype, _) in SHAPES.items():
        a = random_rows(STOCK_ROWS, k, dtype, seed=1)
        results = {out: launching.gemm(a, matrix=name, out_dtype=out) for out in (dtype, "f32")}
        product = reference(a[:8], weights[name])
        if name != "unit":
            assert_right(results["f32"][:8], product * SCALE + BIAS if name == "layer" else product)
        stock[name] = a, results
    return stock


class Caller(ShmClient):
    """Each request has other rows, at other addresses, than the last."""

    def __init__(self, daemon, stock, matrix):
        super().__init__(daemon, size=8 * MIB, entries=64)
        self.matrix = matrix
        self.n, self.k, self.dtype, self.most_rows = SHAPES[matrix]
        self.rows, self.results = stock[matrix]
        self.random = np.random.default_rng(0)
        self.pending = []
        self.batches = 0

    def _next_place(self, size):
        start = self.end + 16 * int(self.random.integers(1, 64))
        self.end = (start + size + 31) // 16 * 16
        return start

    def submit_batch(self, heights):
        """The first entry is published last, so that the daemon finds them all at once."""
        if not self.pending:
            self.end = 16 * int(self.random.integers(MIB // 16))
        first = self.ring.submitted
        requests = []
        for index, rows in reversed(list(enumerate(heights))):
            picked = self.random.integers(STOCK_ROWS, size=rows)
            out_dtype = str(self.random.choice([self.dtype, "f32"]))
            a, wanted = self.rows[picked], self.results[out_dtype][picked]
            dtype = "f32" if index == 1 and self.batches % 3 == 0 else self.dtype  # a batch of two types
            a = a.astype(DTYPES[dtype])
            source, out = self.write(self._next_place(a.nbytes), a), self._next_place(wanted.nbytes)
            self.memory[out - 16 : out + wanted.nbytes + 16] = GUARD + bytes(wanted.nbytes) + GUARD
            self.ring.submitted = first + index
            dtypes = {"dtype": DTYPE_CODES[dtype], "out_dtype": DTYPE_CODES[out_dtype]}
            target = (self.matrix, None, None)
            self.ring.submit(source, (self.region, out), rows, self.k, target=target, **dtypes)
            requests.insert(0, (out, wanted, DTYPES[out_dtype]))
        self.ring.submitted = first + len(heights)
        self.pending += requests
        self.batches += 1

    def check_pending(self):
        for out, wanted, dtype in self.pending:
            assert self.ring.collect().code is None
            assert_same_bits(self.read(out, len(wanted), self.n, dtype), wanted)
            end = out + wanted.nbytes
            assert self.memory[out - 16 : out] == self.memory[end : end + 16] == GUARD
        self.pending = []

    def run(self, batches):
        for heights in batches:
            self.submit_batch(heights)
            self.check_pending()


@contextlib.contextmanager
def resident_share(daemon, batches):
    """Requires that the resident kernel takes three in four of the `batches()` sent within the block."""
    logged = len(daemon.log)

    def served():
        return sum(map(int, re.findall(r"resident kernel leaves after (\d+) slices", daemon.log[logged:])))

    yield
    daemon.gemm(random_rows(1, SHAPES["reference"][1]), matrix="reference", reduce="max")  # sends it away
    wait_until(lambda: served() >= 0.75 * batches(), "the resident kernel's share", timeout_s=3)


@contextlib.contextmanager
def resident_caller(daemon, stock, matrix):
    with Caller(daemon, stock, matrix) as caller, resident_share(daemon, lambda: caller.batches):
        yield caller


@pytest.mark.parametrize("matrix", SHAPES)
def test_lone_requests_of_every_height(daemon, stock, matrix):
    with resident_caller(daemon, stock, matrix) as caller:
        caller.run([[1]] * 200)
        heights = [m for m in HEIGHTS if m <= caller.most_rows]
        caller.run([int(m)] for m in caller.random.permutation(heights * 3))


@pytest.mark.parametrize("matrix", SHAPES)
def test_batches_of_several_requests(daemon, stock, matrix):
    before = daemon.call("stats")["batches"]
    with resident_caller(daemon, stock, matrix) as caller:
        for count in [min(count, caller.most_rows) for count in (2, 3, 8, 32)] * 8:
            caller.run([caller.random.integers(1, caller.most_rows // count + 1, count).tolist(), [1]])
        caller.run([[caller.most_rows // 4] * 4])
    assert daemon.call("stats")["batches"] - before < 2 * caller.batches


def multiply(wire, a, **fields):
    wire.send_gemm(a, **fields)
    return wire.receive().check()


@pytest.mark.parametrize("matrix", SHAPES)
def test_f32_rows_of_any_size_and_a_top_k(daemons, matrix):
    rows = random_rows(5, SHAPES[matrix][1], "f32") * np.float32([[1], [1e-7], [3e5], [1e-30], [0]])
    rows[0, -1] = np.nan
    fields = [{"out_dtype": "f32"}, {"top_k": 1}, {"top_k": 10}, {"top_k": 32}]
    requests = [(a, each) for a in (rows, *rows[:, None]) for each in fields]
    with daemons[0].connect() as ours, daemons[1].connect() as launching:
        wanted = [multiply(launching, a, matrix=matrix, **each) for a, each in requests]
        with resident_share(daemons[0], lambda: len(requests)):
            for (a, each), reply in zip(requests, wanted, strict=True):
                got = multiply(ours, a, matrix=matrix, **each)
                assert_same_bits(got.array, reply.array)
                assert "top_k" not in each or (got.indices == reply.indices).all()


def test_matrices_take_turns_in_one_kernel(daemon, stock):
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(Caller(daemon, stock, name)) for name in SHAPES if name != "layer"]
        random = np.random.default_rng(1)
        logged = len(daemon.log)
        with resident_share(daemon, lambda: 200):
            for caller in random.choice(callers, 200):
                caller.run([[int(random.choice([1, 1, 2, caller.most_rows]))]])
    assert daemon.log[logged:].count("resident kernel leaves") < 10


@pytest.mark.parametrize("pause_s", [0.25, SPIN_S + 0.1], ids=["within spin_us", "past spin_us"])
def test_a_pause_in_a_run(daemon, stock, pause_s):
    with resident_caller(daemon, stock, "reference") as caller:
        caller.run([[1], [3, 9]] * 10)
        time.sleep(pause_s)
        caller.run([[3, 9], [1]] * 10)


def test_launched_work_and_an_epilogue_come_between(daemon, stock):
    with resident_caller(daemon, stock, "reference") as caller, Caller(daemon, stock, "layer") as other:
        for _ in range(3):
            caller.run([[1], [5]] * 10)
            other.run([[1]] * 12)
            caller.run([[2]] * 20 + [[290]])


def test_the_daemon_is_stopped_for_longer_than_the_kernel_waits(daemon, stock):
    logged = len(daemon.log)
    with resident_caller(daemon, stock, "reference") as caller:
        caller.run([[1], [10, 4]] * 10)
        caller.submit_batch([8])  # with the next, few enough for the kernel on any card
        daemon.signal(signal.SIGSTOP)
        try:
            time.sleep(0.5)
            caller.submit_batch([1, 7])
        finally:
            daemon.signal(signal.SIGCONT)
        caller.check_pending()
        caller.run([[1], [10, 4]] * 10)
    assert "the resident kernel ran out of patience" in daemon.log[logged:]
