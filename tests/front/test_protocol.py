"""Frames, ops and errors on the socket, as docs/protocol.md gives them."""

import json
import re
import socket

import numpy as np
import pytest

from harness import assert_right, assert_same_bits, frame, gemm_frame, random_rows, reference, wait_until

W = random_rows(33, 17)
BRAIN = random_rows(5, 17, "bf16")
TINY = np.array([[1, 0], [0, 1], [1, 1]], np.float16)
WIDE = random_rows(300, 1000)
A = random_rows(3, 17)
GEMM = {"op": "gemm", "shape": [3, 17], "dtype": "f16"}


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    matrices = {
        "w": W,
        "brain": BRAIN,
        "wide": WIDE,
        "thin": WIDE[:2],
        "tiny": {"weights": TINY, "label": 'é "1"'},
    }
    return start_shared_daemon(matrices, options={"default_matrix": "w"})


@pytest.fixture
def wire(daemon):
    with daemon.connect() as connection:
        yield connection


def test_info_describes_the_daemon_and_its_matrices(daemon):
    info = daemon.call("info")
    assert (info["protocol"], info["backend"], info["default_matrix"]) == (1, daemon.backend, "w")
    assert info["device"] and info["arithmetic"] and re.fullmatch(r"\d+\.\d+\.\d+", info["release"])
    assert {"regions", "rings", "top_k", "reduce"} <= set(info["features"])
    assert (info["limits"]["line_bytes"], info["limits"]["pipeline_requests"]) == (8 << 20, 1024)
    assert [(m["name"], m["shape"], m["dtype"], m["label"]) for m in info["matrices"]] == [
        ("brain", [5, 17], "bf16", None),
        ("thin", [2, 1000], "f16", None),
        ("tiny", [3, 2], "f16", 'é "1"'),
        ("w", [33, 17], "f16", None),
        ("wide", [300, 1000], "f16", None),
    ]
    assert (
        info["matrices"][3]["version"]
        == daemon.call("gemm", A.tobytes(), shape=[3, 17], dtype="f16")["version"]
    )


def test_stats_count_each_request_and_error_once(wire):
    before = wire.call("stats")
    wire.gemm(A)
    assert wire.request({"op": "gemm", "a": [[1]]}).code == "shape_mismatch"
    assert wire.request({"op": "nothing"}).code == "bad_request"
    after = wire.call("stats")
    assert [after[key] - before[key] for key in ("requests", "rows", "batches", "errors")] == [1, 3, 1, 2]
    assert (after["queued_rows"], after["connections"]) == (0, 1)


@pytest.mark.parametrize(
    "request_id", [0, -1, 2**63 - 1, -(2**63), "", 'é"\\\n\x01😀', "x" * 256, "\x02" * 256]
)
def test_an_id_is_echoed_by_results_and_errors(wire, request_id):
    assert wire.request({"id": request_id, **GEMM}, A.tobytes()).check()["id"] == request_id
    assert wire.request({"id": request_id, "op": "nothing"})["id"] == request_id


@pytest.mark.parametrize("bad_start", [b'{"id":07,', b'{"id":,', b""])
def test_a_repeated_header_is_read_afresh(wire, bad_start):
    rest = b'"op":"health"}\n'
    for number in (5, 0, 123, 10**15 - 1, 10**15, -4, 5):
        for space in (b"", b" "):
            wire.send_raw(b'{"id":%s%d,' % (space, number) + rest)
            assert wire.receive().check()["id"] == number
    wire.send_raw(bad_start + rest)
    assert wire.receive().code == "bad_frame"


@pytest.mark.parametrize("rows", [0, 1, 131, 132, 500])  # a chunk of the pool holds 131 of these rows
def test_payloads_of_any_height(wire, rows):
    a = random_rows(rows, 1000)
    assert_right(wire.gemm(a, matrix="wide"), reference(a, WIDE))


def test_a_payload_larger_than_a_slab_of_the_pool(wire):
    a = np.tile(random_rows(50, 1000, "f32"), (85, 1))
    assert_same_bits(wire.gemm(a, matrix="thin"), np.tile(wire.gemm(a[:50], matrix="thin"), (85, 1)))


