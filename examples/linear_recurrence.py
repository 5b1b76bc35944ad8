"""h[t] = a[t] * h[t - 1] + b[t] along each row, as in a state-space model. A scan makes its steps side by side."""

import torch

import flydsl as fly

CHUNK = 2048  # steps in one scan


def compose(a: fly.Tile, b: fly.Tile, later_a: fly.Tile, later_b: fly.Tile) -> tuple[fly.Tile, fly.Tile]:
    """The one step that does as much as two in turn."""
    return later_a * a, fly.fma(later_a, b, later_b)


@fly.kernel(threads=256)
def recur(a: fly.Tensor, b: fly.Tensor, h: fly.Tensor) -> None:
    row = fly.block_id(0)
    before = fly.zeros(())
    for start in range(0, h.shape[1], CHUNK):
        steps = start + fly.arange(CHUNK)
        gains, sums = fly.associative_scan((a[row, steps], b[row, steps]), 0, compose)
        states = fly.fma(gains, before, sums)
        h[row, steps] = states
        before = states[CHUNK - 1]


@fly.op("example::linear_recurrence", "(a: f32[M, T], b: f32[M, T]) -> (h: f32[M, T])")
def linear_recurrence(a: torch.Tensor, b: torch.Tensor, h: torch.Tensor) -> None:
    recur[h.shape[0]](a, b, h)


def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    h = b.to(torch.float64, copy=True)
    for step in range(1, h.shape[1]):
        h[:, step] += a[:, step] * h[:, step - 1]
    return h


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a = torch.rand(3, 5000, device=device) ** 0.1
    b = torch.randn(3, 5000, device=device)
    torch.testing.assert_close(linear_recurrence(a, b).double(), reference(a, b), rtol=1e-5, atol=1e-5)
    print(f"the recurrence matches a loop on {device}")
