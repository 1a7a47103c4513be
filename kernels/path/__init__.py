from .op import path_attention, path_attention_step

__all__ = ["path_attention", "path_attention_step"]
