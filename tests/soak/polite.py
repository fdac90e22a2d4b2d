"""Well-behaved clients, one for each transport. Each makes one connection's worth of requests, and checks
every bit of every reply. `overloaded` is the only refusal that they accept."""

import contextlib
import http.client
import json
import os

from harness import MATMULCTL, run
from harness.machine import PATIENCE_S
from harness.ring import Ring
from soak.answers import OPTIONS, WrongReply

TURNS = 200
KSERVE_DATATYPES = {"f16": "FP16", "bf16": "BF16", "f32": "FP32"}
RING_DTYPES = {None: 0, "f16": 1, "bf16": 2, "f32": 3}
RING_REDUCTIONS = {None: 0, "logsumexp": 6}


def turns(client):
    for _ in range(client.random.integers(1, TURNS)):
        if client.over:
            return
        yield


def accept(client, question, version, result, exact_length=True):
    client.answers.check(question, version, result, exact_length)
    client.count(requests=1, rows=len(question.picks))


def succeeded(client, reply):
    if reply.code == "overloaded":
        client.count(refused=1)
        return False
    return bool(reply.check())


def payload(client):
    with client.daemon.connect() as wire:
        for _ in turns(client):
            depth = int(client.random.integers(1, 5))
            asked = [
                client.answers.question(client.random, client.answers.max_rows // 4) for _ in range(depth)
            ]
            for number, question in enumerate(asked):
                wire.send_gemm(question.rows(), id=number, **question.fields)
            for number, question in enumerate(asked):
                reply = wire.receive()
                if reply.header.get("id") != number:
                    raise WrongReply(f"wanted the reply to request {number}, got {reply.header}")
                if succeeded(client, reply):
                    accept(client, question, reply["version"], reply.payload)


def json_rows(client):
    with client.daemon.connect() as wire:
        for _ in turns(client):
            question = client.answers.question(client.random, 32, ("odd", "layer", "swapped"))
            rows = question.rows().astype(float).tolist()
            reply = wire.request({"op": "gemm", "a": rows, "dtype": question.dtype, **question.fields})
            if succeeded(client, reply):
                indices = reply.indices.tobytes() if "indices" in reply else b""
                accept(client, question, reply["version"], reply.array.tobytes() + indices)


def lay_out(client, memory):
    """Writes one tall request, or up to 16 short ones, into the region; gives each with its two offsets."""
    answers, count = client.answers, 2 ** int(client.random.choice([0, 0, 0, 2, 4]))
    for index in range(count):
        question = answers.question(client.random, answers.max_rows // count**2)
        in_at = index * answers.in_bytes // count
        question.rows(memoryview(memory)[in_at:])
        yield question, in_at, answers.in_bytes + index * answers.out_bytes // count


def regions(client):
    with client.daemon.connect() as wire:
        region, memory = wire.alloc(client.answers.in_bytes + client.answers.out_bytes)
        for _ in turns(client):
            asked = list(lay_out(client, memory))
            for question, in_at, out_at in asked:
                places = {
                    "in": {"region": region, "offset": in_at},
                    "out": {"region": region, "offset": out_at},
                }
                wire.send(
                    {
                        "op": "gemm",
                        "shape": question.shape,
                        "dtype": question.dtype,
                        **places,
                        **question.fields,
                    }
                )
            for question, _, out_at in asked:
                if succeeded(client, reply := wire.receive()):
                    accept(
                        client, question, reply["version"], memoryview(memory)[out_at:], exact_length=False
                    )


def ask_on_ring(queue, question, region, in_at, out_at, out_size):
    fields = question.fields
    queue.submit(
        (region, in_at),
        (region, out_at),
        *question.shape,
        target=(question.matrix, None, None),
        dtype=RING_DTYPES[question.dtype],
        out_dtype=RING_DTYPES[fields.get("out_dtype")],
        reduce=RING_REDUCTIONS[fields.get("reduce")],
        top_k=fields.get("top_k", 0),
        out_size=out_size,
    )


def ring(client):
    with client.daemon.connect() as wire, Ring(wire, 16) as queue:
        region, memory = wire.alloc(client.answers.in_bytes + client.answers.out_bytes)
        for _ in turns(client):
            asked = list(lay_out(client, memory))
            for question, in_at, out_at in asked:
                ask_on_ring(queue, question, region, in_at, out_at, len(memory) - out_at)
            for question, _, out_at in asked:
                done = queue.collect()
                if done.code is not None:
                    raise WrongReply(f"a ring's entry failed with {done.code}: {done.text}")
                accept(client, question, done.version, memoryview(memory)[out_at:], exact_length=False)


def infer(connection, question):
    rows = question.rows().tobytes()
    tensor = {"name": "A", "shape": question.shape, "datatype": KSERVE_DATATYPES[question.dtype]}
    tensor["parameters"] = {"binary_data_size": len(rows)}
    header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    length = {"Inference-Header-Content-Length": len(header)}
    connection.request("POST", f"/v2/models/{question.matrix}/infer", header + rows, length)
    response = connection.getresponse()
    return response, response.read()


def kserve(client):
    connection = http.client.HTTPConnection("127.0.0.1", client.daemon.http_port, timeout=PATIENCE_S)
    with contextlib.closing(connection):
        for _ in turns(client):
            question = client.answers.question(client.random, client.answers.max_rows // 8)
            question.option, question.stock = OPTIONS.index({}), client.answers.stocks[question.matrix]
            response, body = infer(connection, question)
            if response.status in (429, 503):
                client.count(refused=1)
                continue
            if response.status != 200:
                raise WrongReply(f"HTTP status {response.status}: {body!r}")
            json_bytes = int(response.headers["Inference-Header-Content-Length"])
            accept(
                client, question, json.loads(body[:json_bytes])["parameters"]["version"], body[json_bytes:]
            )


def library(client):
    """libmatmuld, through matmulctl. At these heights it checks every row, and wakes the resident kernel."""
    random = client.random
    flags = [
        "--matrix",
        "main",
        "--heights",
        "1,2,3,4",
        "--mix",
        "--seconds",
        min(1, max(0.1, client.seconds_left)),
    ]
    flags += ["--depth", random.choice([1, 1, 32]), "--spin-us", random.choice([0, 50, 2000])]
    flags += ["--transport", random.choice(["ring", "ring", "regions"]), "--timeout", PATIENCE_S]
    result = run(
        MATMULCTL, "bench", *flags, "--json", "--socket", os.fspath(client.daemon.socket), timeout=None
    )
    reply = json.loads(result.stdout)
    if reply["ok"]:
        client.count(requests=reply["runs"][0]["requests"], rows=reply["runs"][0]["checked_rows"])
    elif reply["error"]["code"] == "overloaded":
        client.count(refused=1)
    else:
        raise (WrongReply if reply["error"]["code"] == "wrong_result" else ConnectionError)(result.stderr)
