from .op import delta_rule

__all__ = ["delta_rule"]
