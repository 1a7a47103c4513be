"""Every op, forward and backward, on ragged shapes: something to run under compute-sanitizer. Name ops to run only those."""
import sys

import numpy as np

from tinytk import kernels

from .support import BF16, F32, array, tensor
from .test_every_op import FOLDERS, OPTIONAL, first_output, inputs_of

PACKED = {"cu_seqlens": [0, 1, 70, 70, 129]}


def calls(op):
    """The length, the two dims, the dtype, whether to pass the optional inputs, and the options."""
    yield 131, 64, 64, BF16, False, {"is_causal": True} if op == "flash_attention" else {}
    yield 67, 20, 7, F32, True, {}
    if op in ("flash_attention", "path_attention", "matmul"):  # large enough for their operands to be repacked
        yield 601, 63, 59, F32, False, {}
    if op in OPTIONAL:
        yield 131, 128, 80, BF16, False, PACKED
    if op == "flash_attention":
        yield 131, 256, 256, BF16, False, {"window": (50, 0), "deterministic": True}


for op in sys.argv[1:] or FOLDERS:
    for length, dim, value_dim, dtype, optional, options in calls(op):
        inputs = {name: tensor(x, dtype) for name, x in inputs_of(op, 1, 2, length, dim, value_dim).items()
                  if optional or name not in OPTIONAL.get(op, ())}
        output = first_output(op)(**inputs, **options)
        results = output, *output.gradient(*inputs.values(), gradient=tensor(np.ones(output.shape), dtype))
        output.realize(*results)
        assert all(np.isfinite(array(x)).all() for x in results)
    if op == "flash_attention":  # decoding in parts and whole, and the tiles of long narrow heads
        for batch, keys in (1, 1111), (70, 100):
            q, k = tensor(np.ones((batch, 4, 1, 64)), BF16), tensor(np.ones((batch, 2, keys, 64)), BF16)
            assert (array(kernels.flash_attention(q, k, k, is_causal=True, q_offset=keys - 9)) == 1).all()
        x = tensor(np.ones((1, 1, 2100, 64)), BF16)
        assert np.isfinite(array(kernels.flash_attention(x, x, x, is_causal=True).sum().gradient(x)[0])).all()
    if op == "hgrn":  # in clusters
        x = tensor(-np.ones((1, 4100, 1000)), BF16)
        assert np.isfinite(array(kernels.hgrn(x, x)[0].sum().gradient(x)[0])).all()
    if op == "matmul":  # clusters that share loads, and that divide the sum
        for rows, depth, cols in (2100, 520, 2008), (2000, 4096, 64):
            assert (array(kernels.matmul(tensor(np.ones((rows, depth)), BF16), tensor(np.ones((depth, cols)), BF16))) == depth).all()
    print(op, "ran", flush=True)