def test_every_way_to_send_rows_gives_the_same_bits(wire):
    a = random_rows(40, 1000)
    expected = wire.gemm(a, matrix="wide")
    assert_same_bits(wire.gemm(a.astype(np.float32), matrix="wide", out_dtype="f16"), expected)
    assert_same_bits(wire.call("gemm", matrix="wide", a=a.tolist(), dtype="f16").array, expected)
    assert_same_bits(wire.gemm(a, matrix="wide", out_dtype="f32").astype(np.float16), expected)

    region, memory = wire.alloc(1 << 18)
    memory[16 : 16 + a.nbytes] = a.tobytes()
    source = {"matrix": "wide", "shape": [40, 1000], "dtype": "f16", "in": {"region": region, "offset": 16}}
    assert_same_bits(wire.call("gemm", **source).array, expected)
    for index, fields in enumerate([source, {"matrix": "wide", "a": a.tolist(), "dtype": "f16"}]):
        offset = (1 << 17) + index * expected.nbytes
        reply = wire.call("gemm", out={"region": region, "offset": offset}, **fields)
        assert "bytes" not in reply and "c" not in reply
        assert memory[offset : offset + expected.nbytes] == expected.tobytes()


def test_bf16(wire):
    a = random_rows(4, 17, "bf16")
    assert_right(wire.gemm(a, matrix="brain"), reference(a, BRAIN))


@pytest.mark.parametrize("fields", [{"top_k": 7}, {"reduce": "logsumexp"}, {"out_dtype": "f32"}])
@pytest.mark.parametrize("rows", [1, 50])
def test_json_results_are_exact(wire, fields, rows):
    a = random_rows(rows, 17)
    wire.send_gemm(a, **fields)
    binary, text = wire.receive(), wire.call("gemm", a=a.tolist(), **fields)
    assert text["c"] == binary.array.tolist()
    if "top_k" in fields:
        assert text["indices"] == binary.indices.tolist()


def test_json_numbers(wire):
    def product(a, matrix="tiny"):
        return wire.call("gemm", matrix=matrix, a=a)

    assert product([["Infinity", 1], ["-Infinity", 1], ["NaN", 1]])["c"] == [
        ["Infinity", "NaN", "Infinity"],
        ["-Infinity", "NaN", "-Infinity"],
        ["NaN", "NaN", "NaN"],
    ]
    assert (product([])["shape"], product([])["c"]) == ([0, 3], [])
    assert product([[10**30] * 17], "brain")["c"] == product([[1e30] * 17], "brain")["c"]


REFUSALS = [
    ({}, "bad_request", '"op"'),
    ({"op": "gem"}, "bad_request", '"gem"'),
    ({"op": 3}, "bad_request", "got 3"),
    ({"op": "health"}, "bad_request", "no payload"),
    ({**GEMM, "topk": 1}, "bad_request", '"topk"'),
    ({**GEMM, "x" + "é" * 99: 1}, "bad_request", "é�"),
    ({**GEMM, "size": 1}, "bad_request", '"size"'),
    ({**GEMM, "id": 1.5}, "bad_request", '"id"'),
    ({**GEMM, "id": 2**63}, "bad_request", '"id"'),
    ({**GEMM, "id": "x" * 257}, "bad_request", "256"),
    ({**GEMM, "shape": [3]}, "bad_request", '"shape"'),
    ({**GEMM, "shape": [-3, -17]}, "bad_request", '"shape"'),
    ({**GEMM, "shape": [3.0, 17]}, "bad_request", '"shape"'),
    ({**GEMM, "shape": [4, 17]}, "bad_request", "136 bytes"),
    ({**GEMM, "shape": [2**62, 17]}, "bad_request", '"bytes" is 102'),
    ({"op": "gemm", "shape": [3, 17]}, "bad_request", '"dtype"'),
    ({**GEMM, "dtype": "f64"}, "bad_request", "f64"),
    ({**GEMM, "matrix": None}, "bad_request", "null"),
    ({**GEMM, "a": A.tolist()}, "bad_request", "only one"),
    ({**GEMM, "out": {"region": 1, "ofset": 0}}, "bad_request", "ofset"),
    ({**GEMM, "out": {"region": 2**40, "offset": 0}}, "bad_request", "region"),
    ({**GEMM, "timeout_us": -1}, "bad_request", "timeout_us"),
    ({**GEMM, "top_k": 0}, "bad_request", "top_k"),
    ({**GEMM, "top_k": 34}, "bad_request", "33"),
    ({**GEMM, "reduce": "mean"}, "bad_request", "logsumexp"),
    ({**GEMM, "reduce": "sum", "top_k": 1}, "bad_request", "exclude"),
    ({**GEMM, "shape": [17, 3]}, "shape_mismatch", "K=17"),
    ({**GEMM, "dtype": "bf16"}, "dtype_mismatch", "bf16"),
    ({**GEMM, "out_dtype": "bf16"}, "dtype_mismatch", "bf16"),
    ({**GEMM, "matrix": "w\n"}, "unknown_matrix", "brain, thin, tiny, w, wide"),
    ({**GEMM, "matrix": "w" + "😀" * 5000}, "unknown_matrix", "wide"),
    ({**GEMM, "version": "0" * 16}, "version_mismatch", "has version"),
    ({**GEMM, "version": "latest"}, "version_mismatch", "has version"),
    ({**GEMM, "label": "v2"}, "version_mismatch", "v2"),
]


