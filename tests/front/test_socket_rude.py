"""Rude clients on the socket harm only themselves, and leave nothing behind."""

import os
import random
import socket

import numpy as np
import pytest

from harness import assert_right, assert_same_bits, frame, gemm_frame, random_rows, reference
from harness.bystander import bystander, holdings, wait_for_holdings
from harness.transports import TRANSPORTS, multiplier

W = random_rows(512, 64)
A = random_rows(2, 64)


@pytest.fixture(scope="module")
def shared_daemon(start_shared_daemon):
    daemon = start_shared_daemon({"w": W}, options={"http.infer": True}, http=True)
    before = holdings(daemon)
    yield daemon
    wait_for_holdings(daemon, before)


@pytest.fixture
def daemon(shared_daemon):
    with bystander(shared_daemon, "w", 64):
        yield shared_daemon


def test_frames_split_at_every_byte(daemon):
    stream = (
        gemm_frame(A[:1], id=1) + b"\r\n" + gemm_frame(A[:1, :4], id=2) + frame({"op": "health", "id": 3})
    )
    with daemon.connect() as wire, daemon.connect() as other:
        expected = wire.gemm(A[:1])
        for cut in range(1, len(stream)):
            wire.send_raw(stream[:cut])
            other.call("health")  # by now the daemon has had the chance to read the first part alone
            wire.send_raw(stream[cut:])
            assert_same_bits(wire.receive().array, expected)
            assert (wire.receive().code, wire.receive()["id"]) == ("shape_mismatch", 3)


def test_a_sender_that_never_reads_is_no_longer_read(daemon):
    requests = memoryview(gemm_frame(A) * 20_000)
    with daemon.connect() as wire:
        wire.socket.settimeout(0.2)
        sent_bytes = 0
        with pytest.raises(TimeoutError):
            while sent_bytes < len(requests):
                sent_bytes += wire.socket.send(requests[sent_bytes:])
        assert sent_bytes < len(requests) / 2


def test_thousands_vanish_with_work_queued(daemon):
    endings = [
        gemm_frame(random_rows(20, 64)) * 3,
        gemm_frame(A)[:-9],
        frame({"op": "gemm", "a": random_rows(8, 64).tolist()}),
        gemm_frame(A) + b"nonsense\n",
        gemm_frame(A) + b'{"op":',
    ]
    for index in range(2000):
        with daemon.connect() as wire:
            wire.send_raw(endings[index % 5] if index % 100 else frame({"op": "alloc", "size": 4096}) * 2)
    assert daemon.status() == "ready"


def test_a_client_vanishes_with_work_on_its_region(daemon):
    for _ in range(5):
        with daemon.connect() as wire:
            region, _ = wire.alloc(2 << 20)
            places = {"in": {"region": region, "offset": 0}, "out": {"region": region, "offset": 1 << 20}}
            wire.send_raw(frame({"op": "gemm", "shape": [1000, 64], "dtype": "f16", **places}) * 20)
            assert wire.receive()["shape"] == [1000, 512]


def test_descriptors_sent_to_the_daemon_are_dropped(daemon):
    reading, writing = os.pipe()
    with daemon.connect() as wire, open(reading, "rb") as pipe:
        socket.send_fds(wire.socket, [gemm_frame(A)], [writing] * 200)
        os.close(writing)
        assert_right(wire.receive().array, reference(A, W))
        assert pipe.read() == b""


def test_noise_is_answered_or_closed(daemon):
    generator = random.Random(1)
    good = gemm_frame(A, id=1, top_k=3) + frame({"op": "gemm", "a": [[0.5] * 64], "reduce": "max"})
    for _ in range(200):
        noisy = bytearray(good)
        for _ in range(generator.randint(1, 3)):
            noisy[generator.randrange(len(noisy))] = generator.choice(b'0189-.e"[]{}:,\n\0\xff')
        with daemon.connect() as wire:
            wire.send_raw(noisy)
            wire.half_close()
            assert "ok" in wire.receive()
            while not wire.at_end():
                assert "ok" in wire.receive()


def test_nan_and_infinity_stay_in_their_rows(daemon):
    a = random_rows(9, 64)
    with daemon.connect() as wire:
        expected = wire.gemm(a)
        a[1::2] = np.array([np.nan, np.inf, -np.inf, np.nan], np.float16)[:, None]
        wire.send_raw((gemm_frame(a) + gemm_frame(np.full((3, 64), 1e30, np.float32))) * 50)
        for _ in range(50):
            assert_same_bits(wire.receive().array[::2], expected[::2])
            assert np.isfinite(wire.receive().array).all()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_nan_reaches_neither_the_next_row_nor_the_next_request(daemon, transport):
    with multiplier(daemon, transport, "w") as multiply:
        for rows in (2, 5, 9, 300):
            a = random_rows(rows, 64)
            expected = daemon.gemm(a)
            a[1::2] = np.resize(np.array([np.nan, np.inf, -np.inf], "f2"), (rows // 2, 1))
            assert_same_bits(multiply(a)[::2], expected[::2])
            assert not multiply(np.zeros((rows - 1, 64), "f2")).any()


def test_reused_buffers_never_show_earlier_data(daemon):
    for fields in ({}, {"top_k": 5}, {"reduce": "sum"}, {"out_dtype": "f32"}):
        daemon.gemm(np.full((700, 64), np.nan, np.float16))
        for rows in (1, 3, 600):
            assert not daemon.gemm(np.zeros((rows, 64), np.float16), **fields).any()
        with daemon.connect() as wire:
            wire.send_raw(gemm_frame(np.zeros((5, 64), np.float16), **fields)[:-200])
            wire.half_close()
            reply = wire.receive()
            assert (reply.code, reply.payload, wire.at_end()) == ("bad_frame", b"", True)
