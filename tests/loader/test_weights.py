"""Weights as numpy, safetensors and PyTorch save them load to the same values and the same version."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
from numpy.lib import format as npy
from safetensors import safe_open
from safetensors.numpy import save_file

from harness import DTYPES, assert_right, assert_same_bits, model_file, random_rows, reference

B = random_rows(33, 17)
BRAIN = random_rows(33, 17, "bf16")
WIDE = B.astype("f4")
BIAS = random_rows(1, 33, "f32")[0]
MASK = np.where(np.arange(33) % 2, -np.inf, 0)
# Wide enough in f64 to need several bands when it is stored column by column, and several steps either way.
LARGE = random_rows(1101, 1003)
# Just above a tie of f16, by less than f32 can hold: rounding twice would go down.
NEAR_TIES = np.array(
    [[1 + 2.0**-11 + 2.0**-40, -(1 + 3 * 2.0**-11 - 2.0**-40), 2.0**-25 + 2.0**-60, 65519.999999]]
)
EXTREMES = np.array([[3e38, -3e38, 3e38, 1e-40], [1e-38, 1e-39, 0, 0], [1e30, 1, -1e30, 1]], DTYPES["bf16"])


def save_npy(array, version=None):
    def save(path):
        with path.open("wb") as file:
            npy.write_array(file, array, version)

    return save


def save_npy_header(text):
    header = text.encode()
    return lambda path: path.write_bytes(
        b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + B.tobytes()
    )


def save_tensors(**tensors):
    arrays = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
    return lambda path: save_file(arrays, path, {"format": "pt"})


def save_unaligned(path):
    header = {
        "flag": {"dtype": "F8_E8M0", "shape": [], "data_offsets": [0, 1]},
        "none": {"dtype": "F32", "shape": [0], "data_offsets": [1, 1]},
        "w": {"dtype": "F32", "shape": B.shape, "data_offsets": [1, 1 + 4 * B.size]},
    }
    text = json.dumps(header).encode() + b"   "
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"\7" + B.astype("<f4").tobytes())


def save_shards(path):
    save_tensors(other=BRAIN, b=BIAS)(path.with_name("part-1.safetensors"))
    save_tensors(w=B)(path.with_name("part-2.safetensors"))
    shards = {"other": "part-1.safetensors", "b": "part-1.safetensors", "w": "part-2.safetensors"}
    path.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": shards}))


def save_many(path):
    save_tensors(w=B, **{f"layer.{i}.{'long' * 20}": BIAS[:1] for i in range(1200)})(path)


# name: (what it holds, how it is saved, the rest of its entry)
FORMS = {
    "plain": (B, save_npy(B), {}),
    "version_2": (B, save_npy(B, (2, 0)), {}),
    "version_3": (B, save_npy(B, (3, 0)), {}),
    "f32": (WIDE, save_npy(B.astype("<f4")), {}),
    "f64": (WIDE, save_npy(B.astype("<f8")), {}),
    "big_f16": (B, save_npy(B.astype(">f2")), {}),
    "big_f32": (WIDE, save_npy(B.astype(">f4")), {}),
    "big_f64_fortran": (WIDE, save_npy(np.asfortranarray(B.astype(">f8"))), {}),
    "fortran": (B, save_npy(np.asfortranarray(B)), {}),
    "kn": (WIDE, save_npy(B.T.astype("<f4", order="C")), {"layout": "kn"}),
    "kn_fortran": (B, save_npy(B.T), {"layout": "kn"}),
    "reordered_keys": (B, save_npy_header("{'shape':(33L,17L),\"fortran_order\":False,'descr':'<f2'}"), {}),
    "only_2d": (B, save_tensors(w=B, b=BIAS, step=np.array(3), cube=np.zeros((2, 2, 2))), {}),
    "named": (WIDE, save_tensors(w=B.astype("f8"), other=BRAIN), {"tensor": "w"}),
    "conv1d": (B, save_tensors(w=B.T), {"layout": "kn"}),
    "unaligned": (WIDE, save_unaligned, {}),
    "long_header": (B, save_many, {}),
    "sharded": (B, save_shards, {"tensor": "w"}),
    "bf16": (BRAIN, save_tensors(w=BRAIN), {}),
    "bf16_as_v2": (BRAIN, save_npy(BRAIN), {"dtype": "bf16"}),
    "f32_to_bf16": (BRAIN, save_npy(BRAIN.astype("f4")), {"dtype": "bf16"}),
    "bf16_to_f16": (BRAIN.astype("f4").astype("f2"), save_tensors(w=BRAIN), {"dtype": "f16"}),
    "large": (LARGE, save_npy(LARGE), {}),
    "large_by_columns": (LARGE, save_npy(np.asfortranarray(LARGE.astype("f8"))), {"dtype": "f16"}),
    "rounded_once": (NEAR_TIES.astype("f2"), save_npy(NEAR_TIES), {"dtype": "f16"}),
    "one_value": (B[:1, :1], save_npy(B[:1, :1]), {}),
}


def variations(folder):
    """Entries that differ from "plain", and from each other, in something that bears on a result."""
    np.save(folder / "mask.npy", MASK[None, :])
    plain = {"file": folder / "plain"}
    changed = B.copy()
    changed[-1, -1] += 1
    return {
        "one_weight": changed,
        "reshaped": B.reshape(17, 33),
        "as_bf16": {**plain, "dtype": "bf16"},
        "cosine": {**plain, "normalize": True},
        "relu": {**plain, "epilogue": "relu(x)"},
        "fast_relu": {**plain, "epilogue": "relu(x)", "fastmath": True},
        "bias": {
            "file": folder / "sharded",
            "tensor": "w",
            "vectors": {"v": {"tensor": "b"}},
            "epilogue": "x+v",
        },
        "mask": {**plain, "vectors": {"v": {"file": folder / "mask.npy"}}, "epilogue": "x+v"},
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    for name, (_, save, _) in FORMS.items():
        save(folder / name)
    save_tensors(**{"é:w": B, "other": BRAIN})(folder / "12:30 modèle.safetensors")
    save_npy(B)(folder / "a:b c.npy")
    return folder


@pytest.fixture(scope="module")
def daemon(start_shared_daemon, folder):
    lengths = np.array([[3, 4], [0, 0], [-3e30, 4e30], [3e-30, -4e-30]], "f4")
    return start_shared_daemon(
        {name: {"file": folder / name, **entry} for name, (_, _, entry) in FORMS.items()}
        | variations(folder)
        | {
            "labelled": {"file": folder / "plain", "label": "one", "writable": True},
            "colons": f"{folder}/12:30 modèle.safetensors:é:w",
            "colon": f"{folder}/a:b c.npy",
            "lengths": {"weights": lengths, "dtype": "f16", "normalize": True},
            "extremes": EXTREMES,
            "jumpy": {"file": folder / "plain", "epilogue": "x > 0 ? 1 / (x - x) : log(x) + exp(1e6 * x)"},
            "random": "random:512x67",
            "random_corner": "random:3x5",
            "random_seeded": {"random": "3x5:1"},
        }
    )


@pytest.fixture(scope="module")
def info(daemon):
    return {matrix["name"]: matrix for matrix in daemon.call("info")["matrices"]}


def weights_of(daemon, matrix):
    identity = np.eye(matrix["shape"][1], dtype=DTYPES[matrix["dtype"]])
    return np.ascontiguousarray(daemon.gemm(identity, matrix=matrix["name"]).T)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_exact_weights(daemon, info, name):
    expected = FORMS[name][0]
    assert_same_bits(weights_of(daemon, info[name]), expected + expected.dtype.type(0))  # a sum is never -0


def test_version_ignores_format_layout_name_and_label(info):
    for content in (B, WIDE, BRAIN, LARGE):
        assert len({info[name]["version"] for name, form in FORMS.items() if form[0] is content}) == 1
    assert {info[name]["version"] for name in ("labelled", "colons", "colon")} == {info["plain"]["version"]}


def test_version_changes_with_all_that_changes_a_result(info, folder):
    names = ["plain", *variations(folder)]
    assert len({info[name]["version"] for name in names}) == len(names)


def test_narrowing_is_logged_and_shown(daemon, info):
    assert 'matrix "f64": loaded 33x17 f32, narrowed from f64' in daemon.log
    assert info["f64"]["narrowed_from"] == "f64"
    assert not info["plain"].get("narrowed_from")


def test_vectors_come_from_another_shard_or_another_file(daemon):
    a = random_rows(3, 17)
    assert_right(daemon.gemm(a, matrix="bias"), reference(a, B) + BIAS)
    masked = daemon.gemm(a, matrix="mask")
    assert_right(masked[:, ::2], reference(a, B)[:, ::2])
    assert (masked[:, 1::2] == -np.inf).all()


def test_normalize_scales_before_rounding_and_keeps_zero_rows(daemon, info):
    expected = np.array([[0.6, 0.8], [0, 0], [-0.6, 0.8], [0.6, -0.8]], "f2")
    assert_same_bits(weights_of(daemon, info["lengths"]), expected)


def test_extreme_weights_and_wild_epilogues_pass_the_check_at_load(daemon):
    picked = daemon.gemm(np.array([[1, 0, 0, 0]], ml_dtypes.bfloat16), matrix="extremes")
    assert picked[0, 0] == EXTREMES[0, 0]
    assert not np.isfinite(daemon.gemm(B[:1], matrix="jumpy")).any()


def test_random_matrices_are_roughly_standard_normal(daemon, info):
    values = weights_of(daemon, info["random"]).astype(float)
    assert abs(values.mean()) < 0.02
    assert abs(values.std() - 1) < 0.02
    assert 0.03 < (abs(values) > 2).mean() < 0.06
    assert abs(np.corrcoef(values.T) - np.eye(67)).max() < 0.22
    assert np.array_equal(weights_of(daemon, info["random_corner"]), values[:3, :5])
    assert not np.array_equal(weights_of(daemon, info["random_seeded"]), values[:3, :5])


def test_versions_are_the_same_on_every_machine_and_release(info):
    assert (info["random"]["version"], info["random_seeded"]["version"]) == (
        "297795e444a47c78",
        "71a28a63d73acfb8",
    )


def test_what_pytorch_saves_loads_right(start_daemon, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_model

    layer = torch.nn.Linear(17, 33, dtype=torch.bfloat16)
    save_model(layer, str(tmp_path / "layer.safetensors"))
    entry = {
        "file": tmp_path / "layer.safetensors",
        "vectors": {"b": {"tensor": "bias"}},
        "epilogue": "x + b",
    }
    a = random_rows(5, 17, "bf16")
    expected = layer.double()(torch.from_numpy(a.astype(float))).detach().numpy()
    assert_right(start_daemon({"layer": entry}).gemm(a), expected)


@pytest.mark.plain_build
def test_a_real_model_agrees_with_float64(start_daemon):
    path = model_file("sentence-transformers/all-MiniLM-L6-v2")
    tensors = ["embeddings.word_embeddings.weight", "encoder.layer.0.intermediate.dense.weight"]
    daemon = start_daemon({name: f"{path}:{name}" for name in tensors})
    with safe_open(path, "np") as file:
        words, dense = (file.get_tensor(name) for name in tensors)
    a = np.concatenate([words[1000:1008], random_rows(9, words.shape[1])])
    for name, b in zip(tensors, (words, dense), strict=True):
        assert np.abs(daemon.gemm(a, matrix=name) - reference(a, b)).max() < 1e-5
