"""The shipped HAProxy config, under a real HAProxy."""

import contextlib
import http.client
import http.server
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT, assert_same_bits, free_port, need, random_rows, wait_until
from harness.kserve import connect, infer_body, result_of

B = random_rows(2048, 256)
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


@contextlib.contextmanager
def balancing(*backend_ports):
    """Gives the balancer's port."""
    haproxy, port = need("haproxy"), free_port()
    ports = zip(("MATMULD_FRONT", "MATMULD_GPU0", "MATMULD_GPU1"), (port, *backend_ports), strict=True)
    env = {**os.environ, **{name: f"127.0.0.1:{number}" for name, number in ports}}
    with subprocess.Popen([haproxy, "-db", "-f", ROOT / "config" / "haproxy.cfg"], env=env) as balancer:
        try:
            wait_until(lambda: is_listening(port), "HAProxy to listen")
            yield port
        finally:
            balancer.kill()


@pytest.mark.plain_build
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
def test_losing_one_of_two_daemons_fails_no_request(start_daemon, how):
    need("haproxy")
    stop = threading.Event()
    lost, kept = (start_daemon({"w": B}, options={"http.infer": True, "spin_us": 0}, http=True) for _ in "ab")
    inputs = [random_rows(rows, B.shape[1]) for rows in HEIGHTS]
    with balancing(lost.http_port, kept.http_port) as port, ThreadPoolExecutor(len(inputs)) as pool:
        try:
            callers = [pool.submit(keep_asking, port, a, kept.gemm(a), stop) for a in inputs]
            wait_for_work(lost, callers)
            lost.signal(how)
            assert lost.wait() == (0 if how == signal.SIGTERM else -how)
            wait_for_work(kept, callers)
        finally:
            stop.set()
        assert all(caller.result() > 0 for caller in callers)


class Faltering(http.server.BaseHTTPRequestHandler):
    """Echoes a request ten times over, but first breaks off once at each of the server's `cuts`."""

    def do_GET(self):
        self.reply(b"ready", None)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(10 * body, self.server.cuts.pop() if self.server.cuts else None)

    def reply(self, body, cut):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:cut])


@pytest.mark.plain_build
def test_a_reply_that_breaks_off_is_asked_for_again():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Faltering) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with balancing(server.server_port, server.server_port) as port:
                cases = [(100_000, [0, 70_000]), (100_000, [999_999]), (10, [5]), (1_200_000, [])]
                for size, cuts in cases:
                    server.cuts = cuts
                    with contextlib.closing(
                        http.client.HTTPConnection("127.0.0.1", port, timeout=60)
                    ) as client:
                        client.request("POST", "/", body := os.urandom(size))
                        assert client.getresponse().read() == 10 * body
                    assert not server.cuts
        finally:
            server.shutdown()
