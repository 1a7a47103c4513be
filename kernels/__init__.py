"""The ops. Each is written in the tile language, forward and backward."""

from .attention import BlockMask, flash_attention, replace_tinygrad_attention
from .conv import causal_conv1d
from .delta import delta_rule
from .hgrn import hgrn
from .linear_attention import linear_attention
from .matmul import matmul, quantize_fp8
from .path import path_attention, path_attention_step
from .swiglu import swiglu, swiglu_backward

__all__ = [
    "BlockMask",
    "causal_conv1d",
    "delta_rule",
    "flash_attention",
    "hgrn",
    "linear_attention",
    "matmul",
    "path_attention",
    "path_attention_step",
    "quantize_fp8",
    "replace_tinygrad_attention",
    "swiglu",
    "swiglu_backward",
]
