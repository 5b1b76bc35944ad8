"""Draws a token from each row of logits, with no softmax: it is the best of them once each has Gumbel noise added."""

import math

import torch

import flydsl as fly

PART = 2048  # of the vocabulary, for each block


def gumbel_noise(seed: fly.Tile, row: fly.Tile, first: fly.Tile) -> fly.Tile:
    """For the tokens from `first` on. One offset of the generator serves four neighbours."""
    offsets = (row << 32) + first // 4 + fly.arange(PART // 4)
    uniform = fly.stack(fly.rand4x(seed, offsets), axis=1).reshape(PART)
    return -fly.log(-fly.log(uniform))


@fly.kernel
def nominate(
    logits: fly.Tensor, temperatures: fly.Tensor, seed: fly.Tensor, scores: fly.Tensor, nominees: fly.Tensor
) -> None:
    part = fly.block_id(0)
    row = fly.block_id(1)
    first = part * PART
    values = fly.load(logits, (row, first + fly.arange(PART)), other=-math.inf).to(fly.f32)
    noisy = fly.fma(gumbel_noise(seed[0], row, first), temperatures[row], values)
    scores[row, part] = fly.max(noisy)
    nominees[row, part] = first + fly.argmax(noisy)


@fly.kernel(threads=32)
def elect(scores: fly.Tensor, nominees: fly.Tensor, tokens: fly.Tensor, PARTS: fly.Constexpr[int]) -> None:
    row = fly.block_id(0)
    tokens[row] = nominees[row, fly.argmax(scores[row, fly.arange(PARTS)])]


@fly.op("example::sample", "(logits: f32|bf16[B, V], temperatures: f32[B], seed: i64[1]) -> (tokens: i64[B])")
def sample(logits: torch.Tensor, temperatures: torch.Tensor, seed: torch.Tensor, tokens: torch.Tensor) -> None:
    """Temperatures are positive. The seed is in a tensor, so that it can change between the replays of a graph."""
    rows, vocabulary = logits.shape
    parts = fly.cdiv(vocabulary, PART)
    scores = temperatures.new_empty(rows, parts)
    nominees = tokens.new_empty(rows, parts)
    nominate[parts, rows](logits, temperatures, seed, scores, nominees)
    elect[rows](scores, nominees, tokens, PARTS=parts)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    draws = 256
    logits = torch.full((2500,), -20.0, device=device)
    logits[[5, 6, 2499]] = torch.tensor([0.0, -0.5, -1.0], device=device)
    temperatures = torch.full((draws,), 0.5, device=device)
    tokens = sample(logits.expand(draws, -1), temperatures, torch.tensor([7], device=device))
    chances = (logits.double() / 0.5).softmax(0)
    deviations = (tokens.bincount(minlength=len(logits)) - draws * chances) / (draws * chances * (1 - chances)).sqrt()
    assert deviations.abs().max() < 3
    print(f"the tokens are as frequent as softmax says on {device}")
