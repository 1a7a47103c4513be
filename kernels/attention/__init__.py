from .op import flash_attention
from .switch import replace_tinygrad_attention

__all__ = ["flash_attention", "replace_tinygrad_attention"]