@pytest.mark.parametrize(("header", "code", "words"), REFUSALS)
def test_an_error_names_its_cause_and_skips_the_payload(wire, header, code, words):
    wire.send_raw(frame(header, b'{"op":"info"}\n'.ljust(A.nbytes, b"\n")) + gemm_frame(A))
    reply = wire.receive()
    assert (reply.code, reply["error"].get("retry")) == (code, None)
    assert words in reply.message
    assert_right(wire.receive().array, reference(A, W))


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"a": [1, 2]}, "bad_request", "a[0]"),
        ({"a": [[1, 2], [3]]}, "shape_mismatch", "a[1]"),
        ({"a": [[1, 2], [3, "4"]]}, "bad_request", "A[1][1]"),
        ({"a": [[1, True]]}, "bad_request", "true"),
        ({"a": [[1, 1e39]], "dtype": "f32"}, "bad_request", "overflows f32"),
        ({"a": [[1, 2], [0, 1e-60]], "out_dtype": "f32"}, "bad_request", "row 1"),
        ({"a": [[]]}, "shape_mismatch", "K=2"),
        ({"a": [[1, 2]], "shape": [2, 2]}, "shape_mismatch", "[2,2]"),
        ({"a": [[1, 2]], "dtype": "bf16"}, "dtype_mismatch", "bf16"),
    ],
)
def test_bad_json_rows(wire, fields, code, words):
    reply = wire.request({"op": "gemm", "matrix": "tiny", **fields})
    assert reply.code == code and words in reply.message
    assert wire.call("gemm", matrix="tiny", a=[[1, 2]], shape=[1, 2], dtype="f16")["c"] == [[1, 2, 3]]


@pytest.mark.parametrize(
    "line",
    [
        b"hello",
        b"[1]",
        b'{"op":"health"} {}',
        b'{"op":"health","op":"health"}',
        b'{"op":"health","id":1\0}',
        b'{"op":"health","id":"\\u0000"}',
        b'{"op":"health","id":"\xff"}',
        b'{"op":"gemm","a":[[NaN]]}',
        b'{"op":"gemm","bytes":-1}',
        b'{"op":"gemm","bytes":1.0}',
        b'{"op":"nothing","id":[],"bytes":"2"}',
        b'{"op":"gemm","bytes":99999999999999999999}',
        pytest.param(b'{"a":' + b"[" * 100_000, id="deep"),
    ],
)
def test_a_bad_frame_is_answered_after_earlier_ones_and_closes(wire, line):
    wire.send_raw(gemm_frame(A) + line + b"\n" + gemm_frame(A))
    assert_right(wire.receive().array, reference(A, W))
    assert wire.receive().code == "bad_frame"
    assert wire.at_end()


@pytest.mark.parametrize("cut", [b'{"op":"health"}', gemm_frame(A)[:-1], gemm_frame(A, matrix="none")[:-1]])
def test_a_frame_cut_short_gets_one_error(wire, cut):
    wire.send_raw(cut)
    wire.half_close()
    assert wire.receive().code == "bad_frame"
    assert wire.at_end()


def test_line_ends_and_blank_lines(wire):
    header = json.dumps({**GEMM, "bytes": A.nbytes}).encode()
    wire.send_raw(b"\n\r\n" + header + b"\r\n" + A.tobytes() + b'\r\n\n{"op":"health"}\r\n\r')
    wire.half_close()
    assert_right(wire.receive().array, reference(A, W))
    assert wire.receive()["status"] == "ready"
    assert wire.at_end()


def test_pipelined_replies_keep_their_order_through_a_half_close(wire):
    tall = random_rows(140, 1000)
    kinds = [
        lambda i: gemm_frame(tall, id=i, matrix="wide"),
        lambda i: gemm_frame(A, id=i),
        lambda i: frame({"op": "health", "id": i}),
        lambda i: gemm_frame(A, id=i, matrix="none"),
        lambda i: frame({"op": "gemm", "id": i, "matrix": "wide", "a": tall[:2].tolist()}),
        lambda i: frame({"op": "alloc", "id": i, "size": 1 + i}),
    ]
    wire.send_raw(b"".join(kinds[i % 6](i) for i in range(60)))
    wire.half_close()
    replies = [wire.receive() for _ in range(60)]
    assert [(reply["id"], reply["ok"]) for reply in replies] == [(i, i % 6 != 3) for i in range(60)]
    assert len({reply.payload for reply in replies[::6]}) == 1 and len(wire.fds) == 10
    assert wire.at_end()


