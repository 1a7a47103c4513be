"""A tile language over tinygrad's UOps. The ops written in it are in `tinytk.kernels`."""
from . import _environment  # noqa: F401  (it must run before anything else imports tinygrad's compilers)

# isort: split
from .bridge.kernel import Kernel, Resources, kernel
from .bridge.op import Op, op
from .bridge.output import Output
from .bridge.placement import Placement, placement
from .errors import KernelError, SimulationError, TargetError
from .language.block import Block
from .language.functions import apply, exp, exp2, log, log2, maximum, minimum, sigmoid, sqrt, tanh, uniform, where
from .language.global_memory import Global
from .language.registers import RegisterTile
from .language.scalar import Int, Scalar
from .language.scans import scan
from .language.scope import Scope
from .language.shared_memory import SharedTile
from .language.spans import Blocks, Span, blocks
from .language.streams import Stream
from .language.tile import Tile
from .targets.base import Target
from .targets.choose import target_for, use_target

__all__ = [
    "Block", "Blocks", "Global", "Int", "Kernel", "KernelError", "Op", "Output", "Placement", "RegisterTile", "Resources", "Scalar", "Scope", "SharedTile",
    "SimulationError", "Span", "Stream", "Target", "TargetError", "Tile", "apply", "blocks", "exp", "exp2", "kernel", "log", "log2",
    "maximum", "minimum", "op", "placement", "scan", "sigmoid", "sqrt", "tanh", "target_for", "uniform", "use_target", "where",
]
