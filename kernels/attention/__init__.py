from .block_mask import BlockMask
from .op import flash_attention
from .switch import replace_tinygrad_attention

__all__ = ["BlockMask", "flash_attention", "replace_tinygrad_attention"]
