"""The cosine search of the docs, on all-MiniLM-L6-v2's word embeddings."""

import json

from harness import ROOT, model_file
from harness.docs import doc_block
from harness.package import import_package, run_python

import_package()

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def test_the_docs_example_finds_kindred_words(backend):
    files = {name: str(model_file(MODEL, name)) for name in ("model.safetensors", "vocab.txt")}
    example = doc_block("epilogues.md", "python", "vocab.txt").replace('"cpu"', repr(backend))
    download = "from huggingface_hub import hf_hub_download"
    output = run_python("-c", example.replace(download, f"hf_hub_download = lambda _, name: {files}[name]"))
    words, scores = zip(*(line.split() for line in output.splitlines()), strict=True)
    assert words[0] == "king" and "queen" in words and scores[0] == "1.00"


def test_recall_at_ten(backend):
    output = run_python(ROOT / "bench/recall.py", model_file(MODEL), "--backend", backend, "--queries", 200)
    assert json.loads(output)["recall"] >= 0.99
