"""Fills a folder for MATMULD_MODELS with as much of the real models as the tests need."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# The tensors to keep, and how many rows of each (None for all).
TENSORS = {
    MINILM: {
        "embeddings.word_embeddings.weight": 4096,
        "encoder.layer.0.intermediate.dense.weight": None,
        "encoder.layer.0.intermediate.dense.bias": None,
    },
    "openai-community/gpt2": {"wte.weight": 1025, "h.0.mlp.c_fc.weight": None, "h.0.mlp.c_fc.bias": None},
}


def main(folder):
    for repository, rows in TENSORS.items():
        (folder / repository).mkdir(parents=True, exist_ok=True)
        with safe_open(hf_hub_download(repository, "model.safetensors"), "numpy") as model:
            tensors = {name: model.get_tensor(name)[:count] for name, count in rows.items()}
        save_file(tensors, folder / repository / "model.safetensors")
    shutil.copyfile(hf_hub_download(MINILM, "vocab.txt"), folder / MINILM / "vocab.txt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
