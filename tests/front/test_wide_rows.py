"""Rows that come as JSON numbers or as FP64 keep their digits at any scale, or are refused."""

import json

import numpy as np
import pytest

from harness import assert_same_bits, random_rows
from harness.kserve import error_of, infer, result_of

B = random_rows(5, 40, "f32")
A = random_rows(4, 40, "f32").astype("f8")
SCALES = np.array([[1], [2.0**-200], [2.0**200], [2.0**-40]])


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    matrices = {
        "w": B,
        "cosine": {"weights": B, "normalize": True},
        "layer": {"weights": B, "epilogue": "x + 1"},
    }
    return start_shared_daemon(matrices, options={"http.infer": True}, http=True)


def as_json_rows(daemon, matrix, a, **fields):
    with daemon.connect() as wire:
        reply = wire.request({"op": "gemm", "matrix": matrix, "a": a.tolist(), **fields})
    return reply.code or np.array(reply["c"])


def over_http(binary):
    def multiply(daemon, matrix, a, **fields):
        response = infer(daemon, matrix, a, binary=binary, **fields)
        return result_of(response) if response.status == 200 else error_of(response)[1]

    return multiply


every_way = pytest.mark.parametrize(
    "multiply", [as_json_rows, over_http(True), over_http(False)], ids=["json", "binary", "data"]
)


@every_way
@pytest.mark.parametrize("copies", [1, 500])
def test_a_row_far_from_one_gets_the_result_of_one_near_it(daemon, multiply, copies):
    expected = daemon.gemm(A.astype("f4"), matrix="w").astype("f8") * SCALES
    result = multiply(daemon, "w", np.tile(A * SCALES, (copies, 1)))
    assert result.dtype == np.float64
    assert np.array_equal(result, np.tile(expected, (copies, 1)))
    assert np.array_equal(multiply(daemon, "w", A * SCALES, reduce="max"), expected.max(1, keepdims=True))


@every_way
def test_a_cosine_ignores_the_scale(daemon, multiply):
    expected = daemon.gemm(A.astype("f4"), matrix="cosine")
    assert np.allclose(multiply(daemon, "cosine", A * SCALES), expected, rtol=0, atol=1e-6)


@every_way
def test_a_scale_that_cannot_be_undone_is_refused(daemon, multiply):
    assert np.array_equal(multiply(daemon, "layer", A), daemon.gemm(A.astype("f4"), matrix="layer"))
    for scale in (2.0**-200, 2.0**200):
        assert multiply(daemon, "layer", A * scale) == "bad_request"
        assert multiply(daemon, "w", A * scale, reduce="logsumexp") == "bad_request"


def test_any_rows_may_ask_for_fp64_and_fp64_rows_for_less(daemon):
    expected = daemon.gemm(A.astype("f4"), matrix="w")
    assert np.array_equal(result_of(infer(daemon, "w", A.astype("f4"), out_datatype="FP64")), expected)
    assert_same_bits(result_of(infer(daemon, "w", A, out_datatype="FP32")), expected)


def test_python_may_write_its_bare_words_for_values_that_are_not_finite(daemon):
    data = [[np.nan] + [0] * 39, [np.inf] + [0] * 39, [-np.inf] + [0] * 39]
    tensor = {"name": "A", "shape": [3, 40], "datatype": "FP32", "data": data, "parameters": None}
    body = {
        "id": 'NaN \\" Infinity',
        "inputs": [tensor],
        "outputs": None,
        "parameters": {"content_type": "np"},
    }
    response = daemon.http("/v2/models/w/infer", "POST", json.dumps(body))
    assert json.loads(response.body)["id"] == body["id"]
    assert np.array_equal(result_of(response), daemon.gemm(np.array(data, "f4"), matrix="w"), equal_nan=True)
