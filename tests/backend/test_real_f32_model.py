"""The main job from end to end: a published f32 layer is served as f32, and a put to it outlasts kill -9."""

import numpy as np
from safetensors import safe_open

from harness import assert_same_bits, model_file, random_rows

TENSOR = "encoder.layer.0.intermediate.dense.weight"


def assert_f32_product(c, a, b):
    exact = a.astype(np.float64) @ b.astype(np.float64).T
    assert c.dtype == np.float32
    assert np.linalg.norm(c - exact) < 1e-6 * np.linalg.norm(exact)  # f16 weights would give 3e-4


def test_a_published_layer_and_a_put_that_outlasts_a_kill(start_daemon):
    path = model_file("sentence-transformers/all-MiniLM-L6-v2")
    with safe_open(path, "numpy") as model:
        published = model.get_tensor(TENSOR)
    tuned = published + 1e-3 * random_rows(*published.shape, "f32")
    a = random_rows(300, published.shape[1], "f32")
    daemon = start_daemon({"layer": {"file": str(path), "tensor": TENSOR, "writable": True}})
    c = daemon.gemm(a)
    assert_f32_product(c, a, published)
    assert_same_bits(daemon.gemm(a[7:8]), c[7:8])

    daemon.call("put", tuned.tobytes(), matrix="layer", shape=tuned.shape, dtype="f32")
    daemon.kill()
    daemon.start()
    assert_f32_product(daemon.gemm(a), a, tuned)
