"""Tables on a public model's embeddings: against Faiss, and the search guide as it is written."""

import numpy as np
import pytest
from safetensors import safe_open

from harness import model_file
from harness.docs import doc_blocks
from harness.package import import_package, run_python

matmuld = import_package()

QUERIES, K = 200, 20


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_ids_agree_with_faiss_but_for_ties(start_daemon, metric):
    faiss = pytest.importorskip("faiss")
    with safe_open(model_file("sentence-transformers/all-MiniLM-L6-v2"), "numpy") as model:
        rows = model.get_tensor("embeddings.word_embeddings.weight")[::4].copy()
    chosen = np.random.default_rng(0).choice(len(rows), QUERIES, replace=False)
    with matmuld.connect(start_daemon().socket) as client:
        table = client.create_table("words", dim=rows.shape[1], metric=metric)
        table.upsert(np.arange(len(rows)), rows)
        scores, ids = table.search(rows[chosen], K)

    if metric == "cosine":
        faiss.normalize_L2(rows)
    index = (faiss.IndexFlatL2 if metric == "l2" else faiss.IndexFlatIP)(rows.shape[1])
    index.add(rows)
    their_scores, their_ids = index.search(rows[chosen], K)

    def exact(found):
        queries, vectors = rows[chosen, None].astype("f8"), rows[found].astype("f8")
        return ((queries - vectors) ** 2 if metric == "l2" else queries * vectors).sum(-1)

    rounding = 16 * 2.0**-24 * (rows.astype("f8") ** 2).sum(-1).max()
    assert np.abs(exact(ids) - exact(their_ids)).max() <= rounding  # so where ids differ, their scores tie
    assert np.abs(scores - their_scores).max() <= rounding
    assert (ids == their_ids).mean() > 0.98
    print(f"{metric}: {(ids != their_ids).sum()} of {ids.size} ids differ, all among ties")


def test_the_search_guide(backend, tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("tokenizers")
    for name in ("onnx/model.onnx", "tokenizer.json"):
        model_file("Xenova/all-MiniLM-L6-v2", name)
    program = "".join(doc_blocks("search.md", "python")).replace(
        'start("index")', f'start("index", backend={backend!r})'
    )
    output = run_python("-c", program, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}, timeout=120)
    assert output == "".join(doc_blocks("search.md", "text"))
