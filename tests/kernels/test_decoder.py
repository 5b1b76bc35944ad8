"""The whole Kimi-K3 decoder, in a small configuration."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from harness import relative_error, with_helpers
from references import decoder as reference

from flydsl import kernels
from flydsl.cli.subjects import record
from flydsl.kernels.decoder.sublayers import Batch
from flydsl.runtime.launch.recording import Recorder

# Every expert is picked, as rounding could otherwise change the picks.
MOE = kernels.KimiK3MoEConfig(
    hidden_dim=192, latent_dim=128, num_experts=2, topk=2, intermediate_dim=64, shared_intermediate_dim=64
)
CONFIG = kernels.KimiK3Config(
    moe=MOE, vocab_size=80, num_layers=3, num_heads=2, q_lora_rank=64, dense_intermediate_dim=64, snapshot_period=2
)
TOKENS = torch.tensor([[3, 79], [0, 41], [40, 41]])
TOLERANCE = 3e-2


def loaded(state, config=CONFIG, **options):
    decoder = kernels.KimiK3Decoder(config, **options)
    decoder.load_state_dict(state)
    return decoder


def place(position, device="cpu"):
    """Two sequences, in slots and pages that are in no order."""
    tensors = [2, 0], [[4, 1], [0, 3]], [position + 1] * 2
    return Batch(*(torch.tensor(each, dtype=torch.int32, device=device) for each in tensors))


def check_steps(device, group=None):
    torch.manual_seed(0)
    state = reference.random_checkpoint(CONFIG)
    decoder = loaded(state, device=device, group=group)
    caches = decoder.new_caches(slots=3, pages=5, page_size=2)
    theirs = [{} for _ in range(CONFIG.num_layers)]
    for position, tokens in enumerate(TOKENS):
        logits = decoder(tokens.to(device), caches, *place(position, device))
        assert relative_error(logits, reference.step(CONFIG, state, tokens, theirs)) < TOLERANCE


def test_several_tokens_on_one_rank(device):
    check_steps(device)


def test_several_tokens_on_two_ranks():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", __file__]
    done = subprocess.run(command, env=with_helpers(), capture_output=True, text=True)
    assert done.stdout.count("matches") == 2, done.stderr


@pytest.mark.parametrize("index", [0, 2])
def test_attention_matches_transformers_kimi_linear(index):
    """Its decay has no bound, its KDA's gate has two matrices, and its MLA has no gate."""
    modelling = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    config = dataclasses.replace(CONFIG, gate_lower_bound=None)
    sizes = {"hidden_size": 192, "num_attention_heads": 2, "num_key_value_heads": 2, "linear_num_heads": 2}
    their_config = modelling.KimiLinearConfig(**sizes, q_lora_rank=64, attn_implementation="eager")
    state = reference.random_attention(config, config.has_mla(index))
    if config.has_mla(index):
        theirs = modelling.KimiLinearAttention(their_config, 4)
        state["g_proj.weight"].zero_()  # which halves the result
        renamed = {"o_proj.weight": state["o_proj.weight"] / 2}
        mask = torch.full((3, 3), -torch.inf).triu(1)
    else:
        theirs = modelling.KimiLinearDeltaAttention(their_config, 0)
        state["g_proj.weight"] = state["g_proj.weight"][:128].repeat(2, 1)
        renamed = {f"forget_gate.{name}": state[name] for name in ("f_a_proj.weight", "f_b_proj.weight", "dt_bias")}
        renamed["forget_gate.A_log"] = state["A_log"][:2].view(1, 1, 2, 1)
        renamed["conv1d.weight"] = torch.cat([state[f"{name}_conv1d.weight"] for name in "qkv"])
        renamed |= {"g_a_proj.weight": state["g_proj.weight"][:128], "g_b_proj.weight": torch.eye(128).repeat(2, 1)}
        mask = None
    assert not theirs.load_state_dict(state | renamed, strict=False).missing_keys
    x = torch.randn(2, 3, 192).bfloat16()
    expected = theirs(x.float(), attention_mask=mask)
    expected = expected[0] if isinstance(expected, tuple) else expected

    ours = kernels.KimiK3Decoder(config).layers[index].self_attn
    ours.load_state_dict(state)
    cache = ours.new_cache(3, 5, 2)
    out = torch.stack([ours(x[:, position].clone(), cache, place(position)) for position in range(3)], 1)
    assert relative_error(out, expected.double()) < 1e-2


