"""One step of decoding with Kimi Delta Attention. A block updates one head's state, and reads and writes it once.

The state S maps keys to values. It fades, learns a share β of its error at the new key, and answers the query:

    S ← S · diag(decay)        S ← S + β (v − S k) kᵀ        out = S q

Each sequence has a slot, with its states and the inputs that its short convolution still needs.
"""

import torch
from torch.nn import functional

import flydsl as fly

TAPS = 4  # of the convolution
FASTEST_DECAY = -5.0  # as a logarithm
EPS = 1e-6

Channels = tuple[int, fly.Tile, fly.Tile]  # q, k or v; a head; and its dimensions


def convolve(qkv: fly.Tensor, taps: fly.Tensor, history: fly.Tensor, slot: fly.Tile, channels: Channels) -> fly.Tile:
    """Also moves the history on by one token."""
    window = [history[slot, age, *channels] for age in range(TAPS - 1)]
    window.append(qkv[fly.block_id(0), *channels])
    total = fly.zeros(())
    for age, x in enumerate(window):
        total = fly.fma(x.to(fly.f32), taps[age, *channels].to(fly.f32), total)
    for age, x in enumerate(window[1:]):
        history[slot, age, *channels] = x
    return total * fly.sigmoid(total)


def normalised(x: fly.Tile) -> fly.Tile:
    return x * fly.rsqrt(fly.sum(x * x) + EPS)


@fly.kernel(threads=256)
def step(
    qkv: fly.Tensor,
    forget: fly.Tensor,
    beta: fly.Tensor,
    taps: fly.Tensor,
    slots: fly.Tensor,
    history: fly.Tensor,
    states: fly.Tensor,
    out: fly.Tensor,
    D: fly.Constexpr[int],
) -> None:
    token = fly.block_id(0)
    head = fly.block_id(1)
    slot = slots[token]  # -1 pads a batch: it loads zeros and stores nothing, as any index outside its axis does
    dims = fly.arange(D)
    state = states[slot, head, dims[:, None], dims]
    q, k, v = [convolve(qkv, taps, history, slot, (part, head, dims)) for part in range(3)]
    q = normalised(q) * D**-0.5
    k = normalised(k)
    state *= fly.exp(FASTEST_DECAY * fly.sigmoid(forget[token, head, dims].to(fly.f32)))
    error = v - fly.sum(state * k, axis=1)
    update = fly.sigmoid(beta[token, head].to(fly.f32)) * error
    state = fly.fma(update[:, None], k, state)
    states[slot, head, dims[:, None], dims] = state
    out[token, head, dims] = fly.sum(state * q, axis=1).to(out.dtype)


@fly.op(
    "example::kda_decode",
    f"""(qkv: bf16[T, 3, H, D], forget: bf16[T, H, D], beta: bf16[T, H], taps: bf16[{TAPS}, 3, H, D], slots: i32[T],
         mut history: bf16[S, {TAPS - 1}, 3, H, D], mut states: f32[S, H, D, D]) -> (out: bf16[T, H, D])""",
)
def kda_decode(qkv, forget, beta, taps, slots, history, states, out) -> None:
    tokens, heads, dim = out.shape
    step[tokens, heads](qkv, forget, beta, taps, slots, history, states, out, D=dim)


def reference(qkv, forget, beta, taps, slots, history, states) -> torch.Tensor:
    window = torch.cat([history[slots], qkv[:, None]], 1)
    history[slots] = window[:, 1:]
    q, k, v = functional.silu((window.double() * taps).sum(1)).unbind(1)
    q, k = (x / (x.square().sum(-1, keepdim=True) + EPS).sqrt() for x in (q, k))
    state = states[slots] * (FASTEST_DECAY * forget.double().sigmoid()).exp()[:, :, None]
    error = v - torch.einsum("thvk,thk->thv", state, k)
    state += torch.einsum("th,thv,thk->thvk", beta.double().sigmoid(), error, k)
    states[slots] = state.float()
    return torch.einsum("thvk,thk->thv", state, q) * q.shape[-1] ** -0.5


def random_inputs(tokens: int, heads: int, device: str, dim: int = 128) -> list[torch.Tensor]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device).bfloat16()

    return [
        normal(tokens, 3, heads, dim),
        normal(tokens, heads, dim) - 2,
        normal(tokens, heads),
        normal(TAPS, 3, heads, dim) / 2,
        torch.randperm(tokens, dtype=torch.int32, device=device),
        normal(tokens, TAPS - 1, 3, heads, dim),
        torch.randn(tokens, heads, dim, dim, device=device),
    ]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours = random_inputs(3, 2, device)
    theirs = [tensor.clone() for tensor in ours]
    for _ in range(2):
        torch.testing.assert_close(kda_decode(*ours).double(), reference(*theirs), rtol=4e-3, atol=1e-5)
        torch.testing.assert_close(ours, theirs)
    print(f"two steps of KDA match torch on {device}")
