"""The part of the chunkwise form that does not depend on the state, and so is parallel over time."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..decay import Decay
from ..factors import times
from ..matrices import below, invert, square_indices, tril
from ..packing import slot_count
from ..segments import Timeline
from . import table
from .arguments import (
    EPSILON,
    Decayed,
    Inputs,
    Prepared,
    Recurrence,
    chunk_kernel,
    has_channel_gates,
    heads_of,
)
from .channel_gates import (
    decay_over,
    from_start_intervals,
    gate_operand,
    level_units,
    levels,
    ones_at,
    to_end_intervals,
)
from .chunks import Chunk, chunks_of
from .products import in_units, is_rounded, parts_output, store_parts, windows_at
from .repeats import keys_repeat, lost_overlaps
from .table import Table
from .tiles import Tiles, bounded_dtype, padded, prepare_tiles


def prepared_for(inputs: Inputs[Tensor], cu_seqlens: Tensor | None, recurrence: Recurrence) -> Prepared[Tensor]:
    slots = slots_shape(inputs, cu_seqlens, recurrence)
    dtype, size = recurrence.dtype, recurrence.chunk
    squares = *slots, size, size
    erases = inputs.beta is not None
    decayed = None
    if has_channel_gates(inputs):
        dims = padded(inputs.k.max_shape[3])
        queries, reading_keys, writing_keys = (tk.Output((*slots, size, dims), dtype) for _ in range(3))
        whole = tk.Output((*slots, 1, dims), dtypes.float32)
        decayed = Decayed(queries, reading_keys if erases else None, writing_keys, whole)
    inverse = parts_output(squares, dtype, two_parts=is_rounded(dtype))  # its errors add up along each diagonal
    outputs = Prepared(
        inverse=inverse if erases else None,
        scores=parts_output(squares, dtype, two_parts=recurrence.two_parts),
        table=tk.Output((*slots, table.ROWS, size), dtypes.float32),
        decayed=decayed,
    )
    (prepared,) = delta_prepare(outputs, inputs, Timeline(cu_seqlens), recurrence=recurrence)
    return prepared


def slots_shape(inputs: Inputs[Tensor], cu_seqlens: Tensor | None, recurrence: Recurrence) -> tuple[int, int, int]:
    batches, _, length, _ = inputs.v.max_shape
    slots = slot_count(length, recurrence.chunk, cu_seqlens)
    return batches, heads_of(inputs), max(slots, 2)  # a size of 1 would be a kernel of its own


@chunk_kernel()
def delta_prepare(
    ker: tk.Block,
    prepared: Prepared[tk.Global],
    inputs: Inputs[tk.Global],
    timeline: Timeline[tk.Global],
    *,
    recurrence: Recurrence,
) -> None:
    """The UT transform. With Q scaled, both Q and K normalized if asked, and `between` as in decay.py:

        inverse = (I + below(between * K K^T) diag(beta))^-1
        scores  = tril(between * Q K^T) diag(beta)

    Token i's error is its value less what the state then holds for its key. It depends on the errors before it, and
    `inverse` solves for them all at once.
    """
    size = recurrence.chunk
    per_channel = has_channel_gates(inputs)
    tile = ker.choose(*prepare_tiles(ker.target, size, inputs.k.shape[3], per_channel))
    ker.launch(tile.warps, occupancy=tile.occupancy)
    decay = None if inputs.g is None or per_channel else Decay(ker, size)
    own = _Weights(ker.shared(1, size), ker.shared(1, size), ker.shared(1, size))

    for chunk in chunks_of(ker, inputs.v, heads_of(inputs), timeline, size):
        beta = 1.0 if inputs.beta is None else ker.load(chunk.of(inputs.beta).T, wide=2)
        if inputs.g is not None and decay is not None:
            gates = ker.load(chunk.of(inputs.g).T, wide=2)
        if prepared.decayed is None:
            products = _products(ker, chunk, inputs, recurrence, tile)
        else:
            products = _decayed_products(ker, chunk, inputs, prepared.decayed, recurrence, tile)

        query_scales, key_scales = _scales(products, recurrence)
        ker.sync()  # every warp is done with the last chunk's numbers
        own.key_scales.T.store(key_scales)
        own.query_scales.T.store(query_scales)
        own.beta.store(beta)
        if decay is not None:
            decay.share(gates)
        ker.sync()
        _store_table(ker, prepared.table[chunk.here], own, decay)

        weights = products.queries_keys.like(own.key_scales) * own.beta
        if decay is not None:
            weights = decay.between(weights)
        scores = tril(products.queries_keys * query_scales * weights)
        lower = None if products.keys_keys is None else below(products.keys_keys * -key_scales * weights)
        store_parts(windows_at(prepared.scores, chunk.here), scores)
        if prepared.inverse is not None and lower is not None:
            if per_channel and inputs.g is not None and is_rounded(recurrence.dtype):
                with ker.when(keys_repeat(lower)):
                    lost = lost_overlaps(ker, chunk.of(inputs.k), chunk.of(inputs.g), recurrence.dtype)
                    lower -= below(lost * own.key_scales.T * own.key_scales * own.beta)
            store_parts(windows_at(prepared.inverse, chunk.here), invert(ker, lower, bounded_dtype(ker.target)))


class _Weights(NamedTuple):
    """Rows in shared memory, from where they broadcast along either axis."""

    query_scales: tk.SharedTile
    key_scales: tk.SharedTile
    beta: tk.SharedTile


class _Products(NamedTuple):
    """Sums over the key dim. The squares are each token's with itself."""

    queries_keys: tk.RegisterTile
    keys_keys: tk.RegisterTile | None
    query_squares: tk.RegisterTile
    key_squares: tk.RegisterTile
    unrounded_key_squares: tk.RegisterTile | None = None


