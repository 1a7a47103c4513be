"""One key for hundreds of tokens, with little decay: where the delta rule's rounding shows most."""
import numpy as np

from tinytk.kernels import delta_rule
from tinytk.kernels.delta import reference

from .support import BF16, LIMITS, array, error, randn, rounded, tensor
from .test_delta import ALWAYS_F32, make, rounding  # noqa: F401

CHUNK = 64


def repeated(gate, beta, length, dim):
    inputs = make(1, 1, length, dim, gate=gate)
    inputs["k"][:] = inputs["k"][:, :, :1]
    inputs["beta"][:] = beta
    inputs["g"] = -5e-4 * np.exp(0.3 * randn(*inputs["g"].shape))
    exact = {name: rounded(x, ALWAYS_F32.get(name, BF16)) for name, x in inputs.items()}
    return exact, {name: tensor(x, ALWAYS_F32.get(name, BF16)) for name, x in exact.items()}


def test_reflections_under_a_gate_per_channel(rounding):  # noqa: F811
    exact, given = repeated("channel", 2, 320, 64)
    assert error(delta_rule(**given, normalize_qk=True)[0], reference.delta_rule(np, **exact, normalize_qk=True)[0]) < 1e-2


def modelled_dg(inputs, do, stored):
    """dg[t] = sum(S * dS) before token t. It is all float64, except that each chunk starts from `stored(S)`."""
    q, k, v, beta, g = (x[0, 0] for x in inputs.values())
    length, dim = k.shape

    def states_from(state, tokens):
        for t in tokens:
            yield state
            state = state * np.exp(g[t])
            state = state + beta[t] * np.outer(k[t], v[t] - k[t] @ state)

    entering = list(states_from(np.zeros((dim, dim)), range(length)))[::CHUNK]
    states = [state for number, first in enumerate(entering) for state in states_from(stored(first), range(number * CHUNK, (number + 1) * CHUNK))]
    state_grad, dg = np.zeros((dim, dim)), np.zeros(length)
    for t in reversed(range(length)):
        state_grad = state_grad + np.outer(q[t], do[0, 0, t])
        state_grad = np.exp(g[t]) * (state_grad - beta[t] * np.outer(k[t], k[t] @ state_grad))
        dg[t] = np.sum(states[t] * state_grad)
    return dg[None, None]


def test_dg_loses_only_what_a_stored_state_does(rounding):  # noqa: F811
    exact, given = repeated("head", 0.9, 320, 32)
    do = rounded(randn(1, 1, 320, 32), BF16)
    (dg,) = delta_rule(**given, scale=1.0)[0].gradient(given["g"], gradient=tensor(do, BF16))
    want = modelled_dg(exact, do, lambda state: state)
    modelled = modelled_dg(exact, do, lambda state: rounded(state, BF16))
    assert error(array(dg)[..., :CHUNK], want[..., :CHUNK]) < LIMITS[BF16]  # the first chunk's state is zeros, which round to themselves
    assert error(modelled, want) > 0.1 and error(dg, want) < 1.5 * error(modelled, want)
