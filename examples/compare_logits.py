"""Compares generate.py's logits with those of `transformers` in float32: after the prompt, and at each cached step.

Needs torch and transformers.
"""

from __future__ import annotations

import argparse

from generate import continuation, find
from pretrained import Model

# isort: split
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:", "Once upon a time, in a café by the sea,"]
STEPS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder, or a name on Hugging Face")
    folder = find(parser.parse_args().model)
    theirs = AutoModelForCausalLM.from_pretrained(folder).float()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ours = Model(folder, 64)
    for text in PROMPTS:
        prompt = tokenizer.encode(text)
        tokens, logits = zip(*continuation(ours, prompt, STEPS), strict=True)
        with torch.no_grad():
            want = theirs(torch.tensor([prompt + list(tokens)])).logits[0, len(prompt) - 1 : -1].numpy()
        difference = np.stack(logits) - want
        print(
            f"{text!r}: relative error {np.linalg.norm(difference) / np.linalg.norm(want):.1e}, "
            f"largest difference {np.abs(difference).max():.3f}, "
            f"the same choice {np.sum(want.argmax(-1) == tokens)} times of {STEPS}",
            flush=True,
        )


if __name__ == "__main__":
    main()
