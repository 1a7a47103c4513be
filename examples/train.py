"""Trains a byte-level language model on tinytk's kernels, on the GPU if there is one, and samples from it."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import SupportsFloat

import tinytk

# isort: split
import checkpoint
import numpy as np
import text
from layers import Settings
from mixers import MIXERS
from model import LanguageModel
from numpy.typing import NDArray
from sampling import sample
from tinygrad import Context, Device, nn
from tinygrad.engine.worker import terminate_worker_pool  # noqa: TID251  (there is no public way)
from tinygrad.helpers import tqdm
from trainer import Trainer

OPTIONS = {"batch": 8, "seed": 0, "rate": 3e-3}  # kept in a checkpoint
SHAPE = "layers", "width", "heads", "length"
HELD_OUT_SHARE, HELD_OUT_BATCHES = 0.05, 4
IS_DEVICE_GIVEN = bool(os.environ.get("DEV") or os.environ.get("TINYTK_TARGET"))  # later, tinygrad sets DEV itself
LARGEST_HEAD = {"attention": 256, "delta": 256, "linear": 256, "path": 128}


def at_least(lowest: int) -> Callable[[str], int]:
    def integer(given: str) -> int:
        if int(given) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, got {given}")
        return int(given)

    return integer


def rate(given: str) -> float:
    if not 0 < float(given) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {given}")
    return float(given)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a text file to learn (default: the checkpoint's, or Python's language reference)")
    add("--mixer", choices=MIXERS, help=f"default: {Settings.mixer}")
    add("--baseline", action="store_true", help="run the same model without tinytk")
    add("--steps", type=at_least(0), default=200, help="in all, counting a checkpoint's (default: %(default)s)")
    for name in SHAPE:
        add(f"--{name}", type=at_least(1), help=f"default: {getattr(Settings, name)}")
    for name, kind in ("batch", at_least(1)), ("seed", at_least(0)):
        add(f"--{name}", type=kind, help=f"default: {OPTIONS[name]}")
    add("--rate", type=rate, help=f"the learning rate (default: {OPTIONS['rate']})")
    add("--devices", type=at_least(1), default=1, help="how many to divide each batch among (default: %(default)s)")
    add("--checkpoint", type=Path, help="a safetensors file to save to, and to resume from if it exists")
    add(
        "--every",
        type=at_least(1),
        default=100,
        help="steps between held-out losses and checkpoints (default: %(default)s)",
    )
    add("--prompt", default="The ", help="the text that the sample continues (default: %(default)r)")
    add("--generate", type=at_least(0), default=200, help="bytes to sample after training (default: %(default)s)")
    add("--losses", type=Path, help="write each step's loss to this JSON file")
    return parser


def starting_point(args: argparse.Namespace) -> checkpoint.Progress:
    """The flags, over the checkpoint's values, over the defaults."""
    shape, options = (
        {name: value for name in names if (value := getattr(args, name)) is not None}
        for names in (("mixer", *SHAPE), OPTIONS)
    )
    if args.checkpoint is None or not args.checkpoint.exists():
        if args.checkpoint and not args.steps:
            raise ValueError(f"{args.checkpoint} does not exist, and --steps 0 would not make it")
        return checkpoint.Progress(Settings(**shape), OPTIONS | options, [])
    try:
        saved = checkpoint.read_progress(args.checkpoint)
    except (OSError, ValueError) as problem:
        raise ValueError(f"cannot resume from {args.checkpoint}: {problem}") from None
    if changed := [name for name, value in shape.items() if value != getattr(saved.settings, name)]:
        raise ValueError(
            f"{args.checkpoint} holds a model with --{changed[0]} {getattr(saved.settings, changed[0])}. "
            "Leave that flag out, or name another file"
        )
    return saved._replace(options=saved.options | options)


