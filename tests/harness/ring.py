"""A ring client written from docs/ring.md alone, so that its tests pin the layout."""

import mmap
import os
import select
import socket
import struct
from dataclasses import dataclass

from harness.machine import PATIENCE_S

ENTRY = struct.Struct("<I4BII5QII")
COMPLETION = struct.Struct("<I3BxI4xQ8x")
TARGET = struct.Struct("<QQ48x64s128s")
FAILED, DAEMON_ASLEEP, CLIENT_ASLEEP = 12, 128, 256
CODES = (None, "bad_frame", "too_large", "bad_request", "shape_mismatch", "dtype_mismatch", "unknown_matrix")
CODES += ("version_mismatch", "forbidden", "reload_failed", "timeout", "overloaded", "unavailable")
CODES += ("device_failed",)


@dataclass
class Completion:
    code: str | None
    retry: bool
    dtype: int
    columns: int
    version: str
    text: str  # the label, or the error's message


class Ring:
    """One ring of a connection. For a fence it yields, which takes the interpreter's locks."""

    def __init__(self, wire, entries=8):
        self.reply = wire.call("ring", entries=entries)
        fd = wire.fds.popleft()
        self.memory = mmap.mmap(fd, self.reply["size"])
        os.close(fd)
        self.wakeups = socket.socket(fileno=wire.fds.popleft())
        self.wakeups.setblocking(False)
        self.entries = entries
        self.targets_at = 512 + 64 * entries
        self.texts_at = self.targets_at + 256 * entries
        self.completions_at = self.texts_at + 1024 * entries
        self.submitted = self.collected = 0
        self._words = memoryview(self.memory).cast("I")  # whose loads and stores are single ones
        self._label = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._words.release()
        self.memory.close()
        self.wakeups.close()

    def word(self, offset):
        return self._words[offset // 4]

    def set_word(self, offset, value):
        self._words[offset // 4] = value

    def entry_offset(self, number):
        return 512 + ENTRY.size * (number % self.entries)

    def submit(self, source, out, rows, columns, *, target=None, wake=True, **fields):
        """`source` and `out` are (region, offset); `target` is (matrix, label, version), each or all None."""
        slot = self.submitted % self.entries
        values = {"flags": int(target is not None), "dtype": 1, "out_dtype": 0, "reduce": 0}
        values |= {"rows": rows, "columns": columns, "in_region": source[0], "in_offset": source[1]}
        values |= {"out_region": out[0], "out_offset": out[1], "out_size": 2**64 - 1, "top_k": 0}
        values |= {"timeout_us": 0, **fields}
        if target is not None:
            matrix, label, version = target
            flags = sum(1 << bit for bit, part in enumerate(target) if part is not None)
            texts = [(text or "").encode() for text in (matrix, label)]
            TARGET.pack_into(
                self.memory, self.targets_at + 256 * slot, flags, int(version or "0", 16), *texts
            )
        at = self.entry_offset(self.submitted)
        self.memory[at + 4 : at + ENTRY.size] = ENTRY.pack(0, *values.values())[4:]
        self.submitted += 1
        self.set_word(at, self.submitted)
        if wake:
            self.wake()

    def wake(self):
        os.sched_yield()
        if self.word(DAEMON_ASLEEP):
            self.set_word(DAEMON_ASLEEP, 0)
            self.wakeups.send(b"\0")

    def has_completion(self):
        return self.word(self.completions_at + 32 * (self.collected % self.entries)) == self.collected + 1

    def collect(self):
        """The next completion. Raises EOFError if the ring has ended without it."""
        while not self.has_completion():
            self._sleep()
        slot = self.collected % self.entries
        self.collected += 1
        fields = COMPLETION.unpack_from(self.memory, self.completions_at + 32 * slot)
        _, status, flags, dtype, columns, version = fields
        text = self.memory[self.texts_at + 1024 * slot :][:1024].partition(b"\0")[0].decode()
        if flags & 1:
            self._label = text
        text = text if status else self._label
        return Completion(CODES[status], bool(flags & 2), dtype, columns, f"{version:016x}", text)

    def call(self, *arguments, **fields):
        self.submit(*arguments, **fields)
        return self.collect()

    def _sleep(self):
        self.set_word(CLIENT_ASLEEP, 1)
        os.sched_yield()
        if self.has_completion():
            return
        poller = select.poll()
        poller.register(self.wakeups, select.POLLIN)
        assert poller.poll(PATIENCE_S * 1000), "no wakeup came"
        try:
            ended = not self.wakeups.recv(1024)
        except ConnectionResetError:
            ended = True
        if ended and not self.has_completion():
            raise EOFError("the ring has ended")
