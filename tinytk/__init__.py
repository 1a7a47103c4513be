"""A tile language over tinygrad's UOps. The ops written in it are in `tinytk.kernels`."""

from . import adapter  # noqa: F401  (first, since it checks tinygrad's version)
from .bridge.in_place import InPlace
from .bridge.kernel import Kernel, Resources, kernel
from .bridge.main_loop import MainLoop
from .bridge.op import Op, op
from .bridge.output import Output
from .bridge.placement import Placement, placement
from .errors import Disagreement, KernelError, SimulationError, TargetError
from .ir.scalar import Int, Scalar
from .ir.target import Target
from .language.block import Block
from .language.cluster import Cluster
from .language.functions import (
    abs,
    apply,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fmod,
    log,
    log2,
    maximum,
    minimum,
    reduce,
    round,
    rsqrt,
    scan,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
    where,
)
from .language.global_memory import Global
from .language.inlined import Inlined, Read, inline
from .language.random_numbers import threefry, uniform
from .language.rows import apply_rows
from .language.scope import Scope
from .language.selection import concatenate, topk
from .language.shared_memory import SharedTile
from .language.spans import Blocks, Span, blocks
from .language.streams import Stream
from .language.tile import RegisterTile, Tile
from .language.variable import Variable
from .targets import toolchain as _toolchain
from .targets.choose import target_for, use_target

from .rewrite.switch import Switch, accelerate  # isort: skip  (last, since its kernels are written with the above)

_toolchain.offer_wheels()
_toolchain.explain_failures()

__all__ = [
    "Block", "Blocks", "Cluster", "Disagreement", "Global", "InPlace", "Inlined", "Int", "Kernel", "KernelError",
    "MainLoop", "Op", "Output", "Placement", "Read", "RegisterTile", "Resources", "Scalar", "Scope", "SharedTile",
    "SimulationError", "Span", "Stream", "Switch", "Target", "TargetError", "Tile", "Variable", "abs", "accelerate",
    "apply", "apply_rows", "blocks", "concatenate", "cos", "erf", "exp", "exp2", "floor", "fmod", "inline", "kernel",
    "log", "log2", "maximum", "minimum", "op", "placement", "reduce", "round", "rsqrt", "scan", "sigmoid", "sin",
    "sqrt", "tanh", "target_for", "threefry", "topk", "trunc", "uniform", "use_target", "where",
]  # fmt: skip
