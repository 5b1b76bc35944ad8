"""The tuned operator `flydsl::fused_moe`, which hands a call to the direct or the grouped kernels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.experts import heuristic, tuning, variants
from flydsl.kernels.experts.batches import Batches, run_batched_experts
from flydsl.kernels.experts.direct import DirectPlan, PendingRouting, run_direct_experts
from flydsl.kernels.experts.grouped import GroupedPlan, run_grouped_experts
from flydsl.kernels.experts.projections import Experts, Result
from flydsl.kernels.experts.tilings import Direct
from flydsl.kernels.experts.tokens import Tokens
from flydsl.kernels.routing.routes import Routing, Sorting


def _key(
    x: Tokens,
    experts: Experts,
    routing: Routing | Batches,
    out: torch.Tensor,
    sorting: Sorting | None = None,
    pending: PendingRouting | None = None,
    scale: float = 1.0,
) -> dict[str, Any]:
    key = {
        "experts": experts.number,
        "width": experts.width,
        "inner": experts.inner,
        "weights": experts.format,
        "dtype": out.dtype,
    }
    if isinstance(routing, Batches):
        key |= {"tokens": routing.expected * experts.number, "topk": 1, "batch": out.shape[1]}
    else:
        key |= {"tokens": routing.local_tokens(experts.number), "topk": routing.ids.shape[1]}
    if sorting:
        key["block_size"] = sorting.block_size
    if not experts.is_gated:
        key["parts"] = 1
    return key


@fly.autotune(
    "flydsl::fused_moe",
    stages=variants.VARIANTS,
    key=_key,
    heuristic=heuristic.choose,
    reference=tuning.reference,
    outputs=("out",),
    tolerance=0.04,  # an activation on the edge between two FP8 values may round either way
    example=tuning.example,
    models=tuning.MODELS,
    table=Path(__file__).parents[1] / "tables" / "fused_moe.csv",
    table_serves_other_shapes=False,
    tune_on_first_call=False,
    monotonic=True,
)
def run_experts(
    x: Tokens,
    experts: Experts,
    routing: Routing | Batches,
    out: torch.Tensor,
    sorting: Sorting | None = None,
    pending: PendingRouting | None = None,
    scale: float = 1.0,
    *,
    sort: int,
    gate_up: Any,
    down: Any,
    reduction: bool,
) -> None:
    """The routing may come with its `sorting`, or be `pending`. `reduction` says whether that is atomic."""
    result = Result(out, scale)
    if isinstance(routing, Batches):
        run_batched_experts(x, experts, routing, GroupedPlan(gate_up, down, sort, atomic=False), result)
    elif isinstance(gate_up, Direct):
        is_sorted = sort != variants.UNSORTED
        run_direct_experts(x, experts, routing, DirectPlan(gate_up, down, is_sorted, reduction), result, pending)
    else:
        if pending:
            pending.launch_alone()
        run_grouped_experts(x, experts, routing, GroupedPlan(gate_up, down, sort, reduction), result, sorting)
