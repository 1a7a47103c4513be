from .assign import assign_layouts, find_layout

__all__ = ["assign_layouts", "find_layout"]
