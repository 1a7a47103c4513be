"""Opens safetensors files, whose size tinygrad does not check."""

from __future__ import annotations

from pathlib import Path

from tinygrad import Tensor, nn


def load(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and the tensors."""
    with path.open("rb") as file:
        header_bytes, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
    try:
        if 0 < header_bytes <= size - 8:
            _, start, header = nn.state.safe_load_metadata(Tensor(path))
            metadata = header.pop("__metadata__", {})
            if start + max(entry["data_offsets"][1] for entry in header.values()) == size:
                return metadata, nn.state.safe_load(path)
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise ValueError(f"{path} is cut short or damaged. Copy or download it again")
