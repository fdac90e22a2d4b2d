"""A client for the socket protocol that shares no code with the project's own."""

import collections
import json
import mmap
import os
import socket
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from harness.machine import PATIENCE_S

DTYPES = {"f16": np.dtype("<f2"), "bf16": np.dtype(ml_dtypes.bfloat16), "f32": np.dtype("<f4")}


def dtype_name(array):
    return next(name for name, dtype in DTYPES.items() if dtype == array.dtype)


def frame(header, payload=None):
    """One frame's bytes. `bytes` is filled in from the payload unless the header has it."""
    if payload is not None:
        header = {**header, "bytes": header.get("bytes", len(payload))}
    return json.dumps(header).encode() + b"\n" + (payload or b"")


def gemm_frame(a, **fields):
    return frame({"op": "gemm", "shape": list(a.shape), "dtype": dtype_name(a), **fields}, a.tobytes())


class WireError(Exception):
    """The daemon answered with an error."""

    def __init__(self, error):
        super().__init__(f"{error['code']}: {error['message']}")
        self.code = error["code"]
        self.message = error["message"]
        self.retry = error.get("retry", False)


@dataclass
class Reply:
    """A reply frame. Indexing it reads the header."""

    header: dict
    payload: bytes = field(default=b"", repr=False)

    def __getitem__(self, key):
        return self.header[key]

    def __contains__(self, key):
        return key in self.header

    @property
    def code(self):
        """The error's code, or None for a success."""
        return None if self["ok"] else self["error"]["code"]

    @property
    def message(self):
        return self["error"]["message"]

    def check(self):
        if not self["ok"]:
            raise WireError(self["error"])
        return self

    @property
    def array(self):
        """The result, whether it came as JSON rows or as payload."""
        shape, dtype = self.check()["shape"], DTYPES[self["dtype"]]
        if "c" in self:
            return np.array([[float(x) for x in row] for row in self["c"]]).astype(dtype).reshape(shape)
        return np.frombuffer(self.payload, dtype, shape[0] * shape[1]).reshape(shape)

    @property
    def indices(self):
        """The columns that go with a top_k result."""
        shape = self.check()["shape"]
        if "indices" in self:
            return np.array(self["indices"], np.int32).reshape(shape)
        return np.frombuffer(self.payload, "<i4", offset=shape[0] * shape[1] * 4).reshape(shape)


class Wire:
    """One connection. To pipeline, send several frames and then receive as many."""

    def __init__(self, path, timeout_s=PATIENCE_S):
        self.fds = collections.deque()  # passed by the daemon, oldest first
        self._unread = bytearray()
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            # Connecting before the timeout is set waits out a full backlog instead of failing.
            self.socket.connect(os.fspath(path))
        except OSError:
            self.socket.close()
            raise
        self.socket.settimeout(timeout_s)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        while self.fds:
            os.close(self.fds.popleft())
        self.socket.close()

    def half_close(self):
        self.socket.shutdown(socket.SHUT_WR)

    def send_raw(self, data):
        self.socket.sendall(data)

    def send(self, header, payload=None):
        self.send_raw(frame(header, payload))

    def send_gemm(self, a, **fields):
        self.send_raw(gemm_frame(a, **fields))

    def receive(self):
        """The next reply, good or bad. Raises EOFError if the daemon has closed."""
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            self._read_more()
        header = json.loads(self._take(end + 1))
        return Reply(header, self._take(header.get("bytes", 0)))

    def request(self, header, payload=None):
        """Sends a frame and returns its reply, good or bad."""
        self.send(header, payload)
        return self.receive()

    def call(self, op, payload=None, **fields):
        """Like `request`, but an error raises WireError."""
        return self.request({"op": op, **fields}, payload).check()

    def gemm(self, a, **fields):
        self.send_gemm(a, **fields)
        return self.receive().array

    def alloc(self, size):
        """A new region's id, and its memory."""
        region = self.call("alloc", size=size)["region"]
        fd = self.fds.popleft()
        try:
            return region, mmap.mmap(fd, size)
        finally:
            os.close(fd)

    def at_end(self):
        """Waits for the next event: True if that is the daemon closing, False if it is more bytes."""
        try:
            if not self._unread:
                self._read_more()
        except EOFError:
            return True
        return False

    def _take(self, count):
        while len(self._unread) < count:
            self._read_more()
        taken = bytes(self._unread[:count])
        del self._unread[:count]
        return taken

    def _read_more(self):
        try:
            data, fds, _, _ = socket.recv_fds(self.socket, 1 << 18, 8)
        except ConnectionResetError:
            data, fds = b"", []
        self.fds.extend(fds)
        if not data:
            raise EOFError("the daemon closed the connection")
        self._unread += data
