"""Training's whole state, in one safetensors file."""

from __future__ import annotations

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from layers import Settings
from tinygrad import Tensor, nn

FORMAT = 1


class Progress(NamedTuple):
    settings: Settings
    options: dict[str, Any]  # the flags that a resumed run keeps unless it is given others
    losses: list[float]  # one for each step so far


def save(path: Path, progress: Progress, state: dict[str, Tensor]) -> None:
    """The file at `path` is whole at every moment. State that is not finite raises instead of replacing it."""
    notes = {"format": FORMAT, "settings": dataclasses.asdict(progress.settings), "options": progress.options}
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    arrays["losses"] = np.array(progress.losses, np.float32)
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise FloatingPointError(f"{broken[0]} is no longer finite")
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft, ordinary = Path(folder, "draft"), Path(folder, "ordinary")
        tensors = {name: Tensor(x, device="NPY") for name, x in arrays.items()}
        nn.state.safe_save(tensors, str(draft), {"tinytk": json.dumps(notes)})
        ordinary.touch()
        shutil.copymode(path if path.exists() else ordinary, draft)  # tinygrad makes it executable
        draft.replace(path)


def _open(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with path.open("rb") as file:
        header_bytes, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
    if not 0 < header_bytes <= size - 8:
        raise ValueError
    _, start, header = nn.state.safe_load_metadata(Tensor(path))
    notes = json.loads(header.pop("__metadata__")["tinytk"])
    if start + max(entry["data_offsets"][1] for entry in header.values()) != size:
        raise ValueError
    return notes, nn.state.safe_load(path)


def read_progress(path: Path) -> Progress:
    try:
        notes, tensors = _open(path)
        if notes["format"] <= FORMAT:
            return Progress(Settings(**notes["settings"]), notes["options"], tensors["losses"].numpy().tolist())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError("it is damaged, or not a checkpoint of train.py") from None
    raise ValueError(f"it has format {notes['format']}, from a later tinytk; this one reads up to {FORMAT}")


def restore(path: Path, state: dict[str, Tensor]) -> None:
    saved = _open(path)[1]
    for name, tensor in state.items():
        if name not in saved or (saved[name].shape, saved[name].dtype) != (tensor.shape, tensor.dtype):
            raise ValueError(f"its {name} is missing, or does not fit its own settings")
        tensor.replace(Tensor(saved[name].numpy()).to(tensor.device).contiguous())
    Tensor.realize(*state.values())
