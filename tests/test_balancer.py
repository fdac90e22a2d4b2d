"""The shipped HAProxy config, under a real HAProxy."""

import http.client
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT, assert_same_bits, free_port, need, random_rows, wait_until
from harness.kserve import connect, infer_body, result_of

B = random_rows(64, 2048)
HEIGHTS = (1, 2, 17, 200)


def is_listening(port):
    try:
        connect(port).close()
    except OSError:
        return False
    return True


def keep_asking(port, a, expected, stop):
    """Returns how many requests it made. It never retries, so any failure ends it."""
    connection, count = http.client.HTTPConnection("127.0.0.1", port, timeout=60), 0
    body, headers = infer_body(a)
    try:
        while not stop.is_set():
            connection.request("POST", "/v2/models/w/infer", body, headers)
            response = connection.getresponse()
            response.body = response.read()
            assert_same_bits(result_of(response), expected)
            count += 1
    finally:
        connection.close()
    return count


def wait_for_work(daemon, callers):
    wanted = daemon.call("stats")["requests"] + 40
    wait_until(lambda: any(c.done() for c in callers) or daemon.call("stats")["requests"] >= wanted)


@pytest.mark.plain_build
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
def test_losing_one_of_two_daemons_fails_no_request(start_daemon, how):
    haproxy, port, stop = need("haproxy"), free_port(), threading.Event()
    lost, kept = (start_daemon({"w": B}, options={"http.infer": True, "spin_us": 0}, http=True) for _ in "ab")
    ports = {"MATMULD_FRONT": port, "MATMULD_GPU0": lost.http_port, "MATMULD_GPU1": kept.http_port}
    env = {**os.environ, **{name: f"127.0.0.1:{number}" for name, number in ports.items()}}
    inputs = [random_rows(rows, 2048) for rows in HEIGHTS]
    with (
        subprocess.Popen([haproxy, "-db", "-f", ROOT / "config" / "haproxy.cfg"], env=env) as balancer,
        ThreadPoolExecutor(len(inputs)) as pool,
    ):
        try:
            wait_until(lambda: is_listening(port), "HAProxy to listen")
            callers = [pool.submit(keep_asking, port, a, kept.gemm(a), stop) for a in inputs]
            wait_for_work(lost, callers)
            lost.signal(how)
            assert lost.wait() == (0 if how == signal.SIGTERM else -how)
            wait_for_work(kept, callers)
            stop.set()
            assert all(caller.result() > 0 for caller in callers)
        finally:
            stop.set()
            balancer.kill()
