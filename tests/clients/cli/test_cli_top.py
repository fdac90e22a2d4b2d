"""matmulctl top."""

import json
import subprocess

import pytest

from harness import MATMULCTL, random_rows, run

pytestmark = pytest.mark.cpu_only


def test_top_reports_each_interval_by_name(start_daemon):
    daemon = start_daemon({"busy": random_rows(512, 1024), "a\u0085idle": random_rows(8, 4, "f32")})
    a = random_rows(3, 1024)
    daemon.gemm(a, matrix="busy")
    command = [MATMULCTL, "top", "--socket", daemon.socket, "--interval", "0.05", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as top:
        reports = (json.loads(line)["by_name"] for line in top.stdout)
        assert [(row["name"], row["rows_per_s"], row["mean_us"], row["bytes"]) for row in next(reports)] == [
            ("a\u0085idle", 0, None, 128),
            ("busy", 0, None, 1 << 20),
        ]
        daemon.gemm(a, matrix="busy")
        busy = next(rows[0] for rows in reports if rows[0]["name"] == "busy")
        top.terminate()
    assert 0 < busy["requests_per_s"] <= 20
    assert busy["rows_per_s"] == pytest.approx(3 * busy["requests_per_s"])
    assert 0 <= busy["mean_wait_us"] < busy["mean_us"]
    assert (busy["kind"], busy["errors_per_s"], busy["queued_rows"]) == ("matrix", 0, 0)

    lines = run(MATMULCTL, "top", "--socket", daemon.socket, "--interval", 0.01, "--count", 1).stdout.split(
        "\n"
    )
    assert lines[1].split()[-3:] == ["MIB", "KIND", "NAME"]
    assert lines[2].endswith("matrix a\\x85idle")
    assert lines[3].split() == ["0", "0", "0.0", "-", "-", "-", "0", "1.0", "matrix", "busy"]


def test_top_shows_a_table(start_daemon):
    daemon = start_daemon()
    daemon.call("create_table", table="items", dim=2)
    daemon.call("upsert", table="items", ids=[1], vectors=[[1, 2]])
    result = run(MATMULCTL, "top", "--socket", daemon.socket, "--interval", 0.01, "--count", 1, "--json")
    (row,) = json.loads(result.stdout)["by_name"]
    assert (row["name"], row["kind"]) == ("items", "table")
    assert row["bytes"] == daemon.call("tables")["tables"][0]["device_bytes"] > 0
