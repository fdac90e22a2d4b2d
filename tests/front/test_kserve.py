"""KServe v2: Triton's own clients, the guards, and bodies that are wrong."""

import asyncio
import json
import re
import sys
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from harness import MATMULD, assert_right, assert_same_bits, random_rows, reference, run
from harness.docs import doc_block
from harness.kserve import JSON_LENGTH, error_of, infer, infer_body, result_of

B = random_rows(33, 17)
WIDE = random_rows(700, 300, "bf16")
A = random_rows(3, 17)
TOKEN = "s3cret-token"


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    matrices = {"w": {"weights": B, "label": "v7"}, "wide": WIDE, "né w": B}
    return start_shared_daemon(matrices, options={"http.infer": True}, http=True)


@pytest.fixture(scope="module")
def triton():
    return pytest.importorskip("tritonclient.http", reason="tritonclient[http] is not installed")


@pytest.fixture
def client(triton, daemon):
    with triton.InferenceServerClient(f"127.0.0.1:{daemon.http_port}") as client:
        yield client


def triton_input(triton, a, datatype="FP16", binary=True):
    tensor = triton.InferInput("A", list(a.shape), datatype)
    tensor.set_data_from_numpy(a, binary_data=binary)
    return [tensor]


def test_tritonclient_finds_the_models(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("w", "1")
    assert client.is_model_ready("né w")
    assert not client.is_model_ready("w", "2")
    assert not client.is_model_ready("absent")
    assert "statistics" in client.get_server_metadata()["extensions"]
    assert [model["name"] for model in client.get_model_repository_index()] == ["né w", "w", "wide"]
    metadata = client.get_model_metadata("wide")
    assert metadata["inputs"] == [{"name": "A", "datatype": "BF16", "shape": [-1, 300]}]
    assert metadata["outputs"] == [{"name": "C", "datatype": "BF16", "shape": [-1, 700]}]
    config = client.get_model_config("w", "1")
    assert config["input"] == [{"name": "A", "data_type": "TYPE_FP16", "dims": [17]}]
    assert config["parameters"]["label"] == {"string_value": "v7"}


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("datatype", ["FP16", "FP32"])
def test_tritonclient_gets_the_sockets_bits(triton, client, daemon, datatype, binary):
    a = A.astype("f2" if datatype == "FP16" else "f4")
    inputs = triton_input(triton, a, datatype, binary)
    outputs = [triton.InferRequestedOutput("C", binary_data=binary)]
    result = client.infer("w", inputs, outputs=outputs, request_id='a "b"', timeout=60_000_000, priority=1)
    assert_right(result.as_numpy("C"), reference(A, B))
    assert_same_bits(result.as_numpy("C"), daemon.gemm(a, matrix="w"))
    assert result.get_response()["id"] == 'a "b"'
    assert result.get_response()["parameters"]["label"] == "v7"


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("k", [4, 1000])
def test_tritonclient_classifies(triton, client, daemon, binary, k):
    a = random_rows(40, 17)
    outputs = [triton.InferRequestedOutput("C", binary_data=binary, class_count=k)]
    classes = client.infer("w", triton_input(triton, a), outputs=outputs).as_numpy("C")
    pairs = np.array([[(x.decode() if binary else x).split(":") for x in row] for row in classes])
    scores = daemon.gemm(a, matrix="w", out_dtype="f32")
    order = np.argsort(-scores, kind="stable")[:, :k]
    assert np.array_equal(pairs[..., 1].astype(int), order)
    assert_same_bits(pairs[..., 0].astype("f4"), np.take_along_axis(scores, order, 1))


def test_tritonclient_reads_statistics_and_errors(triton, client):
    (before,) = client.get_inference_statistics("w")["model_stats"]
    client.infer("w", triton_input(triton, A))
    with pytest.raises(triton.InferenceServerException, match="K=17"):
        client.infer("w", triton_input(triton, random_rows(1, 16)))
    after = client.get_inference_statistics()["model_stats"][1]
    assert after["inference_count"] - before["inference_count"] == 3
    for key in ("success", "fail"):
        assert after["inference_stats"][key]["count"] - before["inference_stats"][key]["count"] == 1


@pytest.mark.plain_build
def test_perf_analyzer_measures_it(daemon, tmp_path):
    home = Path(sys.prefix) / "perf_analyzer"
    if not (home / "bin" / "perf_analyzer").exists():
        pytest.skip("perf_analyzer is not installed; see tests/requirements-perf-analyzer.txt")
    flags = ["-m", "w", "-u", f"127.0.0.1:{daemon.http_port}", "-b", 4, "--concurrency-range", 2]
    # Not --request-count, which waits for ever if a reply comes before it has begun to count.
    flags += ["--measurement-mode", "count_windows", "--measurement-request-count", 40]
    flags += ["--stability-percentage", 1_000_000]
    env = {"LD_LIBRARY_PATH": home / "nvidia/cuda_runtime/lib", "no_proxy": "*"}
    result = run(home / "bin" / "perf_analyzer", *flags, env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = re.search(
        r"Client: \s+Request count: (\d+).*Server: \s+Inference count: (\d+)", result.stdout, re.S
    )
    assert counts and min(map(int, counts.groups())) >= 40, result.stdout


@pytest.mark.parametrize(("rows", "binary"), [(0, True), (0, False), (1, True), (90, False), (4000, True)])
def test_any_height_gives_the_sockets_bits(daemon, rows, binary):
    a = random_rows(rows, 300, "bf16")
    assert_same_bits(result_of(infer(daemon, "wide", a, binary=binary)), daemon.gemm(a, matrix="wide"))


def test_long_json_before_binary_data_in_a_chunked_body(daemon):
    body, headers = infer_body(A)
    pieces = [b" " * 9000, body[:50], body[50:]]
    headers[JSON_LENGTH] += 9000
    response = daemon.http(f"/v2/models/{quote('né w')}/versions/1/infer", "POST", iter(pieces), headers)
    assert_right(result_of(response), reference(A, B))


def test_nested_data_and_values_that_are_not_finite(daemon):
    tensor = {"name": "A", "shape": [2, 17], "datatype": "FP32", "data": [["NaN"] * 17, [1] * 17]}
    c = result_of(daemon.http("/v2/models/w/infer", "POST", json.dumps({"inputs": [tensor]})))
    assert np.isnan(c[0]).all()
    assert_right(c[1:], reference(np.ones((1, 17)), B))


def test_parameters_reach_the_validator(daemon):
    version = json.loads(infer(daemon, "w", A, binary=False).body)["parameters"]["version"]
    wide = result_of(infer(daemon, "w", A, out_datatype="FP32", version=version, label="v7"))
    assert_same_bits(wide, daemon.gemm(A, matrix="w", out_dtype="f32"))
    assert_same_bits(result_of(infer(daemon, "w", A, reduce="max")), wide.max(1, keepdims=True))
    assert error_of(infer(daemon, "w", A, version="0" * 16)) == (409, "version_mismatch")
    assert error_of(infer(daemon, "w", A, label="v6")) == (409, "version_mismatch")
    assert error_of(infer(daemon, "absent", A)) == (404, "unknown_matrix")


def with_input(**fields):
    tensor = {"name": "A", "shape": [1, 17], "datatype": "FP16", "data": [0] * 17, **fields}
    return {"inputs": [{key: value for key, value in tensor.items() if value is not None}]}


@pytest.mark.parametrize(
    ("request_json", "words"),
    [
        ([], "must be JSON"),
        ({}, "one tensor, named A"),
        ({**with_input(), "output": []}, 'unknown field "output"'),
        ({**with_input(), "parameters": {"time_out": 1}}, 'unknown field "time_out"'),
        ({**with_input(), "parameters": {"timeout": -1}}, "whole number"),
        ({**with_input(), "id": "x" * 257}, "up to 256 bytes"),
        ({**with_input(), "outputs": [{"name": "Y"}]}, "must be C, got Y"),
        (with_input(name="X"), "must be A, got X"),
        (with_input(shape=[17]), "one row is [1,K]"),
        (with_input(shape=[2**40, 17]), "must list"),
        (with_input(shape=[2**62, 2**62]), "limits.tensor_bytes"),
        (with_input(shape=[2, 17], data=[[0] * 17, [0] * 16]), "row 1"),
        (with_input(data=[0] * 16 + [None]), "A[0][16]"),
        (with_input(datatype="INT32"), "got INT32"),
        (with_input(datatype="BF16"), "f16 or f32 for matrix"),
        (with_input(data=None), "neither"),
        (with_input(data=None, parameters={"binary_data_size": 33}), "must be 34"),
        (with_input(data=None, parameters={"binary_data_size": 34}), JSON_LENGTH),
        (with_input(data=None, parameters={"shared_memory_region": "r"}), "shared_memory_region"),
    ],
)
def test_a_bad_body_is_explained(daemon, request_json, words):
    response = daemon.http("/v2/models/w/infer", "POST", json.dumps(request_json))
    assert response.status in (400, 413)
    assert words in json.loads(response.body)["error"]


@pytest.mark.parametrize(
    ("tail", "headers", "words"),
    [
        (A.tobytes() + b"x", {}, "at least 103 bytes follow"),
        (A.tobytes()[1:], {}, "101 bytes follow"),
        (b"", {JSON_LENGTH: 5000}, "but the body has"),
        (b"", {JSON_LENGTH: "-1"}, "must be a count"),
        (b"", {"Content-Encoding": "br"}, "Content-Encoding"),
    ],
    ids=range(5),
)
def test_bad_framing_is_explained(daemon, tail, headers, words):
    body, own = infer_body(A)
    response = daemon.http("/v2/models/w/infer", "POST", body[: own[JSON_LENGTH]] + tail, {**own, **headers})
    assert (response.status, words in json.loads(response.body)["error"]) == (400, True), response.body


def test_unknown_paths_and_methods(daemon):
    assert daemon.http("/%ff%0a").status == 404
    assert daemon.http("/v2/models/%ff").status == 404
    assert daemon.http("/v2/models/" + "w" * 300).status == 404
    assert daemon.http("/v2/models/w/infer").headers["Allow"] == "POST"
    assert daemon.http("/health", "HEAD").status == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost", "Origin": "http://localhost"}, 200),
        ({"Host": "pages.example"}, 403),
        ({"Host": "127.0.0.1.pages.example"}, 403),
        ({"Host": "pages.example", "Origin": "http://pages.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_what_a_web_page_could_send_is_refused(daemon, headers, status):
    assert infer(daemon, "w", A, headers).status == status
    assert daemon.http("/v2/models/w", headers=headers).status == status
    assert daemon.http("/v2/health/ready", headers=headers).status == 200


@pytest.mark.cpu_only
def test_infer_is_off_by_default(start_daemon):
    response = infer(start_daemon({"w": B}, http=True), "w", A)
    assert (response.status, b"http.infer" in response.body) == (403, True)


@pytest.mark.cpu_only
def test_a_token_guards_all_but_health_and_metrics(start_daemon, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b"\r\n")
    options = {"http.infer": True, "http.token_file": tmp_path / "token"}
    daemon = start_daemon({"w": B}, options=options, http=True)
    assert infer(daemon, "w", A, {"Authorization": f"bearer {TOKEN}"}).status == 200
    for wrong in ("", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", "Bearer " + "x" * 3000):
        assert error_of(infer(daemon, "w", A, {"Authorization": wrong})) == (401, "forbidden")
    assert daemon.http("/v2/models/w").headers["WWW-Authenticate"] == "Bearer"
    assert {daemon.http(path).status for path in ("/health", "/v2/health/live", "/metrics")} == {200}
    assert TOKEN[:-1] not in daemon.log


@pytest.mark.parametrize(
    ("token", "status", "words"),
    [
        (None, 78, "needs a bearer token"),
        (b"\n", 78, "one word"),
        (b"two words", 78, "one word"),
        (TOKEN.encode("utf-16-le"), 78, "UTF-8"),
        (TOKEN.encode(), 0, "the check passed"),
    ],
)
def test_infer_beyond_loopback_needs_a_token(tmp_path, token, status, words):
    flags = [
        "--backend",
        "cpu",
        "--matrix",
        "w=random:8x8",
        "--http",
        "0.0.0.0:1",
        "--set",
        "http.infer=true",
    ]
    if token is not None:
        (tmp_path / "token").write_bytes(token)
        flags += ["--set", f"http.token_file={tmp_path}/token"]
    result = run(MATMULD, *flags, "--check")
    assert (result.returncode, words in result.stderr) == (status, True), result.stderr


@pytest.mark.plain_build
@pytest.mark.cpu_only
@pytest.mark.usefixtures("triton")
def test_the_example_in_the_docs(start_daemon, capsys):
    daemon = start_daemon({"o_proj": "random:2048x4096"}, options={"http.infer": True}, http=True)
    example = doc_block("kserve.md", "python", "tritonclient")
    exec(example.replace("8642", str(daemon.http_port)), {})
    assert capsys.readouterr().out.count(":") == 15


@pytest.mark.cpu_only
def test_loopback_without_a_token_serves_products_only_if_that_was_chosen(start_daemon):
    daemon = start_daemon(
        {"w": B}, options={"http.infer": True, "http.open_to_local_users": False}, http=True
    )
    response = infer(daemon, "w", A)
    assert (response.status, b"http.open_to_local_users" in response.body) == (403, True)
    assert "http.token_file" in daemon.log


def test_a_target_may_be_a_whole_url_whose_host_counts(daemon):
    assert json.loads(daemon.http("http://localhost:1/v2/models/w").body)["name"] == "w"
    assert daemon.http("http://pages.example/v2/models/w", headers={"Host": "localhost"}).status == 403


@pytest.mark.cpu_only
def test_a_matrix_may_be_named_stats(start_daemon):
    daemon = start_daemon({"stats": B}, options={"http.infer": True}, http=True)
    assert json.loads(daemon.http("/v2/models/stats").body)["inputs"][0]["shape"] == [-1, 17]
    assert_right(result_of(infer(daemon, "stats", A)), reference(A, B))
    assert json.loads(daemon.http("/v2/models/stats/stats").body)["model_stats"][0]["inference_count"] == 3


@pytest.mark.plain_build
def test_kserves_own_client_gets_the_sockets_bits(daemon):
    kserve = pytest.importorskip("kserve")
    url = f"http://127.0.0.1:{daemon.http_port}"

    async def multiply(a, datatype, binary):
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        assert await client.is_server_ready(url) and await client.is_model_ready(url, "w")
        rows = kserve.InferInput("A", list(a.shape), datatype, parameters={"content_type": "np"})
        rows.set_data_from_numpy(a, binary_data=binary)
        request = kserve.InferRequest("w", [rows], parameters={"binary_data_output": binary})
        try:
            return (await client.infer(url, request, "w")).outputs[0].as_numpy()
        finally:
            await client.close()

    for bits, binary in [(16, True), (32, True), (32, False), (64, True), (64, False)]:
        a = A.astype(f"f{bits // 8}")
        result = asyncio.run(multiply(a, f"FP{bits}", binary))
        assert result.dtype == a.dtype
        assert np.array_equal(result, daemon.gemm(a if bits < 64 else a.astype("f4"), matrix="w"))
