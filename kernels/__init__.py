"""The ops. Each is written in the tile language, forward and backward."""
from .attention import flash_attention

__all__ = ["flash_attention"]
