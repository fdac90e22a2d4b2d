"""The project's own clients, when a payload is refused before they have sent it."""

import asyncio
import contextlib
import select
import socket
import threading
import time

import numpy as np
import pytest

from harness import BUILD, MATMULCTL, assert_same_bits, random_rows, run
from harness.bystander import exhausted
from harness.machine import PATIENCE_S
from harness.package import import_package

MIB = 1 << 20
A = random_rows(1, 24)
LARGE = np.tile(A, (4 * MIB // A.nbytes, 1))
OPTIONS = {"limits.memory_bytes": 16 * MIB, "limits.region_bytes": 16 * MIB}


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    daemon = start_shared_daemon({"w": "random:40x24"}, options={**OPTIONS, "limits.stall_ms": 600_000})
    with exhausted(daemon):
        yield daemon


class Valve:
    """Stands before the daemon, and lets only 2 MiB of each connection through until it is opened."""

    def __init__(self, daemon):
        self.path = daemon.folder / "valve"
        self.opened, self.ended = threading.Event(), threading.Event()
        self.connections = 0
        self._daemon, self._closed = daemon, False
        self._listener = socket.create_server(str(self.path), family=socket.AF_UNIX)
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def close(self):
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._listener.close()
        self.path.unlink()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._threads.append(threading.Thread(target=self._relay, args=[self._listener.accept()[0]]))
                self.connections += 1
                self._threads[-1].start()

    def _relay(self, client):
        passed_bytes = 0
        with client, self._daemon.connect() as wire, contextlib.suppress(OSError):
            other = {client: wire.socket, wire.socket: client}
            while not self._closed:
                sources = [wire.socket, *([client] if passed_bytes < 2 * MIB or self.opened.is_set() else [])]
                for source in select.select(sources, [], [], 0.01)[0]:
                    if not (data := source.recv(1 << 16)):
                        self.ended.set()
                        return
                    passed_bytes += len(data)
                    other[source].sendall(data)


@pytest.fixture
def valve(daemon):
    with contextlib.closing(Valve(daemon)) as valve:
        yield valve


def test_matmulctl_reports_the_refusal(valve, tmp_path):
    np.save(tmp_path / "a.npy", LARGE)
    result = run(MATMULCTL, "gemm", tmp_path / "a.npy", "-o", tmp_path / "c.npy", "--socket", valve.path)
    assert result.returncode == 1
    assert "limits.memory_bytes" in result.stderr


def test_the_library_goes_on_with_and_without_early_refusals(daemon):
    case = "a_refused_payload_leaves_the_pipeline_in_step"
    result = run(BUILD / "tests" / "client_cases", "payload", case, env={"MATMULD_SOCKET": daemon.socket})
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.plain_build
@pytest.mark.parametrize("stalls", [False, True])
def test_python_raises_at_once_and_goes_on(start_daemon, stalls):
    matmuld = import_package()
    options = {**OPTIONS, "limits.stall_ms": 1000 if stalls else 600_000}
    daemon = start_daemon({"w": "random:40x24"}, options=options)
    with (
        exhausted(daemon),
        contextlib.closing(Valve(daemon)) as valve,
        matmuld.connect(valve.path, transport="payload", timeout=PATIENCE_S / 2, reconnect=0) as client,
    ):
        with pytest.raises(matmuld.Error) as refusal:
            client.gemm(LARGE)
        assert (refusal.value.code, refusal.value.retry) == ("overloaded", True)
        if stalls:
            assert valve.ended.wait(PATIENCE_S)
        valve.opened.set()
        assert_same_bits(client.gemm(A), daemon.gemm(A))
        assert valve.connections == 1 + stalls


@pytest.mark.plain_build
def test_asyncio_raises_at_once_and_the_next_product_follows(daemon, valve):
    matmuld = import_package()

    async def multiply():
        async with await matmuld.connect_async(
            valve.path, transport="payload", timeout=PATIENCE_S / 2
        ) as client:
            large, small = asyncio.create_task(client.gemm(LARGE)), asyncio.create_task(client.gemm(A))
            with pytest.raises(matmuld.Error) as refusal:
                await large
            assert refusal.value.code == "overloaded"
            valve.opened.set()
            return await small

    assert_same_bits(asyncio.run(multiply()), daemon.gemm(A))


@pytest.mark.plain_build
def test_python_keeps_its_shared_arrays_through_a_refusal_and_a_pause(start_daemon):
    matmuld = import_package()
    daemon = start_daemon({"w": "random:40x24"}, options={**OPTIONS, "limits.stall_ms": 500})
    with matmuld.connect(daemon.socket) as client:
        a, out = client.empty(LARGE.shape), client.empty((len(LARGE) // 8, 40))
        a[:] = LARGE
        client.gemm(a[: len(out)], out=out)
        out[:] = 0
        with exhausted(daemon):
            with pytest.raises(matmuld.Error) as refusal:
                client.gemm(LARGE)
            assert refusal.value.code == "overloaded"
            time.sleep(1)
            assert "stalled" not in daemon.log
            assert_same_bits(client.gemm(a[: len(out)], out=out)[-1:], daemon.gemm(A))
