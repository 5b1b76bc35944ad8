import pytest
import torch
from harness import relative_error

import flydsl as fly
from flydsl.kernels import prepare_experts, transformers_adapter

transformers = pytest.importorskip("transformers", minversion="5")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,  # so that rounding cannot change a later layer's routes
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TOKENS = torch.tensor([[3, 14, 15], [9, 26, 53]])


def random_model(kind, dtype=torch.bfloat16, **changes):
    """The experts' weights are large enough to decide the logits, and to reach gpt-oss's limit."""
    transformers_adapter.register()
    config = transformers.AutoConfig.for_model(kind, **SIZES, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="flydsl")
    for weight in experts_of(model).parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model.eval()


def experts_of(model):
    return model.model.layers[0].mlp.experts


def error_from_eager(model):
    logits = []
    for implementation in ("eager", "flydsl"):
        model.set_experts_implementation(implementation)
        logits.append(model(TOKENS.to(model.device)).logits.detach())
    return relative_error(*logits)


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("kind", ["minimax_m2", "gpt_oss"])
def test_gives_the_eager_logits(device, kind):
    assert 0 < error_from_eager(random_model(kind).to(device)) < 1.5e-2


def test_weights_are_repacked_only_when_they_change(monkeypatch):
    model = random_model("minimax_m2")
    calls = []

    def counted(*args, **kwargs):
        calls.append(args)
        return prepare_experts(*args, **kwargs)

    monkeypatch.setattr("flydsl.kernels.integrations.transformers.prepare_experts", counted)
    model(TOKENS), model(TOKENS)
    assert len(calls) == 1
    torch.nn.init.normal_(experts_of(model).down_proj)
    assert error_from_eager(model) < 1.5e-2
    experts_of(model).down_proj.data = -experts_of(model).down_proj.data
    assert error_from_eager(model) < 1.5e-2


def test_unknown_gating_is_refused():
    with pytest.raises(NotImplementedError, match="MiniMaxM2Experts: their gate's activation is GELU"):
        random_model("minimax_m2", hidden_act="gelu")(TOKENS)
    experts = experts_of(model := random_model("gpt_oss"))
    experts.__class__ = type("Other", (type(experts),), {"_apply_gate": lambda self, both: both[..., ::2]})
    with pytest.raises(NotImplementedError, match=r"cannot run Other: their gating is .*lambda"):
        model(TOKENS)


def test_training_and_other_types_are_refused():
    with pytest.raises(NotImplementedError, match="no gradient"):
        random_model("minimax_m2").train()(TOKENS)
    with pytest.raises(TypeError, match=r"in torch\.bfloat16, but its weights are torch\.float32"):
        random_model("minimax_m2", torch.float32)(TOKENS)


def test_explaining_a_model_leaves_it_right_and_backward_is_refused():
    model = random_model("minimax_m2")
    assert [decision.operator for decision in fly.explain(model, TOKENS)] == ["flydsl::fused_moe"]
    assert error_from_eager(model) < 1.5e-2
    with pytest.raises(NotImplementedError, match="no gradient"):
        model(TOKENS).logits.sum().backward()
