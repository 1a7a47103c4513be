"""Groups a product's rows by their expert, with a launch that comes before the product's."""

from __future__ import annotations

import weakref

from tinygrad import UOp, dtypes

import tinytk as tk

from ..bridge import program
from .arguments import Call, View, in_runs
from .indices import Axis, Index
from .templates.elements import at_position
from .templates.packed_product import Groups
from .views import Element

_AT_ONCE = 2048  # rows
# A layer's products have the same keys, and share their lists.
_lists: weakref.WeakValueDictionary[tuple[Element, Axis, tk.Target], UOp] = weakref.WeakValueDictionary()


def grouped(key: Element, rows: Axis, experts: Axis, target: tk.Target) -> Groups[View]:
    """`key` is a row's expert. The last group has the keys that are out of range."""
    shape = experts.size + 1, rows.size + 1
    if (lists := _lists.get((key, experts, target))) is None:
        buffer = UOp.new_buffer(key.tensor.device, shape[0] * shape[1], dtypes.int32)
        written = View(buffer, dtypes.int32, shape, (shape[1], 1), is_read=False, is_written=True)
        call = Call(group_by_key, (written, in_runs(key.tensor)), target, {"rows": rows, "at": key.at})
        launch = program.launch(call.kernel, key.tensor.device, [buffer, key.tensor.contiguous()], [], 8 * rows.size)
        lists = _lists[key, experts, target] = buffer.after(launch)
    counts = View(lists, dtypes.int32, shape[:1], shape[1:])
    return Groups(experts, counts, View(lists, dtypes.int32, (shape[0], rows.size), (shape[1], 1), offset=1))


def group_by_key(ker: tk.Block, lists: tk.Global, keys: tk.Global, *, rows: Axis, at: Index) -> None:
    """Each group's list has its count, and then its rows in order."""
    ker.launch(8)
    last = lists.shape[0] - 1

    def group_of(row: tk.Scalar) -> tk.Scalar:
        key = at_position(keys, at.at({rows: row})).item()
        group: tk.Scalar = tk.where((key >= 0) & (key < last), key, last).cast(dtypes.int32)
        return group

    for group in ker.work(last + 1, persistent=False):
        count = ker.variable(0)
        for span in ker.range(tk.blocks(rows.size, _AT_ONCE)):
            row = span.indices.T
            is_member = (ker.load(tk.apply(group_of, row), wide=True) == group) & (row < rows.size)
            ranks = is_member.cast(dtypes.int32).cumsum(1)
            lists[group, tk.where(is_member, ranks + count, -1)] = row
            count += ranks.max(1).item()
        lists[group, 0] = count
