"""Groups a product's rows by their expert, with a launch that comes before the product's."""

from __future__ import annotations

from tinygrad import Tensor, dtypes

import tinytk as tk

from .arguments import View, in_rows
from .indices import Axis, Index
from .templates.packed_product import Groups
from .views import Element

_AT_ONCE = 2048  # rows


def grouped(key: Element, rows: Axis, experts: Axis, start: Element, depth: int) -> Groups[View]:
    """`key` is a row's expert, and `start` is where its operand begins. The last group has the keys out of range."""
    operand, source = in_rows(start, depth)
    lists = tk.Output((experts.size + 1, 2 * rows.size + 1), dtypes.int32)
    (listed,) = group_by_key(lists, Tensor(key.tensor).flatten(), rows=rows, key_at=key.at, source=source)

    def columns(first: int, count: int) -> View:
        return View(listed.uop.base, dtypes.int32, (experts.size + 1, count), (2 * rows.size + 1, 1), first)

    return Groups(experts, columns(0, 1), columns(1, rows.size), columns(1 + rows.size, rows.size), operand)


@tk.kernel
def group_by_key(ker: tk.Block, lists: tk.Global, keys: tk.Global, *, rows: Axis, key_at: Index, source: Index) -> None:
    """Each group's list has its count, then room for its rows in order, and then room for each one's `source`."""
    ker.launch(8)
    last = lists.shape[0] - 1
    for group in ker.work(last + 1, persistent=False):
        count = ker.variable(0)
        for span in ker.range(tk.blocks(rows.size, _AT_ONCE)):
            row = span.indices.T
            key = ker.load(keys[row * 0 + key_at.at({rows: row})], wide=True)
            is_member = (tk.where((key >= 0) & (key < last), key, last) == group) & (row < rows.size)
            ranks = is_member.cast(dtypes.int32).cumsum(1)
            places = tk.where(is_member, ranks + count, -1 - rows.size)
            lists[group, places] = row
            lists[group, places + rows.size] = row * 0 + source.at({rows: row})
            count += ranks.max(1).item()
        lists[group, 0] = count