def _products(ker: tk.Block, chunk: Chunk, inputs: Inputs[tk.Global], recurrence: Recurrence, tile: Tiles) -> _Products:
    q, k = chunk.of(inputs.q), chunk.of(inputs.k)
    erases = inputs.beta is not None
    rounds_keys = k.dtype != recurrence.dtype and is_rounded(recurrence.dtype)
    restores_lengths = erases and rounds_keys and not recurrence.normalize
    query_squares, key_squares, unrounded_squares = (ker.zeros(recurrence.chunk, 1) for _ in range(3))

    def operands(dims: tk.Span) -> tuple[tk.Global, ...]:
        return q[:, dims].cast(recurrence.dtype), k[:, dims].cast(recurrence.dtype)

    def add_slice(
        queries_keys: tk.RegisterTile | None, keys_keys: tk.RegisterTile | None
    ) -> tuple[tk.RegisterTile, tk.RegisterTile | None]:
        queries, keys = stream.take()
        queries_keys = ker.mma(queries, keys.T, into=queries_keys)
        if erases:
            keys_keys = ker.mma(keys, keys.T, into=keys_keys)
        if recurrence.normalize:
            _add_squares(query_squares, ker.load(queries))
        if recurrence.normalize or restores_lengths:
            _add_squares(key_squares, ker.load(keys))
        stream.release()
        return queries_keys, keys_keys

    all_dims = tk.blocks(k.shape[1], tile.width)
    stream = ker.stream(all_dims, operands, stages=tile.stages)
    queries_keys, keys_keys = add_slice(None, None)  # from zeros, ptxas would make the second wait for the first
    for _ in ker.range(all_dims.skip(1)):
        add_slice(queries_keys, keys_keys)
    if not restores_lengths:
        return _Products(queries_keys, keys_keys, query_squares, key_squares)
    for dims in ker.range(all_dims):
        _add_squares(unrounded_squares, ker.load(k[:, dims]))
    return _Products(queries_keys, keys_keys, query_squares, key_squares, unrounded_squares)


