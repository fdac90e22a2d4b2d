"""How soon /health answers while the daemon starts, and while payloads keep its loop busy."""

import contextlib
import http.client
import time
from collections.abc import Iterator

from suite.daemon import free_port
from suite.figures import Figure, at_most
from suite.programs import output_of, started
from suite.scale import shape_text
from suite.session import Session

HEALTH_MS = 50


def ask(port: int) -> tuple[int, float]:
    """The status, and the milliseconds that it took on a new connection."""
    time.sleep(0.002)
    began = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status, (time.monotonic() - began) * 1e3


def health(session: Session) -> Iterator[Figure]:
    session.stop()
    port = free_port()
    matrices = session.reference | {"tall": {"random": shape_text(session.scale.vocabulary)}}
    daemon = session.new_daemon(matrices, http={"listen": f"127.0.0.1:{port}"})
    try:
        status, starting = 0, []
        while status != 200:
            with contextlib.suppress(ConnectionRefusedError):
                status, ms = ask(port)
                starting.append(ms)
        yield Figure("/health while starting: max", max(starting), "ms", target=at_most(HEALTH_MS))

        load = {"transport": "payload", "clients": session.scale.clients, "heights": 969}
        with started(*session.bench_command(session.seconds(1.5), daemon, **load)) as process:
            loaded = [ask(port)[1]]
            while process.poll() is None:
                loaded.append(ask(port)[1])
            output_of(process)
        yield Figure("/health beside large payloads: max", max(loaded), "ms", target=at_most(HEALTH_MS))
    finally:
        daemon.stop()
