import pytest
import torch
from harness import poisoned
from references.sorting import assert_sorted

from flydsl import kernels
from flydsl.kernels.routing import sorting
from flydsl.kernels.routing.routes import Routing

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

MOST_TALLIED = [pytest.param(tokens, marks=pytest.mark.sweep) for tokens in (4096, 4097)]  # and one more


def check_sort(device, ids, experts, block_size):
    weights = torch.rand(ids.shape)
    outputs = sorting.sort_routes(Routing(weights.to(device), ids.to(device)), experts, block_size).routes
    assert_sorted(outputs, ids, weights, experts, block_size)
    return outputs


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("tokens", [1, 16, 17, 64, 65, 256, 257, 512, 513, 1024, 1025, *MOST_TALLIED])
def test_sorts_on_both_sides_of_every_threshold(device, tokens):
    check_sort(device, torch.randint(896, (tokens, 16), dtype=torch.int32), 896, 16)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("tokens", "topk", "experts", "block_size"),
    [(5, 1, 1, 8), (37, 6, 7, 256), (3, 127, 2048, 64), (2500, 7, 130, 128), (17000, 1, 2047, 8), (50, 3, 9, 48)],
)
def test_sorts_any_shape(device, tokens, topk, experts, block_size):
    check_sort(device, torch.randint(experts, (tokens, topk), dtype=torch.int32), experts, block_size)


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize("tokens", [9, 1100])
def test_maps_and_drops_strided_wide_ids_and_zeroes_a_matrix(device, tokens):
    choices = torch.tensor([*range(-2, 42), 2**32 + 1, -(2**32) + 2, 2**31, 2**63 - 1])
    ids = choices[torch.randint(len(choices), (16, tokens))].T
    weights = torch.rand(tokens, 32).bfloat16()
    expert_map = torch.randint(-3, 12, (80,))
    expert_map[:4:2] = torch.tensor([2**32, 2**32 + 3])
    matrix = poisoned((tokens, 50), torch.bfloat16, device)
    routing = Routing(weights.to(device)[:, ::2], ids.to(device))
    mapped = routing._replace(expert_map=expert_map.to(device)[::2])
    outputs = sorting.sort_routes(mapped, 10, 8, zeroed=matrix[:, 3:40]).routes
    assert_sorted(outputs, ids, weights[:, ::2], 10, 8, dict(enumerate(expert_map[::2].tolist())))
    assert not matrix[:, 3:40].any() and matrix[:, :3].isnan().all() and matrix[:, 40:].isnan().all()
    assert_sorted(sorting.sort_routes(routing, 10, 8).routes, ids, weights[:, ::2], 10, 8)


@pytest.mark.sweep
def test_sums_more_chunks_than_one_tile_holds(device):
    check_sort(device, torch.randint(20, (16500, 8), dtype=torch.int32), 20, 32)


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("tokens", [16, 1100])
@pytest.mark.parametrize("chosen", [[895] * 16, range(0, 896, 56), [-1] * 16], ids=["one", "sixteen", "none"])
def test_every_token_may_name_the_same_experts(device, tokens, chosen):
    check_sort(device, torch.tensor(chosen, dtype=torch.int32).repeat(tokens, 1), 896, 16)


@pytest.mark.parametrize(("routes", "blocks"), [(16, 16), (896, 896), (1024, 960)])
def test_allocates_by_the_bound_on_blocks(device, routes, blocks):
    outputs = check_sort(device, torch.arange(routes, dtype=torch.int32).view(-1, 16) % 896, 896, 16)
    assert [len(tensor) for tensor in outputs] == [blocks * 16, blocks * 16, blocks, 2]


