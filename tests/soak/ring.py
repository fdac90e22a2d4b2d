"""A ring client written from docs/ring.md, which can also misbehave. It sends one batch at a time."""

import mmap
import os
import socket
import struct

from harness.machine import PATIENCE_S

HEADER_BYTES, ENTRY_BYTES, TARGET_BYTES, TEXT_BYTES, COMPLETION_BYTES = 512, 64, 256, 1024, 32
CLIENT_ASLEEP_WORD = 64
ENTRY_AFTER_SEQUENCE = struct.Struct("<4B2I5Q2I")
TARGET = struct.Struct("<2Q48x64s128s")
COMPLETION = struct.Struct("<IB11xQ")
NEW_TARGET = HAS_MATRIX = 1
DTYPE_NUMBERS = {None: 0, "f16": 1, "bf16": 2, "f32": 3}
REDUCE_NUMBERS = {None: 0, "logsumexp": 6}


class Ring:
    def __init__(self, wire, entries):
        size = wire.call("ring", entries=entries)["size"]
        memory_fd = wire.fds.popleft()
        self.memory = mmap.mmap(memory_fd, size)
        os.close(memory_fd)
        self.wakeups = socket.socket(fileno=wire.fds.popleft())
        self.wakeups.settimeout(PATIENCE_S)
        self.words = memoryview(self.memory).cast("I")  # so that a sequence number is one store or load
        self.entries = entries
        self.submitted = self.collected = 0
        self._targets = HEADER_BYTES + entries * ENTRY_BYTES
        self._texts = self._targets + entries * TARGET_BYTES
        self._completions = self._texts + entries * TEXT_BYTES

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wakeups.close()
        self.words.release()
        self.memory.close()

    def entry_offset(self, number):
        return HEADER_BYTES + number % self.entries * ENTRY_BYTES

    def submit(self, question, region, in_offset, out_offset, out_size):
        fields, at = question.fields, self.entry_offset(self.submitted)
        target_at = self._targets + self.submitted % self.entries * TARGET_BYTES
        TARGET.pack_into(self.memory, target_at, HAS_MATRIX, 0, question.matrix.encode(), b"")
        types = DTYPE_NUMBERS[question.dtype], DTYPE_NUMBERS[fields.get("out_dtype")]
        places = region, in_offset, region, out_offset, out_size
        options = NEW_TARGET, *types, REDUCE_NUMBERS[fields.get("reduce")]
        ENTRY_AFTER_SEQUENCE.pack_into(
            self.memory, at + 4, *options, *question.shape, *places, fields.get("top_k", 0), 0
        )
        self.publish()

    def publish(self):
        """Python has no fence with which to read the daemon's flag safely, so it always sends a wakeup."""
        self.words[self.entry_offset(self.submitted) // 4] = self.submitted + 1
        self.submitted += 1
        self.wakeups.send(b"\0")

    def collect(self):
        """The oldest request's status number, version and message."""
        slot = self.collected % self.entries
        at = self._completions + slot * COMPLETION_BYTES
        self.collected += 1
        while self.words[at // 4] != self.collected:
            self.words[CLIENT_ASLEEP_WORD] = 1
            self.wakeups.send(b"\0")  # the system call is the fence
            if self.words[at // 4] != self.collected and not self.wakeups.recv(1024):
                raise EOFError("the daemon closed the ring")
        _, status, version = COMPLETION.unpack_from(self.memory, at)
        text_at = self._texts + slot * TEXT_BYTES
        message = self.memory[text_at : text_at + TEXT_BYTES].partition(b"\0")[0] if status else b""
        return status, f"{version:016x}", message.decode(errors="replace")
