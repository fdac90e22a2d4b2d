"""Epilogues through a running daemon. Linking one takes a while on a GPU, so a few serve every test."""

import json
import math

import numpy as np
import pytest
from safetensors import safe_open

from harness import ROOT, StartError, assert_right, assert_same_bits, model_file, random_rows, reference
from harness.docs import doc_block

erf = np.vectorize(math.erf)
erfc = np.vectorize(math.erfc)


def gelu_tanh(x):
    return x * np.exp(-np.logaddexp(0, -2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FUNCTIONS = {
    "x * scale - bias / 3": lambda x: x * 0.75 - 0.5,
    "x < -1 || x >= 2 && x != 3": lambda x: (x < -1) | ((x >= 2) & (x != 3)),
    "floor(x) + x % 2": lambda x: np.floor(x) + np.fmod(x, 2),
    "min(x, 1)": lambda x: np.minimum(x, 1),
    "max(x, -1)": lambda x: np.maximum(x, -1),
    "clamp(x, -2, bias)": lambda x: np.clip(x, -2, 1.5),
    "abs(x)": np.abs,
    "sqrt(x)": np.sqrt,
    "rsqrt(x)": lambda x: 1 / np.sqrt(x),
    "exp(x)": np.exp,
    "log(x)": np.log,
    "tanh(x)": np.tanh,
    "erf(x)": erf,
    "sigmoid(x)": lambda x: 1 / (1 + np.exp(-x)),
    "relu(x)": lambda x: np.maximum(x, 0),
    "silu(x)": lambda x: x / (1 + np.exp(-x)),
    "gelu(x)": lambda x: x / 2 * erfc(-x / math.sqrt(2)),
    "gelu_tanh(x)": gelu_tanh,
}

# B is a column of ones, so x is A's value; column n applies the n-th function.
EVERY_FUNCTION = {
    "weights": np.ones((len(FUNCTIONS), 1), np.float16),
    "vectors": {
        "bias": np.full(len(FUNCTIONS), 1.5, np.float32),
        "scale": np.full(len(FUNCTIONS), 0.75, np.float32),
    },
    "epilogue": "".join(f"n == {n} ? {text} : " for n, text in enumerate(FUNCTIONS)) + "nan",
}

N, K = 333, 200
B = (random_rows(N, K) / 8).astype(np.float16)
BIAS, SCALE = random_rows(2, N, "f32")
LAYER = {"weights": B, "vectors": {"bias": BIAS, "scale": SCALE}, "epilogue": "gelu_tanh(x * scale + bias)"}
ODDITIES = "n % 50 == 7 ? nan : n % 90 == 3 ? inf : n % 90 == 4 ? -inf : n % 9 == 0 ? 0 * x : floor(x)"


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon(
        {
            "functions": EVERY_FUNCTION,
            "layer": LAYER,
            "fast": {**LAYER, "fastmath": True},
            "oddities": {"weights": B, "epilogue": ODDITIES},
        }
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_function_agrees_with_float64(daemon):
    x = np.concatenate([np.linspace(-8, 8, 1025), [1e-4, -1e-4, 60, -60, np.nan]]).astype(np.float16)
    result = daemon.gemm(x[:, None], matrix="functions", out_dtype="f32")
    for column, (text, function) in enumerate(FUNCTIONS.items()):
        # An exponent near 50 magnifies its own rounding as many times.
        tolerance = 2e-5 if "gelu" in text else 6e-7
        expected = function(x.astype(np.float64))
        np.testing.assert_allclose(result[:, column], expected, rtol=tolerance, atol=1e-37, err_msg=text)


@pytest.mark.parametrize("matrix", ["layer", "fast"])
def test_a_row_has_the_same_bits_at_every_height(daemon, matrix):
    a = random_rows(700, K)
    with daemon.connect() as wire:
        whole = wire.gemm(a, matrix=matrix, out_dtype="f32")
        assert_right(whole, gelu_tanh(reference(a, B) * SCALE + BIAS))
        for height in (1, 1, 1, 2, 4, 7, 8, 9, 16, 17, 33, 64, 65, 128, 172, 289, 492):
            assert_same_bits(wire.gemm(a[-height:], matrix=matrix, out_dtype="f32"), whole[-height:])
            assert_same_bits(wire.gemm(a[:height], matrix=matrix), whole[:height].astype(np.float16))


def test_json_and_regions_give_the_bits_of_a_payload(daemon):
    a = random_rows(3, K)
    options = {"matrix": "layer", "out_dtype": "f32"}
    with daemon.connect() as wire:
        expected = wire.gemm(a, **options)
        assert_same_bits(wire.call("gemm", a=a.tolist(), **options).array, expected)
        region, memory = wire.alloc(16384)
        memory[: a.nbytes] = a.tobytes()
        places = {"in": {"region": region, "offset": 0}, "out": {"region": region, "offset": 4096}}
        wire.call("gemm", shape=a.shape, dtype="f16", **places, **options)
        assert memory[4096 : 4096 + expected.nbytes] == expected.tobytes()


@pytest.mark.parametrize("height", [1, 70])
def test_top_k_and_reduce_see_the_epilogues_values(daemon, height):
    a = random_rows(height, K)
    options = {"matrix": "oddities", "shape": a.shape, "dtype": "f16"}
    dense = daemon.gemm(a, matrix="oddities", out_dtype="f32")
    assert np.isnan(dense[:, 7]).all() and (dense[:, 3] == np.inf).all()
    order = np.argsort(-dense, axis=1, kind="stable")
    for k in (1, 40, N):
        best = daemon.call("gemm", a.tobytes(), top_k=k, **options)
        np.testing.assert_array_equal(best.indices, order[:, :k])
        np.testing.assert_array_equal(best.array, np.take_along_axis(dense, order[:, :k], 1))
    assert np.isnan(daemon.gemm(a, matrix="oddities", reduce="max")).all()
    largest = daemon.gemm(a, matrix="layer", out_dtype="f32").max(axis=1, keepdims=True)
    assert_same_bits(daemon.gemm(a, matrix="layer", reduce="max"), largest)


def test_info_names_the_libraries_that_are_in_use(daemon):
    libraries = daemon.call("info").header.get("libraries", {})
    assert set(libraries) == ({"nvvm", "nvvm_ir", "nvjitlink"} if daemon.backend == "cuda" else set())


@pytest.mark.cpu_only
def test_a_mistake_stops_the_start_with_a_caret(start_daemon):
    with pytest.raises(StartError) as refusal:
        start_daemon({"w": {**LAYER, "epilogue": "relu(x + bais)"}})
    assert refusal.value.status == 78
    assert "column 10" in refusal.value.log
    shown, caret = (next(x for x in refusal.value.log.splitlines() if key in x) for key in ("relu(", "^"))
    assert shown.index("bais)") == caret.index("^")


def raw_ir_entry():
    return {"weights": B, "vectors": LAYER["vectors"], "epilogue_ir": ROOT / "tests/epilogue/modern.ll"}


@pytest.mark.cpu_only
def test_the_cpu_backend_refuses_raw_ir(start_daemon):
    with pytest.raises(StartError, match="epilogue_ir") as refusal:
        start_daemon({"w": raw_ir_entry()})
    assert refusal.value.status == 78


@pytest.mark.cuda_only
def test_raw_ir_runs_on_the_gpu_without_contraction(start_daemon):
    daemon = start_daemon({"raw": raw_ir_entry(), "plain": B})
    n = np.arange(N)
    for height in (1, 300):
        a = random_rows(height, K)
        total = (
            daemon.gemm(a, matrix="plain", out_dtype="f32") * SCALE + BIAS + np.float32([1, 2, 4, 8])[n % 4]
        )
        assert_same_bits(daemon.gemm(a, matrix="raw", out_dtype="f32"), np.where(n < 8, total, -total))


def serve_gpt2(start_daemon, name):
    """Serves one matrix of the docs' config. Returns the daemon, and GPT-2's file opened."""
    path = model_file("openai-community/gpt2")
    entry = json.loads(doc_block("epilogues.md", "json", "c_fc"))["matrices"][name]
    model = safe_open(path, "numpy")
    if entry["tensor"] not in list(model.keys()):
        pytest.skip(f"this cut of GPT-2 has no {entry['tensor']}")
    return start_daemon({name: {**entry, "file": path}}), model


def hidden_states(wte):
    """Twenty words from all over the table, the last one among them."""
    return wte[np.linspace(0, len(wte) - 1, 20, dtype=int)].astype(np.float16) * 8


@pytest.mark.plain_build
def test_gpt2s_layer_agrees_with_float64(start_daemon):
    daemon, model = serve_gpt2(start_daemon, "mlp")
    weight, bias = map(model.get_tensor, ("h.0.mlp.c_fc.weight", "h.0.mlp.c_fc.bias"))
    a = hidden_states(model.get_slice("wte.weight")[:1000])
    assert_right(daemon.gemm(a, matrix="mlp"), gelu_tanh(reference(a, weight.T) + bias))


@pytest.mark.plain_build
def test_gpt2s_head_agrees_with_float64(start_daemon):
    daemon, model = serve_gpt2(start_daemon, "head")
    wte = model.get_tensor("wte.weight")
    a = hidden_states(wte)
    logits = reference(a, wte)
    for m in (1, len(a)):
        best = daemon.call("gemm", a[-m:].tobytes(), matrix="head", shape=a[-m:].shape, dtype="f16", top_k=5)
        np.testing.assert_allclose(best.array, -np.sort(-logits[-m:])[:, :5], rtol=2e-5)
        np.testing.assert_allclose(best.array, np.take_along_axis(logits[-m:], best.indices, 1), rtol=2e-5)
