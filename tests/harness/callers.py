"""One client for the socket, a ring and HTTP, which can send a request in parts and takes any answer."""

import json
from dataclasses import dataclass

import numpy as np

from harness.kserve import JSON_LENGTH, connect, infer_bytes, receive, result_of
from harness.ring import Ring
from harness.wire import DTYPES, dtype_name, gemm_frame

OUT_OFFSET = 1 << 19


@dataclass
class Answer:
    code: str | None
    retry: bool = False
    array: np.ndarray | None = None
    version: str | None = None


class _Caller:
    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def call(self, a, **fields):
        self.send(a, **fields)
        return self.answer()


class _StreamCaller(_Caller):
    def send(self, a, *, held_back=0, matrix="w", **fields):
        """All but the request's last `held_back` bytes."""
        data = memoryview(self.encode(a, matrix, **fields))
        self.socket.sendall(data[: len(data) - held_back])
        self._rest = data[len(data) - held_back :]

    def send_rest(self):
        self.socket.sendall(self._rest)

    def close(self):
        self.socket.close()


class SocketCaller(_StreamCaller):
    def __init__(self, daemon):
        self._wire = daemon.connect()
        self.socket = self._wire.socket

    @staticmethod
    def encode(a, matrix, **fields):
        return gemm_frame(a, matrix=matrix, **fields)

    def answer(self):
        reply = self._wire.receive()
        if reply.code:
            return Answer(reply.code, reply["error"].get("retry", False))
        return Answer(None, array=reply.array, version=reply["version"])


class HttpCaller(_StreamCaller):
    def __init__(self, daemon):
        self.socket = connect(daemon.http_port)

    @staticmethod
    def encode(a, matrix, timeout_us=0):
        return infer_bytes(matrix, a, timeout=timeout_us)

    def answer(self):
        response = receive(self.socket)
        head = json.loads(response.body[: int(response.headers.get(JSON_LENGTH, len(response.body)))])
        if response.status != 200:
            return Answer(head["code"], head["retry"])
        return Answer(None, array=result_of(response), version=head["parameters"]["version"])


class RingCaller(_Caller):
    """One request at a time, of up to 512 KiB each way."""

    def __init__(self, daemon):
        self._wire = daemon.connect()
        self._region, self._memory = self._wire.alloc(2 * OUT_OFFSET)
        self._ring = Ring(self._wire)

    def send(self, a, *, matrix="w", **fields):
        self._memory[: a.nbytes] = a.tobytes()
        self._rows = len(a)
        places = (self._region, 0), (self._region, OUT_OFFSET), *a.shape
        dtype = 1 + list(DTYPES).index(dtype_name(a))
        self._ring.submit(*places, target=(matrix, None, None), dtype=dtype, **fields)

    def answer(self):
        done = self._ring.collect()
        if done.code:
            return Answer(done.code, done.retry)
        dtype = list(DTYPES.values())[done.dtype - 1]
        result = self._memory[OUT_OFFSET : OUT_OFFSET + self._rows * done.columns * dtype.itemsize]
        return Answer(None, array=np.frombuffer(result, dtype).reshape(self._rows, -1), version=done.version)

    def close(self):
        self._ring.close()
        self._memory.close()
        self._wire.close()


STREAM_CALLERS = {"socket": SocketCaller, "http": HttpCaller}
CALLERS = {**STREAM_CALLERS, "ring": RingCaller}
