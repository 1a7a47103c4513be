"""Each pass alone: what it decides about a small record."""
import re
from dataclasses import replace

import pytest

import tinytk as tk
from tinytk.bridge import program
from tinytk.errors import DoesNotFit
from tinytk.ir import planned, statements
from tinytk.ir.statements import walk
from tinytk.passes import grid, layouts, roles, shared_memory, waits
from tinytk.targets.choose import family_of

from .support import BF16, F32, traced

# isort: split
from tinygrad import Context, Tensor


def arguments():
    return tk.Output((1024, 64), F32), Tensor.empty(1024, 64, dtype=BF16)


def before(name, function, target="sm_90"):
    """The record that the named pass gets, and the target's hardware."""
    (kernel,) = traced(target, lambda: tk.kernel(function)(*arguments()))
    records = program.after_each_pass(kernel)
    return list(records.values())[list(records).index(name) - 1], family_of(kernel.target).hardware


def kinds(body, *wanted):
    return [type(statement).__name__ for statement in walk(body) if isinstance(statement, wanted)]


def square(ker, out, x):
    for rows in ker.work(tk.blocks(1024, 64)):
        with ker.fetch(x[rows]) as tile:
            first, second = ker.mma(tile, tile), ker.mma(tile, tile.T)
            out[rows] = first * 2 + second


def test_the_record_is_the_same_for_any_gpu():
    def recorded(target):
        with Context(DEV="NULL"), tk.use_target(target):
            return tk.kernel(square).passes(*arguments())

    hopper, radeon = recorded("sm_90"), recorded("gfx1100")
    assert list(hopper) == ["record", "exits", "grid", "layouts", "shared memory", "waits", "roles"]
    assert hopper["record"] == radeon["record"] and len(set(hopper.values())) == 6 and radeon["roles"] == radeon["shared memory"]
    assert re.search(rf"Product\(r0, s0, s0, accumulate=False\)  # test_passes.py:{square.__code__.co_firstlineno + 3}", hopper["record"])


@pytest.mark.parametrize("target, multiprocessors, blocks", [("sm_90", 5, 5), ("sm_90", 132, 16), ("sm_80", 5, 16), ("cpu", 1, 1)])
def test_the_grid_keeps_blocks_only_for_loading_warps(target, multiprocessors, blocks):
    record, hardware = before("grid", square, target)
    result = grid.plan_grid(replace(record, target=replace(record.target, multiprocessors=multiprocessors)), hardware)
    assert result.blocks == blocks and kinds(result.body, statements.Nested) == ["Loop"]


@pytest.mark.parametrize("wide, moves", [(False, []), (True, ["Share"])])
def test_a_tile_in_another_layout_goes_through_shared_memory(wide, moves):
    def add(ker, out, x):
        out[:64] = ker.load(x[:64]) + ker.load(x[64:128], wide=wide)

    result = layouts.assign_layouts(*before("layouts", add))
    (statement,) = (each for each in result.body if isinstance(each, statements.Map))
    assert kinds(result.body, statements.Share) == moves
    assert {result.formats[tile].layout for tile in statement.operands} == {result.formats[statement.result].layout}


@pytest.mark.parametrize("axis, steps", [(1, ["ReduceInThread", "ReduceInWarp"]), (0, ["ReduceInThread", "ReduceInWarp", "Share", "ReduceInThread"])])
def test_a_reduction_crosses_warps_only_if_its_axis_does(axis, steps):
    result = layouts.assign_layouts(*before("layouts", lambda ker, out, x: out[:64].store(x[:64].sum(axis))))
    assert kinds(result.body, planned.ReduceInThread, planned.ReduceInWarp, statements.Share, statements.Reduce) == steps


def test_shared_memory_takes_the_fastest_plan_that_fits():
    def transposes(ker, out, x):
        tile = ker.zeros(64, 64)
        for _ in ker.range(4):
            tile.assign(ker.share(ker.load(ker.share(tile).T)).T)

    record, hardware = before("shared memory", transposes)

    def within(kilobytes):
        small = replace(record, target=replace(record.target, shared_bytes=kilobytes * 1024))
        result = shared_memory.plan_shared_memory(small, hardware, lambda record, plan: record)
        return result.shared_bytes // 1024, kinds(result.body, planned.Alternate, statements.Sync)

    assert within(64) == (64, ["Alternate"] * 2) and within(63) == (16, ["Sync"] * 2)
    with pytest.raises(DoesNotFit, match="16384 bytes"):
        within(15)


def test_each_product_is_waited_for_where_it_is_first_needed():
    result = waits.place_waits(before("waits", square)[0], lambda record, product: True)
    order = kinds(result.body, planned.StartProduct, planned.WaitForProducts, statements.Map, planned.ProxyFence)
    assert order == ["StartProduct", "StartProduct", "WaitForProducts", "Map", "WaitForProducts", "Map"]
    assert [each.newer for each in walk(result.body) if isinstance(each, planned.WaitForProducts)] == [1, 0]


@pytest.mark.parametrize("stages, scales, newer", [(3, False, [0, 1, 0]), (2, False, [0]), (3, True, [0])])
def test_a_product_outlasts_its_step_only_in_a_plain_sum_with_stages_to_spare(stages, scales, newer):
    def gram(ker, out, x):
        total = ker.zeros(64, 64)
        for _, (tile,) in ker.pipeline(tk.blocks(1024, 64), x, stages=stages):
            ker.mma(tile.T, tile, into=total)
            if scales:
                total *= 0.5
        out[:64] = total

    result = waits.place_waits(before("waits", gram)[0], lambda record, product: True)
    assert [each.newer for each in walk(result.body) if isinstance(each, planned.WaitForProducts)] == newer


@pytest.mark.parametrize("cols", [96, 128, 160, 192, 224])
def test_one_instruction_covers_a_warpgroups_columns(cols):
    @tk.kernel
    def halves(ker, out, x):
        ker.launch(8)
        with ker.fetch(x) as tile:
            out[:] = ker.mma(tile[:, :64], tile)

    (kernel,) = traced("sm_90", lambda: halves(tk.Output((64, cols), F32), Tensor.empty(64, cols, dtype=BF16)))
    assert re.findall(r"m64n(\d+)k16", program.render(kernel)) == [str(cols // 2)]


def test_a_slot_that_the_warps_read_themselves_is_fenced():
    result = waits.place_waits(before("waits", square)[0], lambda record, product: False)
    assert kinds(result.body, statements.Product, planned.ProxyFence, statements.Release) == ["Product", "Product", "ProxyFence", "Release"]


def test_the_loading_warps_get_control_flow_and_loads_alone():
    loading, computing = roles.split_roles(before("roles", square)[0]).body
    assert kinds(loading.body, statements.Statement) == ["Loop", "Let", "Open", "Fill"]
    assert kinds(computing.body, statements.Open, planned.Fill, statements.Take, statements.Release) == ["Take", "Release"]
