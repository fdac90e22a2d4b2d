"""/metrics and the shipped alert rules, judged by Prometheus's own programs."""

import json
import os
import re
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from harness import ROOT, free_port, need, random_rows, run, wait_until
from harness.kserve import infer, read_metrics

B = random_rows(33, 17)
ODD_NAME = 'é "x\\'
ALERTS = ROOT / "config" / "alerts.yml"


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    daemon = start_shared_daemon({"w": B}, options={"http.infer": True}, http=True)
    daemon.write_config({"w": B, ODD_NAME: {"random": "8x8"}})
    daemon.call("reload")
    return daemon


def test_every_transport_is_counted_by_matrix_and_code(daemon):
    before = read_metrics(daemon)
    with daemon.connect() as wire:
        wire.gemm(random_rows(3, 17), matrix="w")
        assert infer(daemon, "w", random_rows(5, 17)).status == 200
        assert infer(daemon, "w", random_rows(5, 16)).status == 400
        wire.send_gemm(random_rows(1, 17), matrix="absent")
        wire.receive()
        after = read_metrics(daemon)
    expected = {
        'matmuld_requests_total{matrix="w"}': 2,
        'matmuld_rows_total{matrix="w"}': 8,
        'matmuld_errors_total{matrix="w",code="shape_mismatch"}': 1,
        'matmuld_errors_total{matrix="",code="unknown_matrix"}': 1,
        'matmuld_batch_rows_bucket{le="2"}': 0,
        'matmuld_batch_rows_bucket{le="4"}': 1,
        'matmuld_batch_rows_bucket{le="8"}': 2,
        "matmuld_batch_rows_sum": 8,
        "matmuld_queue_seconds_count": 2,
        "matmuld_device_seconds_count": 2,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert 'matmuld_device_seconds_bucket{le="1e-06"}' in after
    assert after['matmuld_connections{transport="socket"}'] >= 1
    assert after["matmuld_device_memory_bytes"] >= B.nbytes
    assert after["matmuld_host_memory_bytes"] > 0
    assert after["matmuld_queued_rows"] == 0


def test_a_failed_reload_shows_until_one_succeeds(daemon):
    good = daemon.config_path.read_text()
    daemon.config_path.write_text("{")
    daemon.signal(signal.SIGHUP)
    wait_until(lambda: read_metrics(daemon)["matmuld_last_reload_failed"] == 1)
    daemon.config_path.write_text(good)
    daemon.call("reload")
    assert read_metrics(daemon)["matmuld_last_reload_failed"] == 0


def test_promtool_finds_no_fault(daemon):
    result = run(need("promtool"), "check", "metrics", input=daemon.http("/metrics").body.decode())
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_alerts_and_docs_name_the_real_metrics(daemon):
    families = set(re.findall(r"# TYPE (\w+)", daemon.http("/metrics").body.decode()))
    pattern = r"\b((?:matmuld|process)_\w+?)(?:_bucket)?\b"
    assert set(re.findall(pattern, ALERTS.read_text())) <= families
    assert set(re.findall(pattern, (ROOT / "docs" / "operations.md").read_text())) == families


# For each alert: the value of its series, minute by minute, when all is well and when it is not.
OWN = 'job="matmuld",instance="a"'
ALERT_CASES = {
    "MatmuldDown": [(f"up{{{OWN}}}", "1x30", "0x30")],
    "MatmuldNotReady": [(f"matmuld_ready{{{OWN}}}", "1x27 0x3", "0x30")],
    "MatmuldRestarting": [(f"process_start_time_seconds{{{OWN}}}", "5x25 9x5", "0+60x30")],
    "MatmuldUnchecked": [(f"matmuld_checked_product_age_seconds{{{OWN}}}", "2x30", "0+60x30")],
    "MatmuldShedding": [
        (f'matmuld_errors_total{{{OWN},matrix="w",code="overloaded"}}', "7x30", "0+1x30"),
        (f'matmuld_errors_total{{{OWN},matrix="w",code="bad_request"}}', "0+1x30", "0x30"),
    ],
    "MatmuldQueueSlow": [
        (f'matmuld_queue_seconds_bucket{{{OWN},le="0.001024"}}', "0+100x30", "0+90x30"),
        (f'matmuld_queue_seconds_bucket{{{OWN},le="1.048576"}}', "0+100x30", "0+100x30"),
        (f'matmuld_queue_seconds_bucket{{{OWN},le="+Inf"}}', "0+100x30", "0+100x30"),
    ],
    "MatmuldMemoryNearLimit": [
        (f"matmuld_host_memory_bytes{{{OWN}}}", "89x30", "91x30"),
        (f"matmuld_host_memory_limit_bytes{{{OWN}}}", "100x30", "100x30"),
    ],
    "MatmuldReloadFailed": [(f"matmuld_last_reload_failed{{{OWN}}}", "1x20 0x10", "1x30")],
    "MatmuldTableRefusesWrites": [(f"matmuld_table_failed_writes_total{{{OWN}}}", "7x30", "0+1x30")],
    "MatmuldReplicasDiffer": [
        (f'matmuld_matrix_info{{{OWN},matrix="w",version="1"}}', "1x30", "1x30"),
        ('matmuld_matrix_info{job="matmuld",instance="b",matrix="w",version="1"}', "1x30", "_x30"),
        ('matmuld_matrix_info{job="matmuld",instance="b",matrix="w",version="2"}', "_x30", "1x30"),
    ],
}


@pytest.mark.plain_build
def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    assert set(ALERT_CASES) == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": ill if firing else well} for name, well, ill in series
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "30m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if firing else [],
                }
            ],
        }
        for alert, series in ALERT_CASES.items()
        for firing in (False, True)
    ]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    result = run(need("promtool"), "test", "rules", tmp_path / "tests.yml")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.plain_build
@pytest.mark.cpu_only
def test_prometheus_scrapes_it(daemon, tmp_path):
    job = {"job_name": "matmuld", "static_configs": [{"targets": [f"127.0.0.1:{daemon.http_port}"]}]}
    config = {"global": {"scrape_interval": "200ms"}, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scraped_names():
        time.sleep(0.1)
        try:
            with opener.open(f"http://{address}/api/v1/query?query=matmuld_matrix_info") as response:
                return {sample["metric"]["matrix"] for sample in json.load(response)["data"]["result"]}
        except OSError:
            return None

    with subprocess.Popen([need("prometheus"), *flags, "--log.level=error"], cwd=tmp_path) as prometheus:
        try:
            assert wait_until(scraped_names, "a scrape") == {"w", ODD_NAME}
        finally:
            prometheus.kill()


@pytest.mark.plain_build
def test_an_idle_daemon_uses_under_a_hundredth_of_a_core(daemon):
    def used_s():
        fields = Path(f"/proc/{daemon.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def is_idle_for_a_second():
        before = used_s()
        time.sleep(1)
        return used_s() - before < 0.01

    wait_until(is_idle_for_a_second, "a second with under 10 ms of work", timeout_s=5)
