"""Small allocations fail at random. A request may be refused or lose its connection, but is never wrong."""

import collections
import contextlib
import http.client
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import BUILD, assert_same_bits, random_rows
from harness.bystander import holdings, wait_for_holdings
from harness.kserve import error_of, infer, result_of

STOCK = random_rows(97, 64)  # rows fill a chunk exactly, so that reads end where chunks do


def over_http(daemon, rows):
    response = infer(daemon, "w", rows)
    return result_of(response) if response.status == 200 else error_of(response)[1]


def on_socket(daemon, rows):
    with daemon.connect() as wire:
        wire.send_gemm(rows)
        reply = wire.receive()
        return reply.code or reply.array


@pytest.mark.cpu_only
@pytest.mark.plain_build
@pytest.mark.parametrize("multiply", [over_http, on_socket])
def test_every_result_is_right_and_everything_comes_back(start_daemon, tmp_path, multiply):
    switch = tmp_path / "failing"
    env = {"LD_PRELOAD": BUILD / "tests" / "failing_allocations.so", "FAILING_ALLOCATIONS": switch}
    daemon = start_daemon({"w": "random:16x64"}, options={"http.infer": True}, http=True, env=env)
    before = holdings(daemon)
    expected = daemon.gemm(STOCK)

    def call(seed):
        picks = np.random.default_rng(seed).integers(len(STOCK), size=40_000 if seed % 2 else 3)
        with contextlib.suppress(ConnectionError, EOFError, http.client.HTTPException):
            if isinstance(result := multiply(daemon, STOCK[picks]), str):
                return result
            assert_same_bits(result, expected[picks])
            return "right"
        return "closed"

    switch.touch()
    with ThreadPoolExecutor(6) as threads:
        outcomes = collections.Counter(threads.map(call, range(400)))
    switch.unlink()
    assert set(outcomes) <= {"right", "overloaded", "closed"}
    assert 40 < outcomes["right"] < 400
    assert call(1) == "right"
    wait_for_holdings(daemon, before)
