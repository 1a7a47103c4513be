"""Training's whole state, in one safetensors file."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensor_files
from layers import Settings
from text import Source
from tinygrad import Tensor, nn

FORMAT = 1


class Progress(NamedTuple):
    settings: Settings
    options: dict[str, Any]  # the flags that a resumed run keeps unless it is given others
    losses: list[float]  # one for each step so far
    source: Source | None = None  # which a checkpoint need not have


def save(path: Path, progress: Progress, state: dict[str, Tensor]) -> None:
    """The file at `path` is whole at every moment. State that is not finite raises instead of replacing it."""
    notes = {"format": FORMAT, "settings": dataclasses.asdict(progress.settings), "options": progress.options}
    if progress.source is not None:
        notes["text"] = progress.source._asdict()
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    arrays["losses"] = np.array(progress.losses, np.float32)
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise FloatingPointError(f"{broken[0]} is no longer finite")
    path = path.resolve()
    with _folder_beside(path) as folder:
        draft, ordinary = Path(folder, "draft"), Path(folder, "ordinary")
        tensors = {name: Tensor(x, device="NPY") for name, x in arrays.items()}
        nn.state.safe_save(tensors, str(draft), {"tinytk": json.dumps(notes)})
        ordinary.touch()
        shutil.copymode(path if path.exists() else ordinary, draft)  # tinygrad makes it executable
        draft.replace(path)


@contextlib.contextmanager
def _folder_beside(path: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next save removes what a killed one left."""
    folder = path.with_name(f".{path.name[:60]}.saving")
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def read_progress(path: Path) -> Progress:
    try:
        metadata, tensors = tensor_files.load(path)
        notes = json.loads(metadata["tinytk"])
        if notes["format"] <= FORMAT:
            source = Source(**notes["text"]) if "text" in notes else None
            return Progress(Settings(**notes["settings"]), notes["options"], tensors["losses"].numpy().tolist(), source)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError("it is damaged, or not a checkpoint of train.py") from None
    raise ValueError(f"it has format {notes['format']}, from a later tinytk; this one reads up to {FORMAT}")


def restore(path: Path, state: dict[str, Tensor]) -> None:
    saved = tensor_files.load(path)[1]
    for name, tensor in state.items():
        if name not in saved or (saved[name].shape, saved[name].dtype) != (tensor.shape, tensor.dtype):
            raise ValueError(f"its {name} is missing, or does not fit its own settings")
        tensor.replace(Tensor(saved[name].numpy()).to(tensor.device).contiguous())
    Tensor.realize(*state.values())
