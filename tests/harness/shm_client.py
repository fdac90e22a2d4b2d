"""A client of regions and rings, for a daemon that serves B as "w" with the label "one", and "slow"."""

import numpy as np
import pytest

from harness.reference import assert_same_bits, random_rows
from harness.ring import Ring

N, K = 33, 17
B = random_rows(N, K)
SLOW = 384  # N and K of a matrix on which hundreds of rows take a while
MIB = 1 << 20

both_transports = pytest.mark.parametrize("transport", ["regions", "ring"])


class ShmClient:
    """A connection with one region and one ring."""

    def __init__(self, daemon, size=MIB, entries=8):
        self.wire = daemon.connect()
        self.region, self.memory = self.wire.alloc(size)
        self.ring = Ring(self.wire, entries)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ring.close()
        self.memory.close()
        self.wire.close()

    def write(self, offset, a):
        self.memory[offset : offset + a.nbytes] = a.tobytes()
        return self.region, offset

    def read(self, offset, rows, columns=N, dtype=np.float16):
        return np.frombuffer(self.memory, dtype, rows * columns, offset).reshape(rows, columns).copy()

    def call(self, transport, source, out, rows, columns=K):
        """A gemm's error code and text."""
        if transport == "ring":
            completion = self.ring.call(source, out, rows, columns)
            return completion.code, completion.text
        reply = self.wire.request(gemm_header(source, out, rows, columns))
        return reply.code, reply.message if reply.code else reply["label"]

    def check(self, seed=0, transport="ring"):
        a = random_rows(1 + seed % 5, K, seed=seed)
        assert self.call(transport, self.write(0, a), (self.region, 4096), len(a)) == (None, "one")
        assert_same_bits(self.read(4096, len(a)), self.wire.gemm(a))

    def start_slow_work(self, transport, count=4, rows=512):
        for _ in range(count):
            source, out = (self.region, 0), (self.region, MIB)
            if transport == "ring":
                self.ring.submit(source, out, rows, SLOW, target=("slow", None, None))
            else:
                self.wire.send({**gemm_header(source, out, rows, SLOW), "matrix": "slow"})


def gemm_header(source, out, rows, columns=K):
    ranges = {name: {"region": at[0], "offset": at[1]} for name, at in (("in", source), ("out", out)) if at}
    return {"op": "gemm", "shape": [rows, columns], "dtype": "f16", **ranges}
