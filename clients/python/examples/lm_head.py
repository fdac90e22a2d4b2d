"""Generates text with distilgpt2 on the CPU, first as it comes and then with its LM head in the daemon.

usage: lm_head.py [cuda|cpu] [MODEL]
"""

import sys
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import matmuld
import matmuld.torch


def generate(model: Any, tokenizer: Any) -> str:
    prompt = tokenizer("The fastest way to multiply two matrices is", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return str(tokenizer.decode(tokens[0]))


def main(backend: Any = "cuda", name: str = "distilbert/distilgpt2") -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name)
    print(repr(generate(model, tokenizer)))
    with matmuld.serve({"head": model.lm_head.weight}, backend=backend) as client:
        model.lm_head = matmuld.torch.Linear.from_linear(model.lm_head, client, "head")
        before = client.stats()["requests"]
        print(repr(generate(model, tokenizer)))
        print(client.stats()["requests"] - before, "requests")


if __name__ == "__main__":
    main(*sys.argv[1:])
