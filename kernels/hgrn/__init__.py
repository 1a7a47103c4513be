from .op import hgrn

__all__ = ["hgrn"]
