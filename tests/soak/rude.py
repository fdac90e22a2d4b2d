"""Clients that break the rules, one that overloads the daemon, and an administrator who changes it."""

import contextlib
import os
import signal
import socket
import struct
import time

import numpy as np

from harness import frame, gemm_frame
from harness.kserve import connect, infer_bytes
from harness.ring import ENTRY, Ring
from soak.answers import VARIANTS, WrongReply
from soak.polite import accept, ask_on_ring, succeeded

STALL_MS = 10000
HELD_MAX = 12
BURST_CONNECTIONS = 600


def some_frame(client, max_rows=64):
    question = client.answers.question(client.random, max_rows, ("main",))
    return gemm_frame(question.rows(), **question.fields)


def send_what_fits(wire, data):
    wire.socket.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        wire.socket.send(data)


def splits_every_byte(client, wire):
    question = client.answers.question(client.random, 2, ("odd",))
    for byte in gemm_frame(question.rows(), **question.fields):
        wire.send_raw(bytes([byte]))
    if succeeded(client, reply := wire.receive()):
        accept(client, question, reply["version"], reply.payload)


def never_reads(client, wire):
    wire.socket.settimeout(0.05)
    with contextlib.suppress(TimeoutError):
        wire.send_raw(some_frame(client, 4) * 300)
    return "hold"


def stops_in_a_payload(client, wire):
    data = some_frame(client, 512)
    wire.send_raw(data[: client.random.integers(len(data))])
    return "hold"


def vanishes_with_work_queued(client, _):
    data = some_frame(client, 8) * 8
    for _ in range(20):
        with client.daemon.connect() as wire:
            send_what_fits(wire, data)


def sends_garbage(client, wire):
    data = bytearray(some_frame(client, 2))
    for at in client.random.integers(120, size=3):
        data[at] = client.random.integers(256)
    send_what_fits(wire, data)


def sends_descriptors(_, wire):
    socket.send_fds(wire.socket, [frame({"op": "health"})], [0, 1, 2] * 20)
    wire.receive()


def sends_nan_beside_good_rows(client, wire):
    question = client.answers.question(client.random, 16, ("main",))
    question.option = 0
    rows = np.repeat(question.rows(), 2, axis=0)
    rows[1::2] = client.random.choice([np.nan, np.inf, -np.inf], rows[1::2].shape)
    wire.send_gemm(rows, **question.fields)
    if succeeded(client, reply := wire.receive()):
        accept(client, question, reply["version"], reply.array[::2].tobytes())


def start_work_on_a_region(client, wire):
    """Returns the region, which must start zeroed whatever other clients left in memory."""
    n, k = client.answers.weights["main"].shape
    rows = 128
    region, memory = wire.alloc(2 * rows * (k + n))
    if np.frombuffer(memory, np.uint8).any():
        raise WrongReply("a new region holds earlier data")
    places = {"in": {"region": region, "offset": 0}, "out": {"region": region, "offset": 2 * rows * k}}
    wire.send_raw(frame({"op": "gemm", "matrix": "main", "shape": [rows, k], "dtype": "f16", **places}) * 8)
    return region


def frees_a_busy_region(client, wire):
    wire.send({"op": "free", "region": start_work_on_a_region(client, wire)})
    for _ in range(9):
        succeeded(client, wire.receive())


def is_stopped_and_killed(client, wire):
    """The connection is left to a child that is stopped with work in flight."""
    start_work_on_a_region(client, wire)
    if (child := os.fork()) == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0)
    wire.close()
    time.sleep(client.random.random() * 0.01)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def fills_a_ring_with_noise(client, wire):
    region, memory = wire.alloc(1 << 16)
    with Ring(wire, 16) as ring, memory:
        for _ in range(48):
            ask_on_ring(
                ring, client.answers.question(client.random, 4, ("odd", "layer")), region, 0, 1 << 15, 1 << 15
            )
            at = ring.entry_offset(ring.submitted - 1) + client.random.integers(4, ENTRY.size)
            ring.memory[at] = client.random.integers(256)
        ring.memory[:] = client.random.bytes(len(ring.memory))
        ring.set_word(ring.entry_offset(ring.submitted), ring.submitted + 1)
        ring.wakeups.send(b"\0")  # whatever the noise has made of the daemon's flag


