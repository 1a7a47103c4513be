"""AMD's two families. Their streams load ahead through registers, so tiles leave some free."""

from __future__ import annotations

import tinytk as tk


def is_amd(target: tk.Target) -> bool:
    return target.is_gpu and not target.loads_ahead


def is_cdna(target: tk.Target) -> bool:
    return is_amd(target) and target.lanes == 64


def is_rdna(target: tk.Target) -> bool:
    return is_amd(target) and target.lanes == 32
