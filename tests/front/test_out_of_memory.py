"""A host or a device with no memory left fails the request or the reload that wanted more, and no other."""

import contextlib
import json
import resource

import numpy as np
import pytest

from harness import assert_right, frame, random_rows, reference
from harness.bystander import bystander, holdings, resident_bytes, wait_for_holdings
from harness.kserve import JSON_LENGTH, error_of, infer
from harness.shm_client import gemm_header

pytest_plugins = ["harness.mock_device"]

MIB = 1 << 20
B = random_rows(4096, 64)
MATRICES = {"w": B, "slot": {"random": "64x64", "writable": True}}
TALL = random_rows(2600, 64)  # its result is more than the idle pool holds


def assert_no_room_for_requests(daemon):
    with daemon.connect() as wire:
        wire.send_gemm(TALL, matrix="w")
        wire.send({"op": "alloc", "size": 32 * MIB})
        for reply in (wire.receive(), wire.receive()):
            assert (reply.code, reply["error"]["retry"]) == ("overloaded", True)
        assert_right(wire.gemm(TALL[:2], matrix="w"), reference(TALL[:2], B))
    assert error_of(infer(daemon, "w", TALL)) == (503, "overloaded")


def assert_no_room_for_a_matrix(daemon, shape):
    before = daemon.call("info")["matrices"]
    config = json.loads(daemon.config_path.read_text())
    config["matrices"]["vast"] = {"random": shape}
    daemon.config_path.write_text(json.dumps(config))
    with daemon.connect() as wire:
        reply = wire.request({"op": "reload"})
    assert reply.code == "reload_failed" and '"vast"' in reply.message and "out of" in reply.message
    assert daemon.call("info")["matrices"] == before


def assert_recovered(daemon):
    daemon.write_config({**MATRICES, "small": {"random": "64x64"}})
    assert daemon.call("reload")["ok"]
    assert_right(daemon.gemm(TALL, matrix="w")[-2:], reference(TALL[-2:], B))


@contextlib.contextmanager
def address_space_capped(daemon, spare_bytes):
    unlimited = resource.prlimit(daemon.pid, resource.RLIMIT_AS)
    cap = resident_bytes(daemon, "VmSize") + spare_bytes
    resource.prlimit(daemon.pid, resource.RLIMIT_AS, (cap, unlimited[1]))
    try:
        yield
    finally:
        resource.prlimit(daemon.pid, resource.RLIMIT_AS, unlimited)


@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_the_host_has_no_more(start_daemon):
    daemon = start_daemon(MATRICES, options={"http.infer": True}, http=True)
    with bystander(daemon, "w", 64):
        with address_space_capped(daemon, 8 * MIB), daemon.connect() as wire:
            assert_no_room_for_requests(daemon)
            assert_no_room_for_a_matrix(daemon, "65536x1024")
            long_line = {"id": 1, "op": "gemm", "matrix": "w", "a": [[0.5] * 64] * 8000}
            assert wire.request(long_line).code == "overloaded"
            assert error_of(infer(daemon, "w", np.zeros((8000, 64), "f2"), binary=False))[0] == 503
        assert_recovered(daemon)


@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_what_is_just_past_a_default_limit_is_refused_without_memory_for_it(start_daemon):
    daemon = start_daemon(MATRICES, options={"http.infer": True}, http=True)
    limits = daemon.call("info")["limits"]
    rows = limits["tensor_bytes"] // (2 * len(B)) + 1
    requests = [
        ("limits.line_bytes", b'{"op":"health"}'.ljust(limits["line_bytes"] + 1) + b"\n"),
        ("limits.tensor_bytes", frame({"op": "gemm", "bytes": limits["tensor_bytes"] + 1})),
        ("limits.tensor_bytes", frame({**gemm_header((1, 0), None, rows, 64), "matrix": "w"})),
        ("limits.region_bytes", frame({"op": "alloc", "size": limits["region_bytes"] + 1})),
    ]
    with bystander(daemon, "w", 64), address_space_capped(daemon, 4 * MIB):
        for limit, request in requests:
            with daemon.connect() as wire:
                wire.send_raw(request)
                reply = wire.receive()
                assert reply.code == "too_large" and limit in reply.message
        unsent = {"Content-Length": 2 * limits["tensor_bytes"], JSON_LENGTH: 100}
        assert error_of(daemon.http("/v2/models/w/infer", "POST", None, unsent)) == (413, "too_large")


def test_a_mock_device_has_no_more(device):
    daemon = device.start(MATRICES)
    with bystander(daemon, "w", 64):
        device.cause("no_memory")
        assert_no_room_for_requests(daemon)
        assert_no_room_for_a_matrix(daemon, "64x64")
        with daemon.connect() as wire:
            put = {"op": "put", "matrix": "slot", "shape": [64, 64], "dtype": "f16"}
            assert wire.request(put, B[:64].tobytes()).code == "overloaded"
        device.mend("no_memory")
        assert_recovered(daemon)


@pytest.fixture(scope="module")
def generous_daemon(start_shared_daemon):
    """Its limits allow more than any GPU holds."""
    options = {"limits.memory_bytes": 4 << 40, "limits.region_bytes": 4 << 40, "http.infer": True}
    return start_shared_daemon({**MATRICES, "identity": np.eye(256, dtype="f2")}, options=options, http=True)


@pytest.mark.cuda_only
def test_a_new_device_region_holds_zeros(generous_daemon):
    ones = np.ones((4096, 256), "f2")
    before = holdings(generous_daemon)
    for _ in range(4):
        with generous_daemon.connect() as wire:
            place = wire.call("alloc", size=ones.nbytes, memory="device")["region"], 0
            read = {**gemm_header(place, None, *ones.shape), "matrix": "identity"}
            write = {**gemm_header(None, place, *ones.shape), "matrix": "identity"}
            assert not wire.request(read).array.any()
            wire.request(write, ones.tobytes()).check()
            assert (wire.request(read).array == 1).all()
        wait_for_holdings(generous_daemon, {**before, "memory_bytes": float("inf")})


@pytest.mark.cuda_only
def test_the_gpu_has_no_more(generous_daemon):
    with bystander(generous_daemon, "w", 64), generous_daemon.connect() as wire:
        before = wire.call("stats")
        reply = wire.request({"op": "alloc", "size": 1 << 40, "memory": "device"})
        assert reply.code == "overloaded" and "GPU" in reply.message
        assert_no_room_for_a_matrix(generous_daemon, f"{1 << 29}x1024")
        after = wire.call("stats")
        assert all(after[key] == before[key] for key in ("device_memory_bytes", "region_bytes"))
        assert wire.call("alloc", size=64 * MIB, memory="device")["ok"]
        assert_recovered(generous_daemon)