def test_thousands_of_small_frames_in_one_write(wire):
    wire.send_raw(b"\n" * 100_000 + b"".join(frame({"id": i, "op": "health"}) for i in range(3000)))
    wire.half_close()
    assert [wire.receive().check()["id"] for _ in range(3000)] == list(range(3000))
    assert wire.at_end()


def test_a_descriptor_comes_with_the_first_byte_of_its_reply(daemon, wire):
    """The long first reply holds the others back, so that they are all ready to leave together."""
    wire.send_raw(
        gemm_frame(np.zeros((40_000, 17), np.float16))
        + frame({"op": "health"})
        + frame({"op": "alloc", "size": 1 << 24})
    )
    wait_until(lambda: daemon.call("stats")["region_bytes"] >= 1 << 24, "the region")
    daemon.call("alloc", size=1)  # regions are made in order, so the first is done by now
    stream = wire.socket.makefile("rb", 0)
    left = json.loads(stream.readline())["bytes"]
    while left:
        left -= len(stream.read(left))
    stream.close()
    text = b""
    while True:
        byte, fds, _, _ = socket.recv_fds(wire.socket, 1, 1)
        if fds:
            break
        text += byte
    wire.fds.extend(fds)
    assert (json.loads(text)["status"], text[-1:], byte) == ("ready", b"\n", b"{")


def test_free_takes_effect_between_its_neighbours(wire):
    region, memory = wire.alloc(4096)
    request = gemm_frame(A, out={"region": region, "offset": 0})
    wire.send_raw(request + frame({"op": "free", "region": region}) + request)
    assert [wire.receive().code for _ in range(3)] == [None, None, "bad_request"]
    assert_right(np.frombuffer(memory, np.float16, 3 * 33).reshape(3, 33), reference(A, W))


def test_version_and_label_can_be_required(wire):
    reply = wire.call("gemm", matrix="tiny", a=[[1, 2]])
    again = wire.call("gemm", matrix="tiny", a=[[1, 2]], version=reply["version"], label=reply["label"])
    assert again.header == reply.header


# What a client of protocol 1 sends and gets back, byte for byte. Replies may gain fields.
RECORDED = [
    (b'{"op":"health"}\n', b'{"ok":true,"status":"ready"}\n'),
    (
        b'{"op":"gemm","matrix":"tiny","a":[[1,2],[3,4]]}\n',
        b'{"ok":true,"shape":[2,3],"dtype":"f32","c":[[1.0,2.0,3.0],[3.0,4.0,7.0]]}\n',
    ),
    (
        b'{"id":7,"op":"gemm","matrix":"tiny","shape":[1,2],"dtype":"f16","bytes":4}\n\x00\x3c\x00\x40',
        b'{"id":7,"ok":true,"shape":[1,3],"dtype":"f16","bytes":6}\n\x00\x3c\x00\x40\x00\x42',
    ),
    (
        b'{"id":"k","op":"gemm","matrix":"tiny","shape":[1,2],"dtype":"f16","top_k":2,"bytes":4}\n\0\x3c\0\x40',
        b'{"id":"k","ok":true,"shape":[1,2],"dtype":"f32","bytes":16}\n\0\0\x40\x40\0\0\0\x40\2\0\0\0\1\0\0\0',
    ),
    (
        b'{"op":"gemm","matrix":"tiny","a":[[1,2]],"top_k":1}\n',
        b'{"ok":true,"shape":[1,1],"dtype":"f32","c":[[3.0]],"indices":[[2]]}\n',
    ),
    (
        b'{"op":"gemm","matrix":"tiny","a":[[1,2]],"reduce":"sum","timeout_us":0}\n',
        b'{"ok":true,"shape":[1,1],"dtype":"f32","c":[[6.0]]}\n',
    ),
    (b'{"op":"ring","entries":8}\n', b'{"ok":true,"layout":1,"entries":8}\n'),
]


@pytest.mark.parametrize(("sent", "recorded"), RECORDED)
def test_recorded_frames(wire, sent, recorded):
    line, _, payload = recorded.partition(b"\n")
    wire.send_raw(sent)
    reply = wire.receive()
    kept = {key: reply[key] for key in json.loads(line)}
    assert (json.dumps(kept, separators=(",", ":")).encode(), reply.payload) == (line, payload)
