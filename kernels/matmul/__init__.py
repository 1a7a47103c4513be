from .op import matmul, quantize_fp8

__all__ = ["matmul", "quantize_fp8"]