def _decayed_products(
    ker: tk.Block,
    chunk: Chunk,
    inputs: Inputs[tk.Global],
    decayed: Decayed[tk.Global],
    recurrence: Recurrence,
    tile: Tiles,
) -> _Products:
    """With each channel's decay between the two tokens. It also stores the sweeps' operands."""
    assert inputs.g is not None
    size, dtype = recurrence.chunk, bounded_dtype(ker.target)
    q, k, g = chunk.of(inputs.q), chunk.of(inputs.k), chunk.of(inputs.g)
    if_erasing = None if inputs.beta is None else ker.zeros(size, size)
    totals = _Products(ker.zeros(size, size), if_erasing, ker.zeros(size, 1), ker.zeros(size, 1))
    row, col = square_indices(size)

    all_dims = tk.blocks(padded(k.shape[1]), tile.width)
    for dims, (queries, keys) in ker.pipeline(all_dims, lambda dims: (q[:, dims], k[:, dims]), stages=tile.stages):
        gates = ker.share(gate_operand(ker, g[:, dims]))
        if recurrence.normalize:
            _add_squares(totals.query_squares, ker.load(queries))
            _add_squares(totals.key_squares, ker.load(keys))
        from_start = decay_over(ker, ones_at(ker, from_start_intervals(size)), gates)
        decayed.queries[chunk.here][:, dims] = from_start * queries
        if decayed.reading_keys is not None:
            decayed.reading_keys[chunk.here][:, dims] = from_start * keys
        decayed.whole[chunk.here][tk.Span(1 - size, size), dims] = from_start  # only the last row lies inside
        to_end = decay_over(ker, ones_at(ker, to_end_intervals(size)), gates)
        decayed.writing_keys[chunk.here][:, dims] = to_end * keys

        _add_where(totals.queries_keys, row == col, (queries * keys).sum(1))
        units = level_units(ker, queries, keys, recurrence)
        for level in levels(ker, size):
            to_middle = decay_over(ker, ones_at(ker, level.intervals), gates)
            level_queries = in_units(to_middle * queries, units.queries).cast(dtype)
            level_keys = ker.share(in_units(to_middle * keys, units.keys).cast(dtype))
            queries_keys = ker.mma(level_queries, level_keys.T)
            if totals.keys_keys is not None:
                keys_keys = ker.mma(level_keys, level_keys.T)
            _add_where(totals.queries_keys, level.pairs, times(times(queries_keys, units.queries), units.keys))
            if totals.keys_keys is not None:
                _add_where(totals.keys_keys, level.pairs, keys_keys)
    return totals


def _add_squares(total: tk.RegisterTile, rows: tk.RegisterTile) -> None:
    total += (rows * rows).sum(1)


def _add_where(total: tk.RegisterTile, mask: tk.Tile, terms: tk.RegisterTile) -> None:
    total.assign(tk.where(mask, total + terms, total))


def _scales(products: _Products, recurrence: Recurrence) -> tuple[tk.RegisterTile, tk.RegisterTile]:
    """Columns, for the queries and the keys."""
    if recurrence.normalize:
        query_scales = tk.rsqrt(products.query_squares + EPSILON) * recurrence.scale
        return query_scales, tk.rsqrt(products.key_squares + EPSILON)
    query_scales = products.query_squares.like(recurrence.scale)
    if products.unrounded_key_squares is None:
        return query_scales, products.key_squares.like(1.0)
    # A rounded key gets its length back, or one that is repeated many times would stretch the state.
    ratios = products.unrounded_key_squares / products.key_squares
    return query_scales, tk.where(products.key_squares > 0, tk.sqrt(ratios), 1.0)


def _store_table(ker: tk.Block, target: tk.Global, own: _Weights, decay: Decay | None) -> None:
    query_scales, key_scales, beta = (ker.load(row, wide=2) for row in own)
    from_start, to_end = (None, None) if decay is None else (decay.from_start, decay.to_end)
    rows = Table(
        query_scales,
        key_scales,
        beta,
        log2_decays=beta.like(0.0 if decay is None else decay.sums),
        query_reads=times(query_scales, from_start),
        key_reads=times(key_scales, from_start),
        writes=times(beta * key_scales, to_end),
        whole=beta.like(1.0 if decay is None else decay.whole),
    )
    for number, row in enumerate(rows):
        target[tk.Span(number, 1)] = row