def read_text(args: argparse.Namespace, progress: checkpoint.Progress) -> tuple[NDArray[np.uint8], text.Source]:
    """The one that --text names, or else the one that the checkpoint learned."""
    learned, path = progress.source, args.text
    if path is None and learned is not None and learned.path is not None:
        path = Path(learned.path)
        if not path.exists():
            raise ValueError(f"{args.checkpoint} was trained on {path}, which is gone. Give its new place with --text")
    try:
        data = text.load(path)
    except (OSError, ValueError) as problem:
        raise ValueError(f"cannot read {path}: {problem}") from None
    if len(data) <= progress.settings.length:
        raise ValueError(f"the text ({len(data)} bytes) must be longer than --length ({progress.settings.length})")
    source = text.source_of(path, data)
    if learned is not None and learned.sha256 != source.sha256:
        now, before = (each.path or "the default text" for each in (source, learned))
        change = "which has changed since" if now == before else f"and now goes on with another text, {now}"
        print(f"warning: {args.checkpoint} was trained on {before}, {change}.", file=sys.stderr)
    return data, source


def check(args: argparse.Namespace, progress: checkpoint.Progress) -> None:
    settings, batch = progress.settings, progress.options["batch"]
    if (largest := LARGEST_HEAD.get(settings.mixer)) and settings.width % settings.heads:
        raise ValueError(f"--heads ({settings.heads}) must divide --width ({settings.width})")
    if largest and not args.baseline and settings.width // settings.heads > largest:
        raise ValueError(
            f"--width over --heads must be at most {largest} for {settings.mixer}, "
            f"got {settings.width // settings.heads}"
        )
    if batch % args.devices:
        raise ValueError(f"--devices ({args.devices}) must divide --batch ({batch})")
    if args.devices > 1 and Device.DEFAULT != "CPU" and (present := Device.default.count()) < args.devices:
        raise ValueError(f"--devices is {args.devices}, but there are only {present} of kind {Device.DEFAULT}")
    outputs = [path for path in (args.checkpoint, args.losses) if path]
    for path in (path for path in outputs if path is args.losses or args.steps > len(progress.losses)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: it must be a file, in a folder that exists and can be written")
    learned = args.text or (progress.source and progress.source.path)
    files = [Path(path).resolve() for path in (*outputs, learned) if path]
    if len(set(files)) < len(files):
        raise ValueError("--text, --checkpoint and --losses must be different files")


def windows(data: NDArray[np.uint8], starts: NDArray[np.int64], length: int) -> NDArray[np.int32]:
    return data[starts[..., None] + np.arange(length + 1)].astype(np.int32)


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step end, so that what is saved is consistent. A second stops at once."""
    requested = threading.Event()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def request(number: int, _: object) -> None:
        requested.set()
        signal.signal(number, usual[signal.Signals(number)])

    # A SIGTERM to the whole group would kill tinygrad's idle compilers, and their pool would then hang at exit.
    terminate_worker_pool()
    for number in usual:
        signal.signal(number, request)
    try:
        with Context(PARALLEL=0):
            yield requested
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def finite(loss: SupportsFloat) -> float:
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss is {loss}")
    return float(loss)


def train(trainer: Trainer, progress: checkpoint.Progress, data: NDArray[np.uint8], args: argparse.Namespace) -> bool:
    """Adds to `progress.losses`, and says whether it got to the end.

    A step's batch depends only on the seed and the step's number.
    """
    length, batch, losses = progress.settings.length, progress.options["batch"], progress.losses
    held = max(int(len(data) * HELD_OUT_SHARE), length + 1) if len(data) >= 4 * (length + 1) else 0
    seen, unseen = data[: len(data) - held], data[len(data) - held :]
    held_out_starts = np.linspace(0, held - length - 1, HELD_OUT_BATCHES * batch if held else 0, dtype=int)
    held_out = windows(unseen, held_out_starts.reshape(-1, batch), length)
    if not held:
        print("The text is too short to hold any out.")

    def held_out_loss() -> str:
        return f", held-out loss {finite(np.mean([trainer.loss(tokens) for tokens in held_out])):.3f}" if held else ""

    seconds, stop = [], threading.Event()
    with contextlib.ExitStack() as stack:
        for step in (bar := tqdm(range(len(losses), args.steps), disable=not sys.stderr.isatty())):
            random = np.random.default_rng([progress.options["seed"], step])
            starts = random.integers(len(seen) - length, size=batch)
            start = time.perf_counter()
            losses.append(finite(trainer.step(windows(seen, starts, length))))
            seconds.append(time.perf_counter() - start)
            status = f"loss {losses[-1]:.3f}"
            if len(seconds) == 1:
                # A signal would kill the compilers too, so all compiling comes before signals are caught.
                held_out_loss()
                stop = stack.enter_context(stop_requests())
            else:
                recent = seconds[1:][-20:]
                status += f", {batch * length * len(recent) / sum(recent):,.0f} tokens/s"
            bar.set_description(status)
            stopping = stop.is_set()
            if len(losses) % args.every == 0 or len(losses) == args.steps or stopping:
                status += held_out_loss()
                if args.checkpoint:
                    checkpoint.save(args.checkpoint, progress, trainer.state())
                print("\r\033[K" * sys.stderr.isatty(), end="", file=sys.stderr, flush=True)
                print(f"step {len(losses)}: {status}" + ", saved" * bool(args.checkpoint), flush=True)
            if stopping:
                return False
    return True


def settle_on_a_device() -> None:
    """Where the default GPU has no target, as on a Mac, the CPU will do. A device that was asked for is kept."""
    try:
        tinytk.target_for(None)
    except tinytk.TargetError as problem:
        if Device.DEFAULT == "CPU" or IS_DEVICE_GIVEN:
            raise
        print(f"{str(problem).split('. ')[0]}, so this runs on the CPU.")
        os.environ["DEV"] = "CPU"  # for tinygrad's child processes
        Context(DEV="CPU").__enter__()


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    data = None
    try:
        progress = starting_point(args)
        if args.steps > len(progress.losses):  # sampling needs no text
            data, source = read_text(args, progress)
            progress = progress._replace(source=source)
        if not args.baseline:
            settle_on_a_device()
        check(args, progress)
    except (ValueError, tinytk.TargetError) as problem:
        parser.error(str(problem))
    with contextlib.nullcontext() if args.baseline else tinytk.accelerate():
        run(parser, args, progress, data)


def run(
    parser: argparse.ArgumentParser,
    args: argparse.Namespace,
    progress: checkpoint.Progress,
    data: NDArray[np.uint8] | None,
) -> None:
    model = LanguageModel(progress.settings, args.baseline, progress.options["seed"])
    trainer = Trainer(model, progress.options["rate"], args.devices)
    if progress.losses:
        try:
            checkpoint.restore(args.checkpoint, trainer.state())
        except ValueError as problem:
            parser.error(f"cannot resume from {args.checkpoint}: {problem}")
        print(f"Resuming {args.checkpoint} after step {len(progress.losses)}.")
    weights = sum(weight.numel() for weight in nn.state.get_parameters(model))
    where = f"{args.devices} x {Device.DEFAULT}" if args.devices > 1 else Device.DEFAULT
    print(f"{progress.settings.mixer}, {weights:,} weights, on {where}.", end=" ")
    print("The first step compiles the kernels.", flush=True)
    try:
        finished = data is None or train(trainer, progress, data, args)
    except FloatingPointError as problem:
        sys.exit(f"\nAfter step {len(progress.losses)} {problem}, so nothing more is saved. Try a lower --rate")
    except KeyboardInterrupt:
        sys.exit("\nStopped, without saving.")
    if args.losses:
        args.losses.write_text(json.dumps(progress.losses))
    if not finished:
        sys.exit("Stopped." + " Run the same command to go on." * bool(args.checkpoint))
    if progress.losses:
        print(f"loss {progress.losses[0]:.3f} -> {np.mean(progress.losses[-10:]):.3f}")
    if args.generate:
        prompt = text.normalised(args.prompt).encode(errors="replace")
        print(f"\n{text.printable(prompt + bytes(sample(model, prompt, args.generate, progress.options['seed'])))}")


if __name__ == "__main__":
    main()
