"""Trains a small transformer through tinytk's flash attention, on the GPU if there is one."""
from __future__ import annotations

import argparse
import json
from pathlib import Path

from tinytk.kernels import flash_attention

# isort: split
import numpy as np
import text
from model import Transformer
from tinygrad import Context, Device, Tensor, TinyJit, nn
from tinygrad.helpers import trange


def positive(given: str) -> int:
    if int(given) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {given}")
    return int(given)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file to learn (default: Python's language reference)")
    parser.add_argument("--baseline", action="store_true", help="use tinygrad's own attention")
    for name, default in {"steps": 200, "batch": 8, "length": 128, "layers": 2, "width": 64, "heads": 2}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--losses", type=Path, help="write each step's loss to this JSON file")
    args = parser.parse_args()
    try:
        data = text.load(args.text)
    except (OSError, ValueError) as problem:
        parser.error(f"cannot read {args.text}: {problem}")
    if len(data) <= args.length or args.width % args.heads:
        parser.error(f"the text ({len(data)} bytes) must be longer than --length, and --heads must divide --width")

    Tensor.manual_seed(args.seed)
    model, random = Transformer(args.layers, args.width, args.heads, args.length), np.random.default_rng(args.seed)
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), lr=3e-3)
    attention = Tensor.scaled_dot_product_attention if args.baseline else flash_attention

    @TinyJit
    @Context(TRAINING=1)
    def step(tokens: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(tokens[:, :-1], attention).sparse_categorical_crossentropy(tokens[:, 1:]).backward()
        return loss.realize(*optimizer.schedule_step())

    print(f"Training on {Device.DEFAULT}. The first two steps compile the kernels.")
    losses = []
    for _ in (progress := trange(args.steps)):
        starts = random.integers(len(data) - args.length, size=(args.batch, 1))
        losses.append(step(Tensor(data[starts + np.arange(args.length + 1)].astype(np.int32))).item())
        progress.set_description(f"loss {losses[-1]:.3f}")
    print(f"loss {losses[0]:.3f} -> {np.mean(losses[-10:]):.3f}")
    if args.losses:
        args.losses.write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
