"""Decoding with multi-head latent attention, over a paged cache.

All the heads attend to the same rows. A row has a latent vector, which is both the key and the value, and then the
key's rotary part. So that a small batch fills the GPU, several blocks each take a split of a sequence's rows.
"""

import math

import torch

import flydsl as fly

LATENT = 512
ROTARY = 64
PAGE = 64  # rows
SCALE = 192**-0.5  # as for the heads that the latent vector stands for
MOST_SPLITS = 16
FLOOR = -1e30  # below any score, but finite, so that an empty split weighs 0 and not NaN


@fly.kernel(threads=256)
def attend(
    q: fly.Tensor,
    cache: fly.Tensor,
    pages: fly.Tensor,
    lengths: fly.Tensor,
    sums: fly.Tensor,
    statistics: fly.Tensor,
    HEADS: fly.Constexpr[int],
    ROWS: fly.Constexpr[int],
) -> None:
    heads = fly.block_id(0) * HEADS + fly.arange(HEADS)[:, None]
    split = fly.block_id(1)
    sequence = fly.block_id(2)
    latent = fly.arange(LATENT)
    rotary = LATENT + fly.arange(ROTARY)
    latent_query = q[sequence, heads, latent]
    rotary_query = q[sequence, heads, rotary]
    length = lengths[sequence]
    scale = SCALE * math.log2(math.e)
    peak = fly.full((HEADS, 1), FLOOR)
    total = fly.zeros((HEADS, 1))
    acc = fly.zeros((HEADS, LATENT))
    for step in fly.range(split, fly.cdiv(length, ROWS), fly.num_blocks(1), stages=2):
        page = pages[sequence, step // (PAGE // ROWS)]
        rows = step % (PAGE // ROWS) * ROWS + fly.arange(ROWS)
        is_used = step * ROWS + fly.arange(ROWS) < length
        values = fly.load(cache, (page, rows[:, None], latent), mask=is_used[:, None])  # the others may hold NaN
        scores = fly.dot(rotary_query, cache[page, rows[:, None], rotary].T)
        scores = fly.dot(latent_query, values.T, scores)
        scores = fly.where(is_used, scores * scale, -math.inf)
        new_peak = fly.maximum(peak, fly.max(scores, axis=1, keepdims=True))
        p = fly.exp2(scores - new_peak)
        fade = fly.exp2(peak - new_peak)
        peak = new_peak
        total = total * fade + fly.sum(p, axis=1, keepdims=True)
        acc = fly.dot(p.to(values.dtype), values, acc * fade)
    sums[sequence, heads, split, latent] = acc
    statistics[0, sequence, heads, split] = peak
    statistics[1, sequence, heads, split] = total


@fly.kernel
def merge(sums: fly.Tensor, statistics: fly.Tensor, out: fly.Tensor, SPLITS: fly.Constexpr[int]) -> None:
    head = fly.block_id(0)
    sequence = fly.block_id(1)
    splits = fly.arange(SPLITS)[:, None]
    latent = fly.arange(LATENT)
    peaks = statistics[0, sequence, head, splits]
    weights = fly.exp2(peaks - fly.max(peaks))
    total = fly.sum(weights * statistics[1, sequence, head, splits])
    acc = fly.sum(weights * sums[sequence, head, splits, latent], axis=0)
    out[sequence, head, latent] = (acc * (1 / total)).to(out.dtype)


@fly.op(
    "example::mla_decode",
    f"""(q: bf16[B, H, {LATENT + ROTARY}], cache: bf16[P, {PAGE}, {LATENT + ROTARY}], pages: i32[B, N], lengths: i32[B])
        -> (out: bf16[B, H, {LATENT}])""",
)
def mla_decode(q, cache, pages, lengths, out) -> None:
    """`pages` lists those of each sequence, which has at least one row."""
    batch, heads, _ = q.shape
    gpu = fly.properties(q.device)
    is_roomy = gpu.shared_bytes >= 224 << 10  # for two pages and 64 queries
    together = 64 if heads > 16 and is_roomy else 16
    groups = fly.cdiv(heads, together)
    room = gpu.multiprocessors // max(batch * groups, 1)
    splits = max(min(room, pages.shape[1], MOST_SPLITS), 1)
    sums = q.new_empty(batch, heads, splits, LATENT, dtype=torch.float32)
    statistics = sums.new_empty(2, batch, heads, splits)
    attend[groups, splits, batch](
        q, cache, pages, lengths, sums, statistics, HEADS=together, ROWS=PAGE if is_roomy else 16
    )
    merge[heads, batch](sums, statistics, out, SPLITS=splits)


def reference(q: torch.Tensor, cache: torch.Tensor, pages: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    outputs = []
    for query, own_pages, length in zip(q.double(), pages, lengths.tolist()):
        rows = cache[own_pages].flatten(0, 1)[:length].double()
        outputs.append((query @ rows.T * SCALE).softmax(-1) @ rows[:, :LATENT])
    return torch.stack(outputs)


def random_inputs(lengths: list[int], heads: int, device: str) -> list[torch.Tensor]:
    """The pages are in no order, and what no sequence uses is NaN."""
    batch = len(lengths)
    width = fly.cdiv(max(lengths), PAGE)
    q = torch.randn(batch, heads, LATENT + ROTARY, device=device).bfloat16()
    rows = torch.randn(batch, width * PAGE, LATENT + ROTARY, device=device).bfloat16()
    for own_rows, length in zip(rows, lengths):
        own_rows[length:] = math.nan
    pages = torch.randperm(batch * width, dtype=torch.int32, device=device)
    cache = rows.view(batch * width, PAGE, -1)[pages.argsort()]
    return [q, cache, pages.view(batch, width), torch.tensor(lengths, dtype=torch.int32, device=device)]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = random_inputs([70, 5], 12, device)
    torch.testing.assert_close(mla_decode(*inputs).double(), reference(*inputs), rtol=1e-2, atol=1e-2)
    print(f"MLA decoding matches torch on {device}")
