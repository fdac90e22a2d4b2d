"""A moment of the soak, and proof that its checks notice a wrong reply."""

import json
import sys

import numpy as np
import pytest

from harness import ROOT, run
from soak.answers import Answers, WrongReply


def test_a_short_soak_passes(backend, tmp_path):
    flags = [
        "--seconds",
        6,  # the library is tried a second at a time, and a flood may have a whole try refused
        "--rounds",
        1,
        "--seed",
        1,
        "--backend",
        backend,
        "--report",
        tmp_path / "r.json",
    ]
    result = run(sys.executable, "-m", "soak", *flags, env={"PYTHONPATH": ROOT / "tests"}, timeout=170)
    assert result.returncode == 0, result.stdout + result.stderr
    (figures,) = json.loads((tmp_path / "r.json").read_text())["rounds"]
    assert min(figures[name] for name in ("rows", "rude", "floods", "reloads")) > 0


@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_one_wrong_bit_or_version_is_noticed(start_daemon, tmp_path):
    answers = Answers("cpu", tmp_path)
    with start_daemon(answers.config(0)).connect() as wire:
        answers.learn(wire, "odd", answers.weights["odd"])
        question = answers.question(np.random.default_rng(1), 9, ("odd",))
        wire.send_gemm(question.rows(), **question.fields)
        reply = wire.receive().check()
    answers.check(question, reply["version"], reply.payload)
    with pytest.raises(WrongReply, match="1 wrong bits"):
        answers.check(question, reply["version"], reply.payload[:-1] + bytes([reply.payload[-1] ^ 1]))
    with pytest.raises(WrongReply, match="never served"):
        answers.check(question, "0" * 16, reply.payload)
