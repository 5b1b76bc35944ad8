"""DeepSeek-V4's decode operators in float64, a row at a time, and caches to try them on."""

import math

import ml_dtypes
import numpy as np
import torch


def blank_cache(blocks, size, pitch=None):
    """Every byte reads as NaN. Returns the storage [blocks, pitch], which `as_cache` views."""
    return torch.full((blocks, pitch or 576 * math.ceil(584 * size / 576)), 0xFF, dtype=torch.uint8)


def as_cache(storage, size):
    return storage[:, : 584 * size].unflatten(1, (size, 584))


def row_of(storage, size, slot):
    """Views of a row's codes, rotated part and scales."""
    block = storage[slot // size]
    row = slot % size
    data = block[576 * row : 576 * (row + 1)]
    return data[:448], data[448:], block[576 * size + 8 * row :][:8]


def write_row(storage, size, slot, values):
    codes, rotated, scales = row_of(storage, size, slot)
    groups = values[:448].double().numpy().reshape(7, 64)
    exponents = np.ceil(np.log2(np.maximum(np.abs(groups).max(1), 1e-4) / 448))
    scaled = (groups / 2 ** exponents[:, None]).astype(ml_dtypes.float8_e4m3fn)
    codes[:] = torch.from_numpy(scaled.view(np.uint8).ravel())
    rotated[:] = values[448:].bfloat16().view(torch.uint8)
    scales[:] = torch.tensor([*(exponents + 127), 0])


def read_row(storage, size, slot):
    codes, rotated, scales = (part.numpy().copy() for part in row_of(storage, size, slot))
    plain = codes.view(ml_dtypes.float8_e4m3fn).astype(float) * np.repeat(2.0 ** (scales[:7] - 127.0), 64)
    return torch.from_numpy(np.concatenate([plain, rotated.view(ml_dtypes.bfloat16).astype(float)]))


def rotation_table(count):
    angles = torch.arange(count).double()[:, None] * 10000 ** (-torch.arange(32).double() / 32)
    return torch.cat([angles.cos(), angles.sin()], 1).float()


def rotate(x, angles):
    """As the contract has it, the product of the odd element is rounded to f32 before it is added."""
    x = x.double().clone()
    cos, sin = angles.double().chunk(2)
    u = x[..., 448::2].clone()
    v = x[..., 449::2].clone()
    x[..., 448::2] = u * cos - (v * sin).float()
    x[..., 449::2] = u * sin + (v * cos).float()
    return x


def insert(q, kv, storage, size, slots, positions, table, eps):
    """Writes to the storage, and returns the queries."""
    for row, slot, position in zip(kv, slots.tolist(), positions):
        if 0 <= slot < len(storage) * size:
            write_row(storage, size, slot, rotate(row, table[position]).float().to(kv.dtype))
    normalised = q.double() / (q.double().square().mean(-1, keepdim=True) + eps).sqrt()
    return torch.stack([rotate(heads, table[position]) for heads, position in zip(normalised, positions)])


def attend(q, scale, sink, *lists):
    """Each list is a storage, its block size, indices and lengths."""
    out = torch.zeros(q.shape, dtype=torch.float64)
    for token, heads in enumerate(q.double()):
        rows = [
            read_row(storage, size, slot)
            for storage, size, indices, lengths in lists
            for slot in indices[token, : max(lengths[token], 0)].tolist()
            if 0 <= slot < len(storage) * size
        ]
        if rows:
            scores = scale * heads @ torch.stack(rows).T
            denominator = torch.logaddexp(scores.logsumexp(1), sink.double())
            out[token] = (scores - denominator[:, None]).exp() @ torch.stack(rows)
    return out
