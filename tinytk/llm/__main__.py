"""Runs tinygrad's program with its own flags. Ours are the kernels, the address, and the errors."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tinytk as tk

from ..adapter.llm import realize_tables, supply_missing_kernels
from .files import BadInput, explaining, located
from .hybrid import delta_layers

_CHUNK = 512  # tokens of a prompt. More would be little faster, and their activations take memory


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, usage=argparse.SUPPRESS, allow_abbrev=False)
    parser.add_argument_group("tinytk's options").add_argument(
        "--host", default="127.0.0.1", help="where --serve listens (default %(default)s). The server has no password"
    )
    ours, theirs = parser.parse_known_args()
    sys.argv = ["python -m tinytk.llm", *theirs]
    try:
        with tk.accelerate():
            _run(ours.host)
    except BadInput as problem:
        sys.exit(f"error: {problem}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        if {"-h", "--help"} & set(theirs):
            print(f"\n{parser.format_help()}", end="")


def _run(host: str) -> None:
    supply_missing_kernels()
    from tinygrad.llm import cli

    from_gguf, server = cli.Transformer.from_gguf, cli.LLMServer

    def loaded(path: Path, max_context: int) -> tuple[Any, dict[str, Any]]:
        if max_context < 2:
            raise BadInput(f"--max_context must be at least 2, got {max_context}")
        with explaining(path):
            model, metadata = from_gguf(path, max_context)
            cli.SimpleTokenizer({}, {}, metadata["tokenizer.ggml.pre"])  # refuses a preset that it does not know
        realize_tables(model)
        patches.enter_context(delta_layers(model))
        _wrap_generate(model)
        return model, metadata

    def listening(address: tuple[str, int], *arguments: Any) -> Any:
        try:
            with contextlib.redirect_stdout(None):  # it would name 127.0.0.1 whatever the host, and before it listens
                started = server((host, address[1]), *arguments)
        except (OSError, OverflowError) as problem:
            raise BadInput(f"cannot listen on {host}:{address[1]}: {problem}") from None
        print(f"listening on http://{host}:{address[1]}", flush=True)
        return started

    with (
        contextlib.ExitStack() as patches,
        mock.patch.multiple(cli, fetch=located, LLMServer=listening),
        mock.patch.object(cli.Transformer, "from_gguf", loaded),
    ):
        cli.main()


def _wrap_generate(model: Any) -> None:
    """It refuses a prompt that is too long, and takes any other in large chunks."""
    generate = model.generate

    def checked(tokens: list[int], **options: Any) -> Iterator[int]:
        if len(tokens) >= model.max_context:
            raise BadInput(
                f"the chat has {len(tokens)} tokens, and the context holds {model.max_context}. See --max_context"
            )
        stream: Iterator[int] = generate(tokens, min(_CHUNK, model.max_context), **options)
        return stream

    model.generate = checked


if __name__ == "__main__":
    main()
