"""`kda_decode`, `mla_decode` and `attn_res`."""

import math

import pytest
import torch
from harness import relative_error, to_device
from references import attention as reference

import flydsl as fly
from flydsl import kernels

ROUNDING = 3e-3  # of a bf16 result


def normal(*shape, scale=1.0):
    return (torch.randn(shape) * scale).bfloat16()


def moved(tensors, device):
    return {name: to_device(tensor, device) for name, tensor in tensors.items()}


def kda_inputs(tokens, heads, slots, dim=128):
    width = heads * dim
    qkv, gate, f_a, beta = normal(tokens, 4 * width + dim + 8).split([3 * width, width, dim, 8], 1)
    return {
        "qkv": qkv,
        "conv_weight": normal(3 * width, 4, scale=0.5),
        "conv_state": normal(slots, 3 * width, 3),
        "f_a": f_a,
        "f_b_weight": normal(width, dim, scale=dim**-0.5),
        "beta": beta[:, :heads],
        "a_log": torch.randn(heads + 1) / 2,
        "dt_bias": torch.randn(width) - 2,
        "state": torch.randn(slots, heads, dim, dim),
        "output_gate": gate,
        "norm_weight": normal(dim),
    }


def check_kda(inputs, device, reads, writes, lower_bound=-5.0):
    pools = inputs["conv_state"], inputs["state"]
    is_slot = ((reads >= 0) & (reads < len(pools[0]))).float()
    window, state = (pool[reads.clamp(0, len(pool) - 1)].movedim(0, -1).mul(is_slot).movedim(-1, 0) for pool in pools)
    given = {name: inputs[name] for name in ("qkv", "conv_weight", "f_a", "f_b_weight", "beta", "a_log", "dt_bias")}
    core, *updated = reference.kda(**given, window=window, state=state, lower_bound=lower_bound)
    expected = [pool.double() for pool in pools]
    for token, slot in enumerate(writes.tolist()):
        for pool, new in zip(expected, updated):
            if 0 <= slot < len(pool):
                pool[slot] = new[token]

    ours = moved(inputs | {"read_slots": reads, "write_slots": writes}, device)
    out = kernels.kda_decode(**ours, lower_bound=lower_bound)
    if "output_gate" in inputs:
        core = reference.gated_norm(core, inputs["output_gate"], inputs["norm_weight"])
    assert relative_error(out, core) < ROUNDING
    assert torch.equal(ours["conv_state"].cpu().double(), expected[0])
    assert relative_error(ours["state"], expected[1]) < (1e-6 if pools[1].dtype is torch.float32 else ROUNDING)


def test_kda_reads_and_writes_only_slots_of_the_pool(device):
    check_kda(kda_inputs(4, 2, 5), device, torch.tensor([3, -1, 0, 5]), torch.tensor([3, 1, -1, 1 << 32]))


def test_kda_takes_pools_that_lie_the_other_way_round_and_far_apart(device):
    inputs = kda_inputs(2, 1, 2)
    inputs["conv_state"] = normal(2, 3, 384).mT
    inputs["state"] = normal(2, 3, 128, 128)[:, 1:2].mT
    del inputs["output_gate"], inputs["norm_weight"]
    slots = torch.tensor([1, 0], dtype=torch.int32)
    check_kda(inputs, device, slots, slots, lower_bound=None)


def test_kda_with_more_blocks_than_run_at_once(device):
    tokens = fly.properties(device).multiprocessors + 3
    slots = torch.randperm(tokens)
    slots[-2:] = torch.tensor([-1, 1 << 32])  # which earlier blocks prefetch
    check_kda(kda_inputs(tokens, 2, tokens, dim=16), device, slots, slots)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "heads", "dim"), [(16, 12, 128), (64, 12, 128), (3, 96, 128), (40, 8, 256), (40, 7, 33)]
)
def test_kda_of_a_large_batch(tokens, heads, dim):
    inputs = kda_inputs(tokens, heads, tokens, dim)
    inputs["beta"] = normal(tokens, heads)
    slots = torch.randperm(tokens)
    check_kda(inputs, torch.device("cuda"), slots, slots)


