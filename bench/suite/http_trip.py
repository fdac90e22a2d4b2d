"""One row over HTTP, beside a request that does nothing, which shows what HTTP itself costs."""

from collections.abc import Iterator

import numpy as np

from suite.daemon import free_port
from suite.figures import Figure
from suite.overload import http_request
from suite.programs import built
from suite.session import Session


def http_trip(session: Session) -> Iterator[Figure]:
    row = np.random.default_rng(0).standard_normal((1, session.scale.reference[1])).astype("f2")
    requests = {
        "HTTP M=1 p50": http_request(list(row.shape), row.tobytes()),
        "HTTP with no product p50": b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n",
    }
    session.stop()
    port = free_port()
    daemon = session.new_daemon(
        session.reference, http={"listen": f"127.0.0.1:{port}", "infer": True, "open_to_local_users": True}
    )
    try:
        daemon.wait_ready()
        for name, request in requests.items():
            (path := daemon.folder / "request").write_bytes(request)
            run = session.run([built("flood"), port, path, 1, session.seconds(0.1), session.seconds(0.3)])
            yield Figure(name, run["successes"]["p50_us"], "us")
    finally:
        daemon.stop()
