"""The backward pass: which kernels it launches, and on what."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.helpers import round_up

import tinytk as tk

from ..packing import slot_count
from ..segments import Timeline
from .arguments import Entry, Inputs, Recurrence, Writes
from .backward import KeyValueGrads, QueryGrads, linear_key_value_backward, linear_query_backward
from .gate_backward import History, linear_gate_backward
from .normalize import Denominators, linear_offsets
from .summaries import entry_states
from .tiles import PERIOD, holds_whole_state, timeline_of


class Saved(NamedTuple):
    inputs: Inputs[Tensor]
    entry: Entry[Tensor]
    cu_seqlens: Tensor | None
    o: Tensor
    inverses: Tensor | None


class _Given(NamedTuple):
    """The results' gradients."""

    do: Tensor
    final: Tensor | None
    denominators: Denominators[Tensor] | None


def gradients(
    do: Tensor | None, final_grad: Tensor | None, saved: Saved, recurrence: Recurrence, parts: int
) -> tuple[Inputs[Tensor], Tensor | None]:
    """Those of the inputs, and of the initial state. A kernel runs only if a gradient that needs it is used."""
    q, k, v, g = saved.inputs
    do = saved.o.const_like(0) if do is None else do.cast(saved.o.dtype)
    if do.dtype == dtypes.float32:  # it may be of any size, so it must not be rounded to float16
        recurrence = replace(recurrence, dtype=tk.target_for(q.device).operand_dtype(dtypes.bfloat16))
    denominators = None
    if saved.inverses is not None:
        (offsets,) = linear_offsets(tk.Output(saved.inverses.shape, dtypes.float32), saved.o, do)
        denominators = Denominators(saved.inverses, offsets)

    timeline = timeline_of(k, saved.cu_seqlens, parts)
    outputs = QueryGrads(_gradient_of(q, saved), _history(saved, recurrence))
    ((dq, states),) = linear_query_backward(
        outputs, Writes(k, v, g), do, saved.entry, timeline, denominators, recurrence=recurrence
    )
    dk, dv, state_grads, initial_grad = _key_value_grads(_Given(do, final_grad, denominators), saved, recurrence, parts)
    assert dk is not None and dv is not None

    dg = None
    if g is not None and state_grads is not None:
        columns = v.max_shape[3] + recurrence.normalize
        history = History(states[..., :columns], state_grads[..., :columns])
        (dg,) = linear_gate_backward(
            _gradient_of(g, saved),
            saved.inputs,
            do,
            history,
            Timeline(saved.cu_seqlens),
            denominators,
            recurrence=recurrence,
        )
    return Inputs(dq, dk, dv, dg), initial_grad


def _key_value_grads(given: _Given, saved: Saved, recurrence: Recurrence, parts: int) -> KeyValueGrads[Tensor]:
    q, k, v, g = saved.inputs
    initial = saved.entry.per_sequence
    if given.final is None and initial is None and g is None:
        # Nothing else sees dS, so the scale can wait for the results, and q goes into its product as it is.
        reverse = replace(recurrence, reverse=True)
    else:
        reverse = replace(recurrence, reverse=True, read_scale=1.0, write_scale=recurrence.read_scale)
    timeline = timeline_of(k, saved.cu_seqlens, parts)
    entry = entry_states(reverse, Writes(q, given.do, g), given.final, timeline, parts, given.denominators)

    def sweep(outputs: KeyValueGrads[tk.Output]) -> KeyValueGrads[Tensor]:
        (grads,) = linear_key_value_backward(
            outputs, saved.inputs, given.do, entry, timeline, given.denominators, recurrence=reverse
        )
        return grads

    outputs = KeyValueGrads(
        dk=_gradient_of(k, saved),
        dv=_gradient_of(v, saved),
        history=_history(saved, recurrence),
        initial=None if initial is None else tk.Output(initial.shape, initial.dtype),
    )
    if holds_whole_state(tk.target_for(q.device), k.max_shape[3], v.max_shape[3]):
        return sweep(outputs)
    all_but_dv = sweep(outputs._replace(dv=None))
    return all_but_dv._replace(dv=sweep(KeyValueGrads(dv=outputs.dv)).dv)


def _gradient_of(x: Tensor, saved: Saved) -> tk.Output:
    """No job visits the padding after packed sequences."""
    return tk.Output.like(x, zeroed=saved.cu_seqlens is not None)


def _history(saved: Saved, recurrence: Recurrence) -> tk.Output | None:
    """Room for a state every PERIOD tokens, if there are gates. Rows are padded, so that each is aligned."""
    if saved.inputs.g is None:
        return None
    batches, heads, length, key_dim = saved.inputs.k.max_shape
    slots = max(slot_count(length, PERIOD, saved.cu_seqlens), 2)  # a size of 1 would be a kernel of its own
    columns = round_up(saved.inputs.v.max_shape[3] + recurrence.normalize, 8)
    dtype = dtypes.bfloat16 if recurrence.dtype == dtypes.bfloat16 else dtypes.float32
    return tk.Output((batches, heads, slots, key_dim, columns), dtype)