@pytest.mark.parametrize(("name", "lower_bound"), [("bounded", -5.0), ("softplus", None)])
def test_kda_matches_upstream(device, golden, name, lower_bound):
    known = {key[4:].removesuffix("_bf16"): value for key, value in golden("k3_attention").items() if key[:4] == "kda_"}
    inputs = {key: known[key] for key in kda_inputs(1, 1, 1, dim=8)} | {"state": known["state"].float()}
    ours = moved(inputs | {"read_slots": torch.arange(2)}, device)
    assert relative_error(kernels.kda_decode(**ours, lower_bound=lower_bound), known[f"{name}_out"]) < 2 * ROUNDING
    assert relative_error(ours["state"][:, :, ::16], known[f"{name}_state_rows"]) < 2 * ROUNDING
    assert torch.equal(ours["conv_state"].cpu(), known["new_conv_state"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm_weight": None}, "must be given together"),
        ({"lower_bound": 5.0}, "at most 0"),
        ({"lower_bound": "none"}, "lower_bound"),
        ({"eps": -1.0}, "eps must be finite and not negative"),
        ({"a_log": torch.zeros(1)}, "each of the 2 heads"),
        ({"dt_bias": torch.zeros(7)}, "dt_bias"),
        ({"read_slots": torch.zeros(3, dtype=torch.int32)}, "read_slots"),
    ],
)
def test_a_refused_kda_leaves_the_pools(change, message):
    inputs = kda_inputs(2, 2, 2, dim=16) | {"read_slots": torch.arange(2)}
    before = inputs["state"].clone(), inputs["conv_state"].clone()
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.kda_decode(**inputs | change)
    assert torch.equal(inputs["state"], before[0]) and torch.equal(inputs["conv_state"], before[1])


def mla_inputs(lengths, heads, page_size):
    """The pages are in no order. Past a length, the cache has NaN and the table has pages that do not exist."""
    batch = len(lengths)
    width = fly.cdiv(max(lengths), page_size) + 1
    rows = normal(batch, width * page_size, 576)
    table = torch.randperm(batch * width, dtype=torch.int32).view(batch, width)
    cache = rows.new_empty(batch * width, page_size, 576)
    for sequence, length in enumerate(lengths):
        rows[sequence, max(length, 0) :] = math.nan
        cache[table[sequence]] = rows[sequence].view(width, page_size, 576)
        table[sequence, fly.cdiv(max(length, 0), page_size) :] = -(1 << 30)
    return {
        "q": normal(batch, heads, 576),
        "cache": cache,
        "block_table": table,
        "lengths": torch.tensor(lengths).int(),
    }


def check_mla(inputs, device):
    out = kernels.mla_decode(**moved(inputs, device), scale=0.07).cpu()
    torch.testing.assert_close(out.double(), reference.mla(**inputs, scale=0.07), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("lengths", "heads", "page_size"),
    [([150], 12, 64), ([0], 1, 64), ([0, 130, 1, -3, 64], 5, 128), ([70, 9], 17, 7), ([65, 3], 128, 64)],
)
def test_mla(device, lengths, heads, page_size):
    check_mla(mla_inputs(lengths, heads, page_size), device)


@pytest.fixture
def three_shares(monkeypatch):
    from flydsl.kernels.attention import mla

    def few_shares(q, page_size):
        usual = tiling(q, page_size)
        return usual._replace(division=usual.division._replace(shares=3))

    tiling = mla._tiling
    monkeypatch.setattr(mla, "_tiling", few_shares)


@pytest.mark.parametrize("empty", [2, 130], ids=["with no plan", "planned"])
def test_mla_with_several_sequences_in_a_share(device, three_shares, empty):
    check_mla(mla_inputs([5, 200, 0, 0, 30, 1, 260, *[0] * empty, 7], 3, 64), device)


def test_mla_with_many_heads_follows_scores_that_rise_a_little_or_leap(device, three_shares):
    inputs = mla_inputs([750], 64, 64)
    for chunk, factor in {1: 2, 2: 30, 6: 3, 11: 40}.items():  # each share has four chunks
        inputs["cache"][inputs["block_table"][0, chunk], 5, 512:] *= factor
    check_mla(inputs, device)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [12, 32, 128])
@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("batch", [16, 19])
def test_mla_with_lengths_that_differ_widely(heads, page_size, batch):
    check_mla(mla_inputs([20_000, 1, *torch.randint(0, 700, (batch - 2,)).tolist()], heads, page_size), "cuda")


def test_mla_stops_at_the_end_of_its_table(device):
    inputs = mla_inputs([64], 12, 64)
    inputs["block_table"] = inputs["block_table"][:, :1].clone()
    out = kernels.mla_decode(**moved(inputs | {"lengths": torch.tensor([1 << 40])}, device), scale=0.07)
    assert relative_error(out, reference.mla(**inputs, scale=0.07)) < 2 * ROUNDING


