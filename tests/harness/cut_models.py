"""Fills a folder for MATMULD_MODELS with as much of the real models as the tests need."""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"

# The tensors to keep, and how many rows of each (None for all).
TENSORS = {
    MINILM: {
        "embeddings.word_embeddings.weight": 4096,
        "encoder.layer.0.intermediate.dense.weight": None,
        "encoder.layer.0.intermediate.dense.bias": None,
    },
    GPT2: {"wte.weight": 1025, "h.0.mlp.c_fc.weight": None, "h.0.mlp.c_fc.bias": None},
}


def cut(folder, repository, rows, dtype="f4"):
    (folder / repository).mkdir(parents=True, exist_ok=True)
    with safe_open(hf_hub_download(repository, "model.safetensors"), "numpy") as model:
        tensors = {name: model.get_tensor(name)[:count].astype(dtype) for name, count in rows.items()}
    save_file(tensors, folder / repository / "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--head-rows", type=int, help="keep only this many rows of GPT-2's wte, in f16")
    arguments = parser.parse_args()
    if arguments.head_rows:
        cut(arguments.folder, GPT2, {"wte.weight": arguments.head_rows}, "f2")
        return
    for repository, rows in TENSORS.items():
        cut(arguments.folder, repository, rows)
    shutil.copyfile(hf_hub_download(MINILM, "vocab.txt"), arguments.folder / MINILM / "vocab.txt")


if __name__ == "__main__":
    main()
