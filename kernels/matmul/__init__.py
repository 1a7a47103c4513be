from .op import matmul

__all__ = ["matmul"]
