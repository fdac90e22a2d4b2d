"""Weights and vectors keep their digits, or are refused with the way out."""

import numpy as np
import pytest
import safetensors.numpy

from harness import DTYPES, StartError, assert_right, assert_same_bits, model_file, random_rows, reference

pytestmark = pytest.mark.cpu_only

B = random_rows(12, 40, "f32")
A = random_rows(3, 40, "f32")


def with_row(scale, dtype=np.float32):
    b = B.astype(dtype)
    b[7] *= scale
    return b


def refusal(start_daemon, entry):
    with pytest.raises(StartError) as failure:
        start_daemon({"w": entry})
    assert failure.value.status == 78
    return failure.value.log


def test_a_file_keeps_its_type_and_f64_becomes_f32(start_daemon):
    files = {name: B.astype(dtype) for name, dtype in {**DTYPES, "f64": np.float64}.items()}
    daemon = start_daemon({**files, "widened": {"weights": files["bf16"], "dtype": "f32"}})
    held = {m["name"]: (m["dtype"], m.get("narrowed_from")) for m in daemon.call("info")["matrices"]}
    assert held == {**{t: (t, None) for t in DTYPES}, "f64": ("f32", "f64"), "widened": ("f32", None)}
    assert_same_bits(daemon.gemm(A, matrix="f64"), daemon.gemm(A, matrix="f32"))


@pytest.mark.parametrize(
    ("weights", "keys", "words"),
    [
        (with_row(3e-9), {"dtype": "f16"}, ["row 7", "too small for f16", "100% off", '"dtype" to "f32"']),
        (with_row(2e-7), {"dtype": "f16"}, ["row 7", "too small for f16"]),
        (with_row(3e-9).T, {"dtype": "f16", "layout": "kn"}, ["column 7"]),
        (with_row(3e-9).astype(DTYPES["bf16"]), {"dtype": "f16"}, ["row 7"]),
        (with_row(1e-42), {"dtype": "bf16"}, ["row 7", "too small for bf16", "; scale the weights up"]),
        (with_row(1e-200, np.float64), {}, ["row 7", "too small for f32", "100% off"]),
        (with_row(1e60, np.float64), {}, ["row 7", "overflows f32", "; scale the weights down"]),
    ],
)
def test_a_row_that_rounding_would_ruin_is_refused(start_daemon, weights, keys, words):
    log = refusal(start_daemon, {"weights": weights, "tensor": "t", **keys})
    assert [word for word in ["w.safetensors:t", *words] if word not in log] == []


def test_tiny_values_that_ruin_no_row_load(start_daemon):
    b = with_row(1e-4)
    b[0], b[1, 1:], b[2] = 0, 1e-30, 2.0**-24
    assert_right(start_daemon({"w": {"weights": b, "dtype": "f16"}}).gemm(A), reference(A, b.astype("f2")))


@pytest.mark.parametrize("scale", [1e-60, 1e200])
def test_f64_weights_of_any_magnitude_can_be_normalised(start_daemon, scale):
    daemon = start_daemon({"w": {"weights": with_row(scale, np.float64), "normalize": True}})
    assert daemon.gemm(B)[7, 7] == pytest.approx(1, abs=1e-6)


def test_a_ruinous_put_or_reload_leaves_the_old_version(start_daemon):
    entry = {"weights": B, "dtype": "f16", "writable": True}
    daemon = start_daemon({"w": entry})
    before = daemon.gemm(A)
    daemon.write_config({"w": {**entry, "weights": with_row(3e-9)}})
    put = {"op": "put", "matrix": "w", "shape": B.shape, "dtype": "f32"}
    with daemon.connect() as wire:
        for reply in (wire.request(put, with_row(3e-9).tobytes()), wire.request({"op": "reload"})):
            assert "row 7" in reply.message
    assert_same_bits(daemon.gemm(A), before)


@pytest.mark.plain_build
@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"])
def test_published_weights_load_as_f16(start_daemon, model):
    path = model_file(model)
    with safetensors.safe_open(path, "numpy") as file:
        tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        names = [name for name, t in tensors.items() if len(t.get_shape()) == 2 and t.get_dtype() == "F32"]
    daemon = start_daemon({name[-60:]: {"file": path, "tensor": name, "dtype": "f16"} for name in names})
    assert (
        [matrix["narrowed_from"] for matrix in daemon.call("info")["matrices"]] == ["f32"] * len(names) != []
    )


@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [
        (16_777_217, np.int32, "is I32, not"),
        (16_777_217, np.float64, "16777217, which is a whole number"),
        (1e-60, np.float64, "too small for f32"),
    ],
)
def test_a_vector_that_f32_would_change_is_refused(start_daemon, value, dtype, words):
    vector = np.array([0] * 11 + [value], dtype)
    assert words in refusal(start_daemon, {"weights": B, "vectors": {"v": vector}, "epilogue": "x + v"})


def test_a_vector_may_hold_fractions_and_masks(start_daemon):
    vector = np.array([0.1, -1e30, -np.inf, 2**30] * 3)
    daemon = start_daemon({"w": {"weights": B, "vectors": {"v": vector}, "epilogue": "v"}})
    assert_same_bits(daemon.gemm(A)[0], vector.astype(np.float32))


def test_n_is_refused_where_a_float_cannot_hold_it(start_daemon):
    assert "exact up to 16777216" in refusal(start_daemon, {"random": f"{2**24 + 2}x1", "epilogue": "x + n"})