def test_what_is_outside_a_pool_is_written_nowhere():
    decoder = loaded(reference.random_checkpoint(CONFIG))
    caches = decoder.new_caches(slots=3, pages=5, page_size=2)
    for slots, table, lengths in (([-1, 3], [[5, 5], [-1, 0]], [1, 2]), ([-1, -1], [[0, 1], [2, 3]], [0, 5])):
        batch = (torch.tensor(each, dtype=torch.int32) for each in (slots, table, lengths))
        assert decoder(TOKENS[0], caches, *batch).isfinite().all()
    assert not any(pool.any() for layer in caches.layers for pool in layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": TOKENS[0].float()}, "tokens must be an int32 or int64 tensor"),
        ({"lengths": torch.ones(3, dtype=torch.int32)}, r"lengths must have shape \[sequences\], got \[3\]"),
        ({"block_table": torch.ones(2, dtype=torch.int32)}, r"block_table must have shape \[sequences, pages\]"),
        ({"block_table": torch.ones(1, 1, dtype=torch.int32).expand(2, 1 << 30)}, "more rows than can be counted"),
        ({"pages": torch.zeros(5, 2, 512, dtype=torch.bfloat16)}, "the cache of layer 2"),
    ],
)
def test_a_refused_call_leaves_the_caches(change, message):
    decoder = loaded(reference.random_checkpoint(CONFIG))
    *first, (pages,) = decoder.new_caches(slots=3, pages=5, page_size=2).layers
    arguments = {"tokens": TOKENS[0], "pages": pages, **place(0)._asdict()} | change
    caches = kernels.KimiK3Caches([*first, (arguments.pop("pages"),)])
    with pytest.raises((TypeError, ValueError), match=message):
        decoder(caches=caches, **arguments)
    assert not any(pool.any() for layer in caches.layers for pool in layer)


@pytest.mark.sweep
def test_a_bundle_of_it_has_every_kernel_of_a_step():
    record(recorder := Recorder(), "kimi_k3_decoder ranks=8", "gfx950", [1])
    names = {noted.specialisation.compiled.name for noted in recorder.noted.values()}
    assert names >= {"look_up", "mix", "step", "attend", "gate_up", "project"}
    with pytest.raises(ValueError, match="5 ranks cannot share"):
        record(recorder, "kimi_k3_decoder ranks=5", "gfx950", [1])


def test_pools_of_a_servers_own_are_checked():
    (conv_state, state), *_, (pages,) = kernels.KimiK3Decoder(CONFIG).new_caches(slots=2, pages=1).layers
    with pytest.raises(TypeError, match="layer 1 must be a tuple of tensors"):
        kernels.KimiK3Caches([(conv_state, state), pages])
    with pytest.raises(ValueError, match="layer 0 must have as many slots"):
        kernels.KimiK3Caches([(conv_state[:1], state), (pages,)])
    with pytest.raises(ValueError, match="layer 0's cache share memory"):
        kernels.KimiK3Caches([(conv_state, state[:1].expand_as(state))])
    with pytest.raises(ValueError, match="layers 0 and 1 have the same pool"):
        kernels.KimiK3Caches([(pages,), (pages[:],)])
    with pytest.raises(TypeError, match="got generator"):
        kernels.KimiK3Caches((pool,) for pool in [pages])


def test_loading_names_what_is_missing_misshapen_or_unknown():
    state = reference.random_checkpoint(CONFIG)
    del state["model.layers.1.self_attn.dt_bias"]
    state = {name: tensor for name, tensor in state.items() if "layers.0.mlp." not in name}
    state["model.layers.2.self_attn.kv_b_proj.weight"] = torch.zeros(3, 512)
    state["model.layers.2.stray.weight"] = torch.zeros(1)
    with pytest.raises(RuntimeError) as error:
        loaded(state)
    for text in ("1.self_attn.dt_bias is missing", "0.mlp.up_proj.weight", "must have shape [512, 512]", "2.stray"):
        assert text in str(error.value)


def test_its_own_state_loads_again_unless_it_is_of_a_later_version():
    state = loaded(reference.random_checkpoint(CONFIG)).state_dict()
    torch.testing.assert_close(loaded(state).state_dict(), state, rtol=0, atol=0)
    with pytest.raises(ValueError, match="version 2"):
        loaded(state | {"version": torch.tensor(2)})


def test_a_cleared_slot_is_zeros_and_the_others_stay():
    caches = kernels.KimiK3Decoder(CONFIG).new_caches(slots=2, pages=1)
    for pool in caches.layers[0]:
        pool.fill_(1)
    for outside in (-1, 2, None):
        with pytest.raises((TypeError, ValueError), match=r"slot must be from 0 to 1|integer"):
            caches.clear(outside)
    assert all(pool.all() for pool in caches.layers[0])
    caches.clear(1)
    assert all(pool[0].all() and not pool[1].any() for pool in caches.layers[0])


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    check_steps("cpu", torch.distributed.group.WORLD)
    print("matches")
    torch.distributed.destroy_process_group()