@pytest.mark.parametrize(("valid", "written", "is_full"), [(None, -1, False), (0, 0, True), (5, 5, True), (3, 1, True)])
def test_attn_res(device, valid, written, is_full):
    inputs = {"prefix": normal(2, 1000), "blocks": normal(6, 2, 1000), "rms_weight": normal(1000)}
    inputs["res_weight"] = normal(1, 1000, scale=0.05)
    if is_full:
        inputs |= {"out_norm_weight": normal(1000), "delta": normal(2, 1000)}
        inputs["blocks"][[written, *range(valid, 6)]] = math.nan
    prefix = inputs["prefix"] + inputs.get("delta", 0)
    blocks = inputs["blocks"].clone()
    if written >= 0:
        blocks[written] = prefix
    expected = reference.mix(torch.cat([blocks[:valid], prefix[None]]), inputs["res_weight"], inputs["rms_weight"])
    if is_full:
        expected = reference.rms_norm(expected, inputs["out_norm_weight"])

    ours = moved(inputs, device)
    out = kernels.attn_res(**ours, eps=1e-5, num_valid_blocks=valid, block_write_idx=written)
    assert relative_error(out, expected) < ROUNDING
    assert torch.equal(ours["prefix"].cpu(), prefix)
    torch.testing.assert_close(ours["blocks"].cpu(), blocks, rtol=0, atol=0, equal_nan=True)


def test_attn_res_normalises_candidates_that_cancel(device):
    prefix = normal(1, 1000, scale=100)
    blocks = -prefix[None]
    blocks[..., 0] = prefix[..., 0] = 1
    ones = torch.ones(1000, dtype=torch.bfloat16)
    inputs = {"prefix": prefix, "blocks": blocks, "res_weight": 0 * ones, "rms_weight": ones, "out_norm_weight": ones}
    expected = reference.rms_norm((prefix.double() + blocks[0]) / 2, ones)
    assert relative_error(kernels.attn_res(**moved(inputs, device), eps=1e-5), expected) < ROUNDING


def test_attn_res_matches_upstream(device, golden):
    known = moved({key[4:-5]: value for key, value in golden("k3_attention").items() if key[:4] == "res_"}, device)
    inputs = [known[name] for name in ("prefix", "blocks", "res_weight", "rms_weight")]
    assert relative_error(kernels.attn_res(*inputs, 1e-5), known["plain"].double()) < ROUNDING
    options = {name: known[name] for name in ("out_norm_weight", "delta")}
    out = kernels.attn_res(*inputs, 1e-5, **options, num_valid_blocks=3, block_write_idx=3)
    assert relative_error(out, known["full"].double()) < ROUNDING
    assert torch.equal(known["prefix"], known["full_prefix"]) and torch.equal(known["blocks"][3], known["full_prefix"])


@pytest.mark.parametrize("change", [{"num_valid_blocks": 3}, {"block_write_idx": 2}, {"delta": normal(2, 8)}])
def test_a_refused_attn_res_names_the_argument(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        kernels.attn_res(normal(1, 8), normal(2, 1, 8), normal(8), normal(8), 1e-5, **change)


def test_mla_with_no_heads_gives_nothing():
    inputs = mla_inputs([3], 1, 64) | {"q": normal(1, 0, 576), "scale": 1.0}
    assert kernels.mla_decode(**inputs).shape == (1, 0, 512)


def test_a_planned_mla_with_an_empty_table_gives_zeros(device):
    inputs = mla_inputs([3] * 17, 1, 64) | {"block_table": torch.zeros(17, 0, dtype=torch.int32)}
    assert not kernels.mla_decode(**moved(inputs, device), scale=0.1).any()


@pytest.mark.parametrize("scale", [math.nan, -math.inf, 1e39])
def test_mla_refuses_a_scale_that_is_not_finite(scale):
    with pytest.raises(ValueError, match="scale must be finite"):
        kernels.mla_decode(**mla_inputs([3], 1, 64), scale=scale)


def test_they_compile_into_one_graph():
    inputs = kda_inputs(2, 1, 2, dim=16) | {"read_slots": torch.arange(2)}
    attention = mla_inputs([3], 1, 64)
    residuals = normal(1, 8), normal(2, 1, 8), normal(8), normal(8)

    def step(inputs):
        mixed = kernels.attn_res(*residuals, 1e-5)
        return kernels.kda_decode(**inputs), kernels.mla_decode(**attention, scale=0.1), mixed, inputs["state"]

    expected = step({name: tensor.clone() for name, tensor in inputs.items()})
    torch.testing.assert_close(torch.compile(step, fullgraph=True, backend="aot_eager")(inputs), expected)
