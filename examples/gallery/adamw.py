"""A step of AdamW, which updates three tensors in place. A new rate or step compiles nothing."""

from tinygrad import Context, Tensor, nn

import tinytk as tk

B1, B2, EPSILON, DECAY = 0.9, 0.999, 1e-8, 0.01


@tk.kernel(runtime=(0,))
def adamw(ker: tk.Block, w: tk.Global, m: tk.Global, v: tk.Global, g: tk.Global, rate: tk.Scalar, t: tk.Scalar) -> None:
    for span in ker.work(tk.blocks(w.shape[0], 1024), persistent=False):
        weight, mean, square, grad = (ker.load(x[None, span], wide=True) for x in (w, m, v, g))
        mean = B1 * mean + (1 - B1) * grad
        square = B2 * square + (1 - B2) * grad * grad
        step = mean / (1 - B1**t) / (tk.sqrt(square / (1 - B2**t)) + EPSILON)
        w[None, span] = weight - rate * (step + DECAY * weight)
        m[None, span], v[None, span] = mean, square


weights, grads = Tensor.randn(3000).realize(), Tensor.randn(3, 3000).realize()
theirs = weights.clone().realize()
state = [tk.InPlace(x) for x in (weights, Tensor.zeros(3000), Tensor.zeros(3000))]
optimizer = nn.optim.AdamW([theirs], 0.1, B1, B2, EPSILON, DECAY)
for turn in range(3):
    adamw(*state, grads[turn], 0.1, turn + 1)
    theirs.grad = grads[turn]
    with Context(TRAINING=1):
        optimizer.step()
assert (weights - theirs).abs().max().item() < 1e-4
