"""What is not a usable weights file is refused, with a message that says what it is and what to do."""

import gzip
import io
import json
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from harness import MATMULD, random_rows, run

B = random_rows(6, 4, "f32")
TWO = safetensors.numpy.save({"wte.weight": B, "wpe.weight": B[:2], "bias": B[0]})


def written_by(write, *values):
    buffer = io.BytesIO()
    write(buffer, *values)
    return buffer.getvalue()


def npy(array):
    return written_by(np.save, array)


def with_value(value, array=B):
    changed = array.copy()
    changed[5, 2] = value
    return npy(changed)


def with_header(header, data=b"\0" * 64):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def with_shape(shape):
    header = {"descr": "<f2", "fortran_order": False, "shape": shape}
    return written_by(np.lib.format.write_array_header_1_0, header)


def write_checkpoint(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("w.npy"))


def index(**shards):
    return json.dumps({"weight_map": shards}).encode()


# name: (the file's bytes, the rest of the entry, what the message says)
CASES = {
    "empty": (b"", {}, "it is empty; the download"),
    "zeros": (bytes(4096), {}, "unfinished download"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", {}, "git lfs pull"),
    "html": (b"\n<!DOCTYPE html><title>Sign in</title>", {}, "an HTML or XML page"),
    "json_error": (b'{"error":"Repository not found"}', {}, "a server's error"),
    "csv": (b"1.0,2.0\n3.0,4.0\n", {}, "numpy.loadtxt"),
    "raw": (B.tobytes(), {}, "unknown format"),
    "pickle": (pickle.dumps(B), {}, "a Python pickle"),
    "checkpoint": (written_by(write_checkpoint), {}, "a PyTorch checkpoint"),
    "npz": (written_by(np.savez, B), {}, "(.npz); unzip it"),
    "gzip": (gzip.compress(npy(B)), {}, "gzip archive; unpack"),
    "tar": (written_by(write_tar), {}, "tar archive; unpack"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(16), {}, "GGUF"),
    "npy_cut": (npy(B)[:-1], {}, "cut short: it has 223 bytes and needs 224"),
    "npy_cut_in_header": (npy(B)[:40], {}, "cut short"),
    "npy_appended": (npy(B) * 2, {}, "224 bytes after its array"),
    "npy_future": (b"\x93NUMPY\4" + npy(B)[7:], {}, "version 4"),
    "npy_damaged": (npy(B).replace(b"shape", b"shapy"), {}, "header is damaged"),
    "npy_huge_header": (b"\x93NUMPY\2\0\xff\xff\xff\xff{", {}, "over the limit of 131072"),
    "npy_overflowing_shape": (with_shape((2**40, 2**40)), {}, "under 2^64 bytes"),
    "objects": (npy(np.array({"w": 1})), {}, "Python objects"),
    "records": (npy(np.zeros(2, [("w", "f4")])), {}, "named fields"),
    "complex": (npy(B.astype("c8")), {}, "'<c8'"),
    "integers": (npy(B.astype("i1")), {}, "these are int8; dequantise"),
    "unstated_bf16": (npy(random_rows(6, 4, "bf16")), {}, '"dtype" to "bf16"'),
    "vector": (npy(B[0]), {}, "must be 2-D, and this has shape [4]"),
    "cube": (npy(B[None]), {}, "shape [1,6,4]"),
    "convolution": (npy(np.ones((6, 4, 3, 3), "f2")), {}, "save it reshaped to [6,36] and send unfolded"),
    "no_rows": (npy(B[:0]), {}, "N=0"),
    "too_deep": (npy(np.zeros((1, 2**18 + 1), "f2")), {}, "K=262145 are past the limits"),
    "tensor_of_npy": (npy(B), {"tensor": "w"}, "one array with no name"),
    "nan": (with_value(np.nan), {}, "row 5, column 2 is NaN"),
    "nan_in_f16": (with_value(np.nan, np.ones((600, 600), "f2")), {}, "row 5, column 2 is NaN"),
    "nan_in_kn": (with_value(np.nan), {"layout": "kn"}, "row 5, column 2 is NaN"),
    "infinity_to_scale": (with_value(np.inf), {"normalize": True}, "row 5, column 2 is infinite"),
    "overflow": (
        with_value(65520),
        {"dtype": "f16"},
        'is 65520, which overflows f16 (at most 65504); set the matrix\'s "dtype"',
    ),
    "overflow_bf16": (with_value(1e300, B.astype("f8")), {"dtype": "bf16"}, "1e+300, which overflows bf16"),
    "unnamed": (TWO, {}, "several 2-D tensors"),
    "misnamed": (
        TWO,
        {"tensor": "wte"},
        'is "wte.weight"); its 2-D tensors are wpe.weight [2,4], wte.weight [6,4]',
    ),
    "metadata": (safetensors.numpy.save({"w": B}, {"a": "b"}), {"tensor": "__metadata__"}, "has no tensor"),
    "cut": (TWO[:-1], {"tensor": "wte.weight"}, "cut short"),
    "cut_in_header": (TWO[:30], {}, "cut short"),
    "huge_header": (struct.pack("<Q", 10**8 + 1) + b"{}", {}, "limit of 100000000"),
    "crowded_header": (with_header({"w": [0] * 2_000_000}), {}, "over the limit of 2000000"),
    "quantised": (safetensors.numpy.save({"w": B.astype("i1")}), {}, "is I8, not F16"),
    "wrong_size": (
        with_header({"w": {"dtype": "F16", "shape": [2, 2], "data_offsets": [0, 6]}}),
        {},
        "6 bytes",
    ),
    "backwards": (with_header({"w": {"dtype": "F16", "shape": [2, 2], "data_offsets": [8, 0]}}), {}, "valid"),
    "missing_shard": (index(w="part-2.safetensors"), {}, "part-2.safetensors: cannot open it: No such file"),
    "unlisted": (index(weight="a"), {"tensor": "wieght"}, 'the nearest is "weight"'),
    "shard_elsewhere": (index(w="../w.safetensors"), {}, "outside its own folder"),
    "vector_of_k": (
        TWO,
        {"tensor": "wte.weight", "vectors": {"b": {"tensor": "bias"}}, "epilogue": "x + b"},
        'N=6 values, and has shape [4]; that is K, so check the matrix\'s "layout"',
    ),
    "vector_nan": (
        safetensors.numpy.save({"w": B[:2], "b": np.array([0, np.nan])}),
        {"vectors": {"b": {"tensor": "b"}}, "epilogue": "x + b"},
        "the value at 1 is nan",
    ),
}


def check(*flags):
    return run(MATMULD, "--check", "--backend", "cpu", *flags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad_weights")
    for name, (content, _, _) in CASES.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon({"w": {"random": "6x4"}})


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", CASES)
def test_refusal_names_the_matrix_the_file_and_the_cause(daemon, folder, name):
    _, entry, words = CASES[name]
    daemon.write_config({"w": {"file": folder / name, **entry}})
    with daemon.connect() as wire:
        reply = wire.request({"op": "reload"})
    assert reply.code == "reload_failed"
    assert reply.message.startswith('matrix "w": ')
    assert str(folder) in reply.message
    assert words in reply.message


def test_what_is_no_file_stops_a_start_with_78(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, words in [
        (tmp_path, "a folder"),
        (tmp_path / "pipe", "a pipe"),
        (tmp_path / "gone", "No such file"),
    ]:
        result = check("--matrix", f"w={path}")
        assert (result.returncode, words in result.stderr) == (78, True), result.stderr


def test_raw_ir_is_refused_on_the_cpu(tmp_path):
    (tmp_path / "e.ll").write_text(
        "define float @matmuld_epilogue(float %x, i32 %n, float* %v) {\nret float %x\n}\n"
    )
    result = check("--matrix", "w=random:4x4", "--set", f"matrices.w.epilogue_ir={tmp_path}/e.ll")
    assert result.returncode == 78
    assert "needs the cuda backend" in result.stderr
