"""A router's formula: each token's best experts by a score of its logits, and their weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import flydsl as fly

_LARGEST = torch.finfo(torch.float32).max
_SMALLEST = torch.finfo(torch.float32).tiny

SCORINGS = ("sigmoid", "softmax", "sqrtsoftplus")

Score = Callable[[fly.Tile], fly.Tile]


class Rule(NamedTuple):
    """What a router's kernels are compiled for."""

    experts: int
    topk: int
    scoring: str
    groups: int
    topk_groups: int
    renormalize: bool


def _finite(x: fly.Tile) -> fly.Tile:
    return fly.clamp(x, -_LARGEST, _LARGEST)


def _softmax_over(rows: fly.Tile) -> Score:
    rows = fly.where(fly.isnan(rows), -math.inf, _finite(rows))
    largest = _finite(fly.max(rows, axis=1, keepdims=True))
    share = 1 / fly.sum(fly.exp(rows - largest), axis=1, keepdims=True)
    return lambda x: fly.exp(_finite(x) - largest) * share


def _sqrt_softplus(x: fly.Tile) -> fly.Tile:
    """By ln(1 + e^x) = max(x, 0) + ln(1 + e^-|x|), which cannot overflow."""
    small = fly.exp(-abs(x))
    rounded = 1 + small
    positive_part = fly.clamp(x, 0, _LARGEST)
    # The last term restores what adding 1 rounded away, which is all there is when x is far below zero.
    logarithm = fly.log(rounded) + (small - (rounded - 1))
    return fly.sqrt(positive_part + logarithm)


def _score_function(scoring: str, rows: fly.Tile) -> Score:
    """The function that scores any logit of these rows."""
    if scoring == "softmax":
        return _softmax_over(rows)
    return fly.sigmoid if scoring == "sigmoid" else _sqrt_softplus


def normalised(scores: fly.Tile) -> fly.Tile:
    """Along the last axis. Scores that have all underflowed stay zero."""
    total = fly.sum(scores, axis=-1, keepdims=scores.ndim > 1)
    return scores / fly.maximum(total, _SMALLEST)


def _in_best_groups(merit: fly.Tile, rule: Rule, *, by_best_two: bool) -> fly.Tile:
    """The merits, with NaN, which ranks last, for the experts of every other group."""
    tokens = merit.shape[0]
    members = fly.where(fly.isnan(merit), -math.inf, merit).reshape(tokens, rule.groups, -1)
    best = fly.max(members, axis=2, keepdims=True)
    worth = best
    if by_best_two and members.shape[2] > 1:
        runner_up = fly.max(fly.where(members == best, -math.inf, members), axis=2, keepdims=True)
        is_tied = fly.sum(members == best, axis=2, keepdims=True) > 1
        worth = best + fly.where(is_tied, best, runner_up)

    # Every group against every other, with ties to the lowest.
    rival_worth = worth.permute(0, 2, 1)
    group = fly.arange(rule.groups)
    is_better = rival_worth > worth
    wins_tie = (rival_worth == worth) & (group < group[:, None])
    rank = fly.sum(is_better | wins_tie, axis=2, keepdims=True)
    return fly.where(rank < rule.topk_groups, members, math.nan).reshape(merit.shape)


def pick(
    logits: fly.Tensor, bias: fly.Tensor | None, tokens: fly.Tile, scale: float, rule: Rule, *, early: bool = False
) -> tuple[fly.Tile, fly.Tile]:
    """The weights and ids for a column of tokens, which must all exist. The op has checked the count of experts."""

    def load(tensor: fly.Tensor, *indices: fly.Tile) -> fly.Tile:
        return fly.load(tensor, indices, check=False, early=early).to(fly.f32)

    experts = fly.arange(rule.experts)
    rows = load(logits, tokens, experts)
    score = _score_function(rule.scoring, rows)
    merit = rows  # with no bias, the logits are in the scores' order, and do not saturate
    if bias is not None:
        merit = score(rows) + load(bias, experts)
    if rule.topk_groups < rule.groups:
        merit = _in_best_groups(merit, rule, by_best_two=bias is not None)
    _, ids = fly.topk(merit, rule.topk)
    fly.release_dependents()

    # Scoring the winners again costs less than keeping every score.
    scores = score(load(logits, tokens, ids))
    scores = fly.where(fly.isnan(scores), 0, scores)
    if rule.renormalize:
        return normalised(scores) * scale, ids
    if rule.scoring == "sqrtsoftplus":  # the only weights that exceed the scale
        return _finite(scores * scale), ids
    return scores * scale, ids
