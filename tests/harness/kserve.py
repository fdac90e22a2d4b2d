"""KServe v2 requests and Prometheus text, written and read by hand."""

import http.client
import json
import socket

import numpy as np

from harness.machine import PATIENCE_S
from harness.wire import DTYPES

DATATYPES = {DTYPES["f16"]: "FP16", DTYPES["bf16"]: "BF16", DTYPES["f32"]: "FP32", np.dtype("<f8"): "FP64"}
JSON_LENGTH = "Inference-Header-Content-Length"


def infer_body(a, binary=True, output=None, **parameters):
    """The body and headers of a request. Its result comes the way that A goes."""
    tensor = {"name": "A", "shape": list(a.shape), "datatype": DATATYPES[a.dtype]}
    if binary:
        tensor["parameters"] = {"binary_data_size": a.nbytes}
    else:
        tensor["data"] = a.astype(np.float64).ravel().tolist()
    outputs = [{"name": "C", "parameters": {"binary_data": binary, **(output or {})}}]
    text = json.dumps({"inputs": [tensor], "outputs": outputs, "parameters": parameters}).encode()
    return (text + a.tobytes(), {JSON_LENGTH: len(text)}) if binary else (text, {})


def infer_bytes(model, a, headers=None, **options):
    """A whole request as it travels."""
    body, own = infer_body(a, **options)
    headers = {"Host": "localhost", "Content-Length": len(body), **own, **(headers or {})}
    lines = [
        f"POST /v2/models/{model}/infer HTTP/1.1",
        *(f"{key}: {value}" for key, value in headers.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body


def infer(daemon, model, a, headers=None, **options):
    body, own = infer_body(a, **options)
    return daemon.http(f"/v2/models/{model}/infer", "POST", body, {**own, **(headers or {})})


def connect(port):
    return socket.create_connection(("127.0.0.1", port), PATIENCE_S)


def receive(connection):
    """The next response on a plain socket, with its `body`."""
    response = http.client.HTTPResponse(connection)
    try:
        response.begin()
        response.body = response.read()
    finally:
        response.close()
    return response


def result_of(response):
    assert response.status == 200, response.body
    length = int(response.headers.get(JSON_LENGTH, len(response.body)))
    (output,) = json.loads(response.body[:length])["outputs"]
    dtype = next(dtype for dtype, datatype in DATATYPES.items() if datatype == output["datatype"])
    if "data" in output:
        return np.array([float(x) for x in output["data"]]).astype(dtype).reshape(output["shape"])
    assert output["parameters"]["binary_data_size"] == len(response.body) - length
    return np.frombuffer(response.body[length:], dtype).reshape(output["shape"])


def error_of(response):
    """The HTTP status and the protocol's code."""
    return response.status, json.loads(response.body).get("code")


def read_metrics(daemon):
    """Each sample's value, under its name and labels as they are written."""
    lines = daemon.http("/metrics").body.decode().splitlines()
    return {key: float(value) for key, _, value in (line.rpartition(" ") for line in lines if line[0] != "#")}
