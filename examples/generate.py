"""Generates text with a pretrained model, through tinytk's attention and a key-value cache."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from pretrained import Model, read_json

# isort: split
import numpy as np
from numpy.typing import NDArray
from tinygrad import Tensor, TinyJit, Variable

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model*.safetensors"]


def find(name: str | None) -> Path:
    """A folder as it is; a name from Hugging Face; with neither, the first of MODELS that can be had."""
    if name is not None and Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    problems = []
    for candidate in [name] if name else MODELS:
        try:
            return Path(snapshot_download(candidate, allow_patterns=FILES))
        except Exception as problem:  # the hub's errors share no narrower base
            problems.append(f"{candidate} is not a folder, and could not be downloaded: {problem}")
    raise ValueError("\n".join(problems))


def as_chat(folder: Path, prompt: str) -> str:
    """An instruction-tuned model expects its own template."""
    settings = folder / "tokenizer_config.json"
    if not settings.exists() or not isinstance(template := read_json(settings).get("chat_template"), str):
        return prompt
    from jinja2.sandbox import SandboxedEnvironment

    messages = [{"role": "user", "content": prompt}]
    return SandboxedEnvironment().from_string(template).render(messages=messages, add_generation_prompt=True)


def continuation(
    model: Model, prompt: list[int], count: int, temperature: float = 0.0, seed: int = 0
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Each new token, with the logits that it was chosen from. The step is compiled once, for every position."""
    step = TinyJit(lambda token, start: model(token, start)[0, 0].realize())
    random = np.random.default_rng(seed)
    logits = model(Tensor([prompt]), 0)[0, -1].numpy()
    for position in range(len(prompt), len(prompt) + count):
        token = int(np.argmax(logits + temperature * random.gumbel(size=logits.shape)))
        yield token, logits
        if position + 1 < len(prompt) + count:
            logits = step(Tensor([[token]]), Variable("start", 1, len(prompt) + count - 1).bind(position)).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", help=f"a folder, or a name on Hugging Face (default: {MODELS[0]}, or failing that {MODELS[1]})"
    )
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.tokens < 1 or not args.prompt:
        parser.error("the prompt must not be empty, and --tokens must be at least 1")
    if args.seed < 0 or not 0 <= args.temperature < math.inf:
        parser.error("--seed and --temperature must be finite, and at least 0")
    try:
        from tokenizers import Tokenizer

        folder = find(args.model)
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8-sig")).compile()
        prompt = tokenizer.encode(as_chat(folder, args.prompt)).ids
        model = Model(folder, len(prompt) + args.tokens)
    except ImportError as problem:
        sys.exit(f"error: {problem}. Run: pip install '.[examples]'")
    except (OSError, ValueError) as problem:
        sys.exit(f"error: {problem}")
    ends = np.ravel(model.config.get("eos_token_id"))
    tokens = []
    shown = ""
    for token, _ in continuation(model, prompt, args.tokens, args.temperature, args.seed):
        if token in ends:
            break
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # a character may take several tokens
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()


if __name__ == "__main__":
    main()