def test_token_counts_share_a_few_plans():
    assert len({sorting.plan_sort(tokens, 16, 896, 32) for tokens in range(20000)}) <= 7


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("case", ["hand", "handmask", "k3b1", "multi", "ep", "local"])
def test_matches_aiter(device, golden, case):
    data = {key.partition("_")[2]: value for key, value in golden("moe_sorting").items() if key.startswith(f"{case}_")}
    experts, block_size, live, rows, blocks = data["params"].tolist()
    ids = data["topk_ids"].to(device)
    weights = data["topk_weights"].to(device)
    mask = data["expert_mask"].to(device) if "expert_mask" in data else None
    count = torch.tensor([live], dtype=torch.int32, device=device) if live < len(ids) else None
    *outputs, moe_buf = kernels.moe_sorting(ids, weights, experts, 24, torch.bfloat16, block_size, mask, count)
    assert [len(tensor) for tensor in outputs] == [rows, rows, blocks, 2]
    for actual, name in zip(outputs, ["sorted_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids"]):
        assert torch.equal(actual[: len(data[name])].cpu(), data[name]), name
    assert moe_buf.shape == (len(ids), 24) and moe_buf.dtype == torch.bfloat16 and not moe_buf.any()


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize("tokens", [0, 30, 4200])
def test_masks_experts_and_counts_only_live_tokens(device, tokens):
    ids = torch.randint(-1, 41, (tokens, 4)).int()
    weights = torch.rand(tokens, 4)
    mask = torch.randint(2, (40,)).int()
    local = {expert: index for index, expert in enumerate(mask.nonzero().flatten().tolist())}
    for count in (-3, tokens // 3, tokens + 5):
        on_device = mask.to(device), torch.tensor([count], dtype=torch.int32, device=device)
        outputs = kernels.moe_sorting(ids.to(device), weights.to(device), 40, 8, torch.float16, 16, *on_device)
        assert_sorted(outputs, ids, weights, 40, 16, local, live=min(max(count, 0), tokens))
        assert outputs[4].shape == (tokens, 8) and not outputs[4].any()


def test_the_buffer_is_as_wide_as_the_model_or_absent(any_device):
    ids = torch.tensor([[0, 1, 1]] * 3, dtype=torch.int32)
    weights = torch.rand(3, 3)  # more choices than experts
    for accumulate, shape in ((True, (3, 8195)), (False, (0, 0))):
        inputs = ids.to(any_device), weights.to(any_device), 2, 8195, torch.float32, 2
        outputs = kernels.moe_sorting(*inputs, accumulate=accumulate)
        assert_sorted(outputs, ids, weights, 2, 2)
        assert outputs[4].shape == shape and not outputs[4].any()


VALID = {"topk_ids": torch.zeros(3, 2).int(), "topk_weights": torch.ones(3, 2), "num_experts": 4, "model_dim": 8}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"topk_ids": torch.zeros(3, 2)}, TypeError, "topk_ids must be torch.int32 or torch.int64"),
        ({"topk_ids": torch.zeros(6).int()}, ValueError, r"topk_ids must have shape \[tokens, topk\]"),
        ({"topk_ids": torch.zeros(3, 128).int()}, ValueError, "choices in topk_ids must be from 1 to 127"),
        ({"topk_ids": torch.zeros(1, 2).int().expand(1 << 24, 2)}, ValueError, "number of tokens"),
        ({"topk_weights": torch.ones(3, 3)}, ValueError, "topk_weights must have shape"),
        ({"topk_weights": None}, TypeError, "topk_weights must be a torch.Tensor"),
        ({"num_experts": 4096}, ValueError, "num_experts must be from 1 to 2048"),
        ({"model_dim": 8.0}, TypeError, "model_dim must be an int"),
        ({"moebuf_dtype": "bf16"}, TypeError, "moebuf_dtype must be"),
        ({"block_size": 0}, ValueError, "block_size must be from 1 to 256"),
        ({"expert_mask": torch.ones(5).int()}, ValueError, "expert_mask must have shape"),
        ({"num_local_tokens": 2}, TypeError, "num_local_tokens must be a torch.Tensor"),
    ],
)
def test_a_refusal_names_its_cause(change, error, message):
    with pytest.raises(error, match=message):
        kernels.moe_sorting(**VALID | {"moebuf_dtype": torch.bfloat16} | change)


def test_the_bare_op_refuses_outputs_that_could_overflow():
    with pytest.raises(ValueError, match="rows must be from 32"):
        torch.ops.flydsl.moe_sorting(VALID["topk_ids"], VALID["topk_weights"], 4, 8, 31, None, None, torch.empty(0, 0))


@pytest.mark.sweep_unless_on("sm_90")
def test_compiles_whole_for_any_token_count(device):
    compiled = torch.compile(kernels.moe_sorting, fullgraph=True, backend="aot_eager")
    for tokens in (5, 9, 20):
        ids = torch.randint(8, (tokens, 2)).int()
        weights = torch.rand(tokens, 2)
        outputs = compiled(ids.to(device), weights.to(device), 8, 16, torch.bfloat16, 8)
        assert_sorted(outputs, ids, weights, 8, 8)
        assert outputs[4].shape == (tokens, 16) and not outputs[4].any()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 2000])
def test_a_graph_replays_with_new_routes(tokens):
    ids = torch.zeros(tokens, 16, dtype=torch.int32, device="cuda")
    weights = torch.rand(tokens, 16, device="cuda")
    mask = torch.ones(896, dtype=torch.int32, device="cuda")
    live = ids.new_zeros(1)
    inputs = ids, weights, 896, 3584, torch.bfloat16, 32, mask, live
    graph = torch.cuda.CUDAGraph()
    kernels.moe_sorting(*inputs)
    with torch.cuda.graph(graph):
        outputs = kernels.moe_sorting(*inputs)
    for count in (tokens, tokens // 2):
        ids.random_(896), live.fill_(count), outputs[4].fill_(1)
        graph.replay()
        assert_sorted(outputs, ids, weights, 896, 32, live=count)
        assert not outputs[4].any()
