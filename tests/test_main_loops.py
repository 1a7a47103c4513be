"""What the compilers make of the main loops, and the ways of loading and reading that only some targets have."""
import itertools

import pytest
from tinygrad import Tensor, dtypes
from tinygrad.runtime.support.elf import elf_loader

import tinytk as tk
from benchmarks import loops
from tinytk import kernels
from tinytk.bridge import program
from tinytk.kernels.attention import reference as attention_reference
from tinytk.targets import listing
from tinytk.targets.choose import family_of

from .support import BF16, F32, check_op, computed, error, randn, rounded, running_on, tensor, traced
from .test_compiled import both_passes

AMD = ["sim:gfx942", "sim:gfx950", "sim:gfx950-tr", "sim:gfx1100", "sim:gfx1201"]


@pytest.mark.parametrize("target", loops.TARGETS)
@pytest.mark.sweep
def test_amds_main_loops_are_lean(target):
    found, most = loops.ours(target), loops.tinygrads(target)
    for name, loop in found.items():
        assert not {"narrow shared read", "spill"} & set(loop.instructions) and loop.load_lead > 0.99, f"{name}: {loop}"
        if name.startswith("a"):
            assert all(conflict.is_write for conflict in loop.bank_conflicts), f"{name}: {loop}"
    assert max(loops.rate(found[name]) for name in loops.PRODUCTS) <= most
    assert max(loops.rate(found[name]) for name in ("forward", "forward, causal")) <= (8 if target.startswith("gfx9") else 14)


ASSEMBLY = """
kernel:
  global_load_b128 v[0:3], v9, s[0:1]
.LBB0_1:  ; the loop
  s_waitcnt vmcnt({allowed})
  global_load_b128 v[0:3], v9, s[0:1]
  v_mfma_f32_16x16x32_f16 a, b, c
  s_cbranch_scc1 .LBB0_3
.LBB0_2:
  {late}
  v_mfma_f32_16x16x32_f16 a, b, c
  s_cbranch_scc0 .LBB0_1
  s_endpgm
.LBB0_3:
  ds_read_u16 v5, v6
  scratch_store_b32 off, v5, off
  s_branch .LBB0_2
"""


@pytest.mark.parametrize("allowed, late, lead", [(0, "s_nop 0", 1), (1, "s_nop 0", 2), (0, "s_wait_loadcnt 0x0", 0.5)])
def test_reading_a_listing(allowed, late, lead):
    loop = listing.main_loop(ASSEMBLY.format(allowed=allowed, late=late))
    assert listing.mix(loop) == {"branch": 3, "wait": 2, "matrix": 2, "global load": 1, "narrow shared read": 1, "spill": 1}
    assert sum(line.products for line in loop) == 4 and listing.load_lead(loop) == lead


@tk.kernel
def read_back(ker, out, x, *, transposed):
    ker.launch(1)
    for rows in ker.range(tk.blocks(x.shape[0], 32)):
        with ker.fetch(x[rows]) as tile:
            out[rows] = ker.load(tile.T if transposed else tile, wide=1)


@pytest.mark.parametrize("run", ["sim:sm_80", "sim:gfx1201"])
def test_a_column_of_floats_is_a_bank_conflict_and_a_row_is_none(run):
    with running_on(run):
        x = Tensor.empty(128, 32)
        by_rows, by_columns = (read_back.main_loop(tk.Output.like(x), x, transposed=each) for each in (False, True))
    assert by_rows.bank_conflicts == [] and by_rows.products == 0 and by_rows.instructions["global store"] == 32
    assert "4-way bank conflict, reading 4 bytes" in str(by_columns) and "ker.load(tile.T" in by_columns.bank_conflicts[0].line


def test_the_cpu_has_no_main_loop_to_count(cpu):
    x = Tensor.empty(128, 32)
    with pytest.raises(tk.TargetError, match="sim: target"):
        read_back.main_loop(tk.Output.like(x), x, transposed=False)


@pytest.mark.parametrize("run, cols", list(itertools.product(AMD, (16, 32, 64))))
def test_a_tile_that_is_read_both_ways(run, cols):
    """It cannot be stored to suit all its readers, so some of them transpose as they read."""
    def gram(ker, both, x):
        ker.launch(2)
        total = ker.zeros(cols, cols)
        for _, (tile,) in ker.pipeline(tk.blocks(x.shape[0], cols), x):
            ker.mma(tile.T, tile, into=total)
            ker.mma(tile, tile.T, into=total)
        both.store(total)

    x = rounded(randn(3 * cols, cols), BF16)
    with running_on(run):
        got = computed(gram, ((cols, cols), F32), tensor(x, BF16), compiles=cols == 64)
    assert error(got, x.T @ x + sum(part @ part.T for part in x.reshape(3, cols, cols))) < 1e-5


@pytest.mark.parametrize("run", ["sim:gfx950-tr", "sim:sm_120-tma", "sim:sm_89"])
def test_attention_on_the_paths_that_other_tests_leave_out(run):
    with running_on(run):
        check_op(kernels.flash_attention, attention_reference.flash_attention, {name: randn(1, 1, 150, 128) for name in "qkv"}, is_causal=True)


def test_a_stream_waits_for_the_readers_of_the_memory_that_it_reuses():
    from tinytk.kernels.hgrn import reference

    with running_on("sim:gfx1100"):
        check_op(kernels.hgrn, reference.hgrn, {"x": randn(1, 70, 40), "g": -abs(randn(1, 70, 40))})


@pytest.mark.parametrize("target", ["sm_120-nv", "sm_89-nv", "sm_89-nv-large"])
@pytest.mark.sweep
def test_the_nv_device_reads_enough_shared_memory_off_each_cubin_and_not_too_much(target):
    def call():
        q, k, v = (Tensor.empty(1, 2, 256, 128, dtype=dtypes.bfloat16) for _ in range(3))
        both_passes(kernels.linear_attention, q, k, v, normalize=True)
        kernels.flash_attention(q, k, v)

    sizes = []
    for kernel in traced(target, call):
        needed = program.trace(kernel).shared_bytes
        cubin = family_of(kernel.target).compiler.binary(program.render(kernel), needed, kernel.target, "NV")
        sizes.append(sum(each.header.sh_size for each in elf_loader(cubin)[1] if each.name.startswith(".nv.shared.tk")))
        assert needed <= sizes[-1] <= 99 * 1024
    assert (max(sizes) > 48 * 1024) == (target != "sm_89-nv")


@pytest.mark.parametrize("run", AMD)
def test_a_stream_converts_as_it_transposes(run):
    with running_on(run):
        check_op(kernels.matmul, lambda xp, a, b: a @ b, {"a": randn(70, 72), "b": randn(72, 80)}, F32)
