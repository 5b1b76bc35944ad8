import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import relative_error
from references import layer as layer_reference

from flydsl.kernels import KimiK3MoE, KimiK3MoEConfig

# No tile's width divides these, so tiles straddle the stacked matrices.
SMALL = KimiK3MoEConfig(
    hidden_dim=136,
    latent_dim=96,
    num_experts=12,
    topk=3,
    intermediate_dim=64,
    shared_intermediate_dim=40,
    routed_scale=1.5,
    situ_beta=2.0,
    situ_linear_beta=3.0,
    eps=0.1,  # large enough that the routed scale survives the norm
)
ONE_OF_EIGHT_RANKS = KimiK3MoEConfig(intermediate_dim=384, shared_intermediate_dim=768)


def loaded(config=SMALL, device="cpu"):
    state = layer_reference.random_checkpoint(config, device)
    layer = KimiK3MoE(config, device=device)
    layer.load_state_dict(state)
    return state, layer


def random_inputs(config, *shape, device="cpu"):
    return torch.randn(2, *shape, config.hidden_dim, device=device).bfloat16().unbind()


def check(config, state, inputs, out):
    expected = layer_reference.layer(config, state, *inputs)
    assert all(error < 8e-3 for error in map(relative_error, out, expected))


def test_matches_float64(device, poisoned_outputs):
    state, layer = loaded(SMALL, device)
    inputs = random_inputs(SMALL, 6, device=device)
    check(SMALL, state, inputs, layer(*inputs))


@pytest.mark.gpu
def test_a_graph_of_the_real_size_follows_its_inputs():
    state, layer = loaded(ONE_OF_EIGHT_RANKS, "cuda")
    for tokens in (1, 16, 300):
        inputs = random_inputs(ONE_OF_EIGHT_RANKS, tokens, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(*inputs)
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        check(ONE_OF_EIGHT_RANKS, state, [tensor[-2:] for tensor in inputs], out[-2:])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_torch_compile(device):
    state, layer = loaded(SMALL, device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 6):
        inputs = random_inputs(SMALL, tokens, device=device)
        check(SMALL, state, inputs, compiled(*inputs))


def test_casts_leave_the_weights_alone_and_a_residual_may_be_strided():
    state, layer = loaded()
    x, residual = random_inputs(SMALL, 2)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    torch.testing.assert_close(layer.to(torch.bfloat16).float().state_dict(), before, rtol=0, atol=0)
    check(SMALL, state, (x, residual), layer(x, residual.T.contiguous().T))


def test_leading_axes_are_kept():
    state, layer = loaded()
    inputs = random_inputs(SMALL, 2, 3)
    out = layer(*inputs)
    assert out.shape == inputs[0].shape
    check(SMALL, state, [tensor[1] for tensor in inputs], out[1])
    assert layer(*random_inputs(SMALL, 3, 0)).shape == (3, 0, SMALL.hidden_dim)


@pytest.mark.sweep
def test_two_ranks_that_share_a_cache_equal_one(cache):
    example = Path(__file__).parents[2] / "examples" / "kimi_k3_layer.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "FLYDSL_LOG": "1"}
    done = subprocess.run([*command, "--nproc-per-node=2", example], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = re.findall(r"rank (\d) of 2, by (\w+): differs from one rank by (\d\.\de.\d\d)", done.stdout)
    assert sorted(each[:2] for each in found) == [(rank, by) for rank in "01" for by in ("expert", "tensor")]
    assert max(float(each[2]) for each in found) < 5e-3
    assert done.stderr.count("flydsl: compiled") == len(list(cache.glob("*.mlir"))) > 0  # each by one rank


def test_loads_inside_a_model_from_the_meta_device_and_from_its_own_state():
    state, layer = loaded()
    model = torch.nn.ModuleDict({"moe": KimiK3MoE(SMALL, device="meta")})
    model.load_state_dict({f"moe.{name}": tensor for name, tensor in state.items()}, assign=True)
    (again := KimiK3MoE(SMALL)).load_state_dict(model.moe.state_dict())
    torch.testing.assert_close(again.state_dict(), layer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"experts.7.w3.weight_scale": None}, "experts.7.w3.weight_scale is missing"),
        ({"gate.weight": torch.zeros(12, 8)}, r"gate.weight must have shape \[12, 136\], got \[12, 8\]"),
        (
            {"experts.0.w2.weight_packed": torch.zeros(96, 32)},
            "experts.0.w2.weight_packed must be torch.float4_e2m1fn_x2 or torch.uint8 or torch.int8",
        ),
    ],
)
def test_a_bad_checkpoint_changes_nothing(change, message):
    state = {**layer_reference.random_checkpoint(SMALL), **change}
    layer = KimiK3MoE(SMALL)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({name: tensor for name, tensor in state.items() if tensor is not None}, strict=False)
    assert not layer.stacked.any()


def test_foreign_state_is_refused():
    state, layer = loaded()
    with pytest.raises(RuntimeError, match=r"Unexpected key.*experts\.12\.w1"):
        layer.load_state_dict({**state, "experts.12.w1.weight_packed": state["experts.0.w1.weight_packed"]})
    with pytest.raises(RuntimeError, match="rank 0 of 1 cannot load the state of rank 1 of 2"):
        layer.load_state_dict({**layer.state_dict(), "shard": torch.tensor([1, 2])})


def test_bad_arguments_are_named():
    layer = KimiK3MoE(SMALL)
    x, residual = random_inputs(SMALL, 2)
    for error, message, call in [
        (TypeError, "hidden_states must be a torch.bfloat16 tensor", lambda: layer(x.float(), residual)),
        (ValueError, r"residual must have shape \[2, 136\], got \[1, 136\]", lambda: layer(x, residual[:1])),
        (ValueError, "residual is on meta, but the layer is on cpu", lambda: layer(x, residual.to("meta"))),
        (ValueError, "parallel must be", lambda: KimiK3MoE(SMALL, parallel="data")),
        (ValueError, "multiples of 32, got 100 and 64", lambda: dataclasses.replace(SMALL, latent_dim=100)),
        (ValueError, "topk 13 of 12", lambda: dataclasses.replace(SMALL, topk=13)),
        (TypeError, "hidden_dim must be an int", lambda: dataclasses.replace(SMALL, hidden_dim=136.0)),
        (
            ValueError,
            "shared by 8 ranks, intermediate_dim must be a multiple of 256, got 64",
            lambda: KimiK3MoE(SMALL, group=torch.distributed.ProcessGroup(0, 8)),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
