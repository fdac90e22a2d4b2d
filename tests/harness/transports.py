"""One way to multiply f16 rows over any of the four transports."""

import contextlib

import numpy as np

from harness.kserve import connect, infer_bytes, receive, result_of
from harness.ring import Ring
from harness.shm_client import gemm_header

TRANSPORTS = ("payload", "regions", "ring", "http")
OUT_OFFSET = 1 << 19


def _over_http(web, matrix):
    def multiply(a):
        web.sendall(infer_bytes(matrix, a))
        return result_of(receive(web))

    return multiply


def _in_a_region(wire, ring, matrix):
    region, memory = wire.alloc(2 * OUT_OFFSET)

    def multiply(a):
        memory[: a.nbytes] = a.tobytes()
        job = (region, 0), (region, OUT_OFFSET), *a.shape
        if ring is None:
            columns = wire.request({**gemm_header(*job), "matrix": matrix}).check()["shape"][1]
        else:
            completion = ring.call(*job, target=(matrix, None, None))
            assert completion.code is None, completion.text
            columns = completion.columns
        return np.frombuffer(memory, "f2", len(a) * columns, OUT_OFFSET).reshape(len(a), columns).copy()

    return multiply


@contextlib.contextmanager
def multiplier(daemon, transport, matrix):
    """A function from A to C, on a connection of its own. Each may take up to 512 KiB."""
    with contextlib.ExitStack() as stack:
        if transport == "http":
            yield _over_http(stack.enter_context(connect(daemon.http_port)), matrix)
            return
        wire = stack.enter_context(daemon.connect())
        if transport == "payload":
            yield lambda a: wire.gemm(a, matrix=matrix)
        else:
            yield _in_a_region(wire, stack.enter_context(Ring(wire)) if transport == "ring" else None, matrix)
