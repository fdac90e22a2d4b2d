"""A device that fails or hangs: readiness drops, every waiting request is told, and the daemon exits 70."""

import json
import signal
import time

import numpy as np
import pytest

from harness import assert_right, random_rows, reference, wait_until
from harness.kserve import connect, error_of, infer_bytes, receive

pytest_plugins = ["harness.mock_device"]

B = random_rows(33, 17)
A = random_rows(3, 17)
EXIT_S = 5


def assert_fails_openly(daemon, wire, requests, reason):
    assert [wire.receive().code for _ in range(requests)] == ["device_failed"] * requests
    noticed = time.monotonic()
    health = daemon.http("/health")
    page = json.loads(health.body)
    assert (health.status, page["status"]) == (503, "failed")
    assert reason in page["reason"]
    assert daemon.wait() == 70
    assert time.monotonic() - noticed < EXIT_S
    assert reason in daemon.log
    assert not daemon.socket.exists()


@pytest.mark.parametrize(
    ("fault", "reason"), [("illegal_access", "illegal"), ("endless_kernel", "hung"), ("stuck_driver", "hung")]
)
def test_waiting_requests_are_told(device, fault, reason):
    daemon = device.start({"w": B}, options={"health.hang_ms": 700} if reason == "hung" else {})
    device.cause("stuck_upload")  # so that the loader thread cannot be joined either
    daemon.write_config({"w": B, "second": B})
    daemon.signal(signal.SIGHUP)
    device.wait_met("stuck_upload")

    device.cause(fault)
    with daemon.connect() as wire, connect(daemon.http_port) as web:
        web.sendall(infer_bytes("w", A))
        for _ in range(5):
            wire.send_gemm(A)
        assert error_of(receive(web)) == (503, "device_failed")
        assert_fails_openly(daemon, wire, 5, reason)


def test_a_hung_upload_is_noticed(device):
    device.cause("stuck_upload")
    daemon = device.start({"w": B}, options={"health.hang_ms": 400}, wait=False)
    assert daemon.wait() == 70
    assert "an upload" in daemon.log


def test_a_hung_allocation_is_noticed(device):
    daemon = device.start({"w": B}, options={"health.hang_ms": 400})
    device.cause("stuck_pinning")
    assert (daemon.connect().request({"op": "alloc", "size": 4096}).code, daemon.wait()) == (
        "device_failed",
        70,
    )
    assert "an allocation" in daemon.log


def test_an_idle_daemon_notices_wrong_arithmetic(device):
    daemon = device.start({"w": B}, options={"health.probe_ms": 20})
    device.cause("wrong_result")
    assert daemon.wait() == 70
    assert "the checked product is wrong" in daemon.log


def test_the_watchdog_is_fed_only_while_the_engine_turns(device):
    options = {"health.probe_ms": 10, "health.hang_ms": 600_000}
    daemon = device.start({"w": B}, options=options, env={"WATCHDOG_USEC": 80_000})

    def feedings_in(seconds):
        before = device.notices.count("WATCHDOG=1")
        time.sleep(seconds)
        return device.notices.count("WATCHDOG=1") - before

    wait_until(lambda: feedings_in(0.05) > 0, "the watchdog to be fed")
    device.cause("stuck_driver")
    device.wait_met("stuck_driver")
    wait_until(lambda: feedings_in(0.2) == 0, "the feeding to stop", timeout_s=10)
    assert daemon.status() == "ready"
    device.mend("stuck_driver")
    wait_until(lambda: feedings_in(0.05) > 0, "the feeding to go on")


def test_a_paused_process_does_not_blame_the_device(device):
    daemon = device.start({"w": B}, options={"health.hang_ms": 900, "spin_us": -1})
    daemon.signal(signal.SIGSTOP)
    time.sleep(1)
    daemon.signal(signal.SIGCONT)
    assert_right(daemon.gemm(A), reference(A, B))
    assert daemon.status() == "ready"


# The identity, unless the accumulator is 12345.
TRAPPED_EPILOGUE = """
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
target triple = "nvptx64-nvidia-cuda"

define float @matmuld_epilogue(float %x, i32 %n, float* %v) {
entry:
  %marked = fcmp oeq float %x, 12345.0
  br i1 %marked, label %trap, label %done
trap:
TRAP
done:
  ret float %x
}

!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""

ILLEGAL_LOAD = """
  %loaded = call float asm sideeffect "ld.global.f32 $0, [$1];", "=f,l"(i64 16)
  ret float %loaded
"""

STRAY_STORE = """
  call void asm sideeffect "st.global.u32 [$0], $1;", "l,r"(i64 16, i32 %n)
  br label %done
"""

TEN_SECONDS = """
  %start = call i64 asm sideeffect "mov.u64 $0, %globaltimer;", "=l"()
  br label %wait
wait:
  %now = call i64 asm sideeffect "mov.u64 $0, %globaltimer;", "=l"()
  %passed = sub i64 %now, %start
  %over = icmp ugt i64 %passed, 10000000000
  br i1 %over, label %done, label %wait
"""


TRAPPED_B = np.eye(16, dtype=np.float16)
TRAPPED_B[0, 1] = 1
MARKED_A = random_rows(1, 16)
MARKED_A[0, :2] = 12288, 57  # one value alone is marked, so that one thread waits once


def start_trapped(start_daemon, tmp_path, trap, resident):
    """A daemon that has served enough good rows for the resident kernel to be running, if it may."""
    (tmp_path / "trap.ll").write_text(TRAPPED_EPILOGUE.replace("TRAP", trap))
    matrices = {"w": {"weights": TRAPPED_B, "epilogue_ir": tmp_path / "trap.ll"}}
    options = {"health.hang_ms": 2000, "spin_us": -1, "engine.resident": resident}
    daemon = start_daemon(matrices, options=options, http=True)
    a = random_rows(1, 16)
    for _ in range(10):
        assert_right(daemon.gemm(a), reference(a, TRAPPED_B))
    return daemon


@pytest.mark.cuda_only
@pytest.mark.parametrize("resident", [False, True], ids=["launched", "resident"])
@pytest.mark.parametrize(
    ("trap", "reason"), [(ILLEGAL_LOAD, "illegal"), (TEN_SECONDS, "hung")], ids=["illegal", "overlong"]
)
def test_a_real_kernel_fault(start_daemon, tmp_path, trap, reason, resident):
    daemon = start_trapped(start_daemon, tmp_path, trap, resident)
    with daemon.connect() as wire:
        wire.send_gemm(MARKED_A)
        assert_fails_openly(daemon, wire, 1, reason)


@pytest.mark.cuda_only
@pytest.mark.parametrize("resident", [False, True], ids=["launched", "resident"])
def test_a_real_stray_store(start_daemon, tmp_path, resident):
    """Nothing waits for a store, so results may get out before the GPU stops. They must be right."""
    daemon = start_trapped(start_daemon, tmp_path, STRAY_STORE, resident)
    with daemon.connect() as wire:
        for _ in range(100):
            wire.send_gemm(MARKED_A)
            reply = wire.receive()
            if reply.code is not None:
                break
            assert_right(np.frombuffer(reply.payload, np.float16)[None], reference(MARKED_A, TRAPPED_B))
        assert reply.code == "device_failed"
        assert_fails_openly(daemon, wire, 0, "illegal")
