import pytest
import torch
from references import kimi_k3 as reference

import flydsl as fly
from flydsl.kernels import kimi3_latent_projection_add3 as project

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

EPS = 1e-6


def inputs(tokens, width, columns, device="cpu", dtype=torch.bfloat16):
    """The rows of x differ in size, so that one row's norm cannot pass for another's. The addends are slices."""
    x = torch.randn(tokens, width, device=device) * (1 + torch.arange(tokens, device=device)[:, None] % 5)
    weight = torch.randn(columns, width, device=device) / width**0.5
    gamma = torch.rand(width, device=device) + 0.5
    addends = torch.randn(tokens, 2 * columns, device=device).to(dtype).chunk(2, 1)
    return x.to(dtype), weight.to(dtype), *addends, gamma.to(dtype)


def check(x, weight, prefix, shared, gamma, solution="auto"):
    eps = None if gamma is None else EPS
    actual = project(x, weight, prefix, shared, norm_weight=gamma, eps=eps, solution=solution)
    expected = reference.latent_projection(x, weight, prefix, shared, gamma, eps)
    assert actual.dtype == x.dtype
    assert ((actual - expected).norm(dim=1) < 4e-3 * expected.norm(dim=1)).all(), f"at {len(x)} tokens"


def sizes(device):
    return (3584, 7168) if device.type == "cuda" else (520, 40)


def variants(tokens, width=3584, columns=7168):
    x, weight, *addends, gamma = (
        torch.empty(shape, dtype=torch.bfloat16)
        for shape in ((tokens, width), (columns, width), (tokens, columns), (tokens, columns), (width,))
    )
    (decision,) = fly.explain(project, x, weight, *addends, norm_weight=gamma, eps=EPS)
    return decision


@pytest.mark.parametrize("solution", ["auto", "fused", pytest.param("composed", marks=pytest.mark.sweep)])
def test_every_row_at_1_to_17_tokens(device, solution):
    x, weight, prefix, shared, gamma = inputs(17, *sizes(device), device)
    for tokens in range(1, 17 if solution == "fused" else 18):
        check(x[:tokens], weight, prefix[:tokens], shared[:tokens], gamma, solution)


def test_both_sides_of_each_later_switch(device):
    shape = sizes(device) if device.type == "cuda" else (72, 24)
    chosen = {tokens: variants(tokens, *shape).variants for tokens in range(17, 300)}
    switches = [tokens for tokens in range(17, 299) if chosen[tokens] != chosen[tokens + 1]]
    assert switches
    for tokens in switches:
        check(*inputs(tokens, *shape, device))
        check(*inputs(tokens + 1, *shape, device))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2048, 2049, 5000])
def test_several_groups_of_tiles(tokens):
    check(*inputs(tokens, 3584, 7168, "cuda"))


@pytest.mark.sweep_unless_on("gfx950")
def test_tiles_of_tokens_in_several_groups(device, monkeypatch):
    monkeypatch.setattr("flydsl.kernels.dense.linear._MAX_GROUP", 2)
    check(*inputs(300, 72, 24, device))


@pytest.mark.sweep_unless_on("sm_80", "gfx950")
def test_odd_sizes_in_f16(any_device):
    x, weight, prefix, shared, gamma = inputs(2, 75, 67, any_device, torch.float16)
    check(x, weight, prefix, shared, gamma, "fused")
    check(x, weight, prefix, shared, None)


@pytest.mark.parametrize("tokens, columns", [(0, 8), (2, 0)])
def test_nothing_to_do(tokens, columns):
    x, weight, _, _, gamma = inputs(tokens, 16, 8)
    addend = x.new_empty(tokens, columns)
    assert project(x, weight[:columns], addend, addend, norm_weight=gamma, eps=EPS).shape == (tokens, columns)


def test_the_shipped_table_chooses_on_sm_90_only(monkeypatch):
    assert all("the exact row" in variants(tokens).source for tokens in (1, 2, 4, 8, 16, 64))
    monkeypatch.setenv("FLYDSL_TARGET", "gfx950")
    assert variants(1).source == "the heuristic"


def test_the_fast_paths_can_be_rolled_back(monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", "sm_80")
    assert variants(1).variants["path"] == "fused"
    monkeypatch.setenv("FLYDSL_DISABLE", "fused_latent")
    assert {variants(tokens).variants["path"] for tokens in (1, 2, 4, 8, 16)} == {"composed"}


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda a: {"prefix": a["prefix"][:, :4]}, r"prefix must have shape \[2, 8\]"),
        (lambda a: {"prefix": a["prefix"].float()}, "prefix must be torch.bfloat16"),
        (lambda a: {"shared_output": a["prefix"].to("meta")}, "shared_output must be torch.bfloat16 on cpu"),
        (lambda a: {"shared_output": a["prefix"].T.contiguous().T}, "shared_output must have an inner stride of 1"),
        (lambda a: {"weight": a["weight"].T}, "weight must have shape"),
        (lambda a: {"hidden_states": a["hidden_states"][0]}, "hidden_states must be a matrix"),
        (lambda a: {"norm_weight": a["norm_weight"][:8]}, r"norm_weight must have shape \[16\]"),
        (lambda a: {"norm_weight": a["norm_weight"].repeat(2)[::2]}, "norm_weight must have an inner stride"),
        (lambda a: {"eps": None}, "eps must be a positive number"),
        (lambda a: {"eps": 0.0}, "eps must be a positive number"),
        (lambda a: {"norm_weight": None}, "norm_weight was not given"),
        (lambda a: {"solution": "fastest"}, "solution must be one of"),
        (lambda a: {"solution": "rowcta_gemv"}, "takes 1 row, got 2"),
        (lambda a: {"solution": "gluon_mfma_add3"}, "takes 16 rows, got 2"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = "hidden_states", "weight", "prefix", "shared_output", "norm_weight"
    arguments = {**dict(zip(names, inputs(2, 16, 8))), "eps": EPS}
    with pytest.raises(ValueError, match=message):
        project(**{**arguments, **change(arguments)})


def test_a_solution_is_held_to_its_rows_and_targets(monkeypatch):
    with pytest.raises(ValueError, match="takes at most 16 rows, got 17"):
        check(*inputs(17, 520, 40), "fused")
    with pytest.raises(ValueError, match="is not for sm_90"):
        check(*inputs(16, 520, 40), "gluon_mfma_add3")
    check(*inputs(16, 520, 40), "skinny_add3")
    monkeypatch.setenv("FLYDSL_TARGET", "gfx950")
    check(*inputs(16, 520, 40), "gluon_mfma_add3")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 16, 40])
def test_a_graph_follows_its_inputs_and_weights_that_it_has_just_written(tokens):
    x, weight, prefix, shared, gamma = inputs(tokens, 3584, 7168, "cuda")
    left, right, zeros = *inputs(7168, 64, 3584, "cuda")[:2], torch.zeros_like(weight)

    def step():
        made = project(left, right, zeros, zeros)  # which lets the next kernel start at once
        return made, project(x, made, prefix, shared, norm_weight=gamma, eps=EPS)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        made, out = step()
    for _ in range(3):
        x.normal_(), left.normal_(std=0.02)
        graph.replay()
        expected = reference.latent_projection(x, made, prefix, shared, gamma, EPS)
        torch.testing.assert_close(out.double(), expected, rtol=2e-2, atol=2e-2)