def abandons_http(client, _):
    with socket.create_connection(("127.0.0.1", client.daemon.http_port)) as connection:
        head = b"POST /v2/models/main/infer HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 100000\r\n\r\n"
        connection.sendall(head + b'{"inputs":[' + client.random.bytes(client.random.integers(2000)))


def abandons_long_http(client, _):
    """In mid-body, or with the reply unread."""
    data = infer_bytes("main", client.answers.stocks["main"][np.zeros(client.answers.max_rows, int)])
    with connect(client.daemon.http_port) as connection, contextlib.suppress(TimeoutError):
        connection.settimeout(0.1)
        connection.sendall(data[: client.random.integers(2 * len(data))])


HABITS = [
    splits_every_byte,
    never_reads,
    stops_in_a_payload,
    vanishes_with_work_queued,
    sends_garbage,
    sends_descriptors,
    sends_nan_beside_good_rows,
    frees_a_busy_region,
    is_stopped_and_killed,
    fills_a_ring_with_noise,
    abandons_http,
    abandons_long_http,
]


def rude(client):
    """Goes through every habit. Two held connections last until the stall clock or the round ends."""
    for habit in HABITS:
        wire, held = client.daemon.connect(), False
        try:
            with contextlib.suppress(ConnectionError, EOFError):  # the daemon may hang up on any of these
                held = habit(client, wire) == "hold"
        finally:
            if not held:
                wire.close()
        if held:
            client.held.append(wire)
        client.count(rude=1)
        time.sleep(0.01)
    while len(client.held) > HELD_MAX:
        client.held.pop(client.random.integers(2, len(client.held))).close()


def connect_in_a_burst(client, start):
    """New HTTP connections as fast as they can be made, each dropped after the start of a long request."""
    for _ in range(BURST_CONNECTIONS):
        with contextlib.suppress(ConnectionError), connect(client.daemon.http_port) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(start)


def flood(client):
    """Fills the daemon's memory with payloads that never end and replies that are never read."""
    client.rest(2)
    rows = client.answers.stocks["main"][np.zeros(client.answers.max_rows, int)]
    data = gemm_frame(rows, matrix="main", out_dtype="f32")
    with contextlib.ExitStack() as wires:
        for turn in range(2 * client.memory_bytes // len(data)):
            wire = wires.enter_context(client.daemon.connect())
            wire.socket.settimeout(1)
            with contextlib.suppress(TimeoutError, ConnectionError):
                wire.send_raw(data if turn % 2 else memoryview(data)[:-1])
            if client.over:
                break
        connect_in_a_burst(client, infer_bytes("main", rows)[:1000])
        client.count(floods=1)
        client.rest(0.1)


def put(wire, weights):
    return wire.request(
        {"op": "put", "matrix": "swapped", "shape": weights.shape, "dtype": "f16"}, weights.tobytes()
    )


def administer(client):
    answers, random = client.answers, client.random
    config = answers.config(int(random.integers(VARIANTS)))
    with client.daemon.connect() as wire:
        client.daemon.write_config(config | {"broken": {"file": "missing.npy"}})
        if (reply := wire.request({"op": "reload"})).code != "reload_failed":
            raise WrongReply(f"a reload of a missing file got {reply.header}")
        client.daemon.write_config(config | ({"extra": {"random": "64x48"}} if random.random() < 0.5 else {}))
        wire.call("reload")
        client.rest(0.05)
        succeeded(client, put(wire, answers.variants[random.integers(VARIANTS)]))
        client.count(reloads=3)
        client.rest(0.05)
