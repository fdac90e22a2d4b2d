"""Real weights, from Hugging Face's hub and cache or, on a host with no network, from a folder."""

import os
from pathlib import Path

import pytest

# Why each download failed. The hub's client retries for half a minute, so a model is asked for only once.
_unreachable = {}


def model_file(repository, name="model.safetensors"):
    """The path of a model's file; skips the test if it cannot be had.

    With MATMULD_MODELS set, that is $MATMULD_MODELS/REPOSITORY/NAME, which may be cut down to fewer tensors
    and fewer rows: take shapes from the file.
    """
    if folder := os.environ.get("MATMULD_MODELS"):
        path = Path(folder, repository, name)
        if not path.exists():
            pytest.skip(f"MATMULD_MODELS has no {repository}/{name}")
        return path
    hub = pytest.importorskip("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(repository, name, local_files_only=True))
    except OSError:
        if repository in _unreachable:
            pytest.skip(_unreachable[repository])
    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # a broken transfer raises the HTTP library's own errors
        _unreachable[repository] = f"cannot download {repository}/{name}: {error}"
        pytest.skip(_unreachable[repository])
