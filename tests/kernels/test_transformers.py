"""Experts of 16 bits. `tests/engines/` has the quantised ones, and what needs PEFT or Accelerate."""

import pytest
import torch
from harness import relative_error

import flydsl as fly
from flydsl.kernels import GELU, ReLU2, SiLU, SiTU, SwiGLU, transformers_adapter
from flydsl.kernels.integrations.transformers.gates import activation_of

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


def made(kind, dtype=torch.bfloat16, **changes):
    transformers_adapter.register()
    config = transformers.AutoConfig.for_model(kind, **SIZES, **changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="flydsl")


def random_model(kind, dtype=torch.bfloat16, **changes):
    """The experts' weights are large enough to decide the logits, and to reach gpt-oss's limit."""
    model = made(kind, dtype, **changes)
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


def test_any_change_to_the_weights_is_seen():
    model = random_model("minimax_m2")
    model(TOKENS)
    torch.nn.init.normal_(experts_of(model).down_proj.data)
    assert error_from_eager(model) < 1.5e-2
    experts_of(model).down_proj.data = -experts_of(model).down_proj.data
    assert error_from_eager(model) < 1.5e-2


@pytest.mark.parametrize(
    ("name", "config", "settings", "activation"),
    [
        ("deepseek_v4:DeepseekV4Experts", "deepseek_v4", {"swiglu_limit": 9.0}, SiLU(9.0)),
        ("minimax_m3_vl:MiniMaxM3VLExperts", "minimax_m3_vl_text", {"swiglu_alpha": 1.5}, SwiGLU(1.5, 7.0)),
        ("inkling2:Inkling2Experts", "inkling2_text", {"mlp_gate_softcap": 3.0, "mlp_up_softcap": 20.0}, SiTU(3, 20)),
        ("nemotron_h:NemotronHExperts", "nemotron_h", {}, ReLU2()),
        ("mixtral:MixtralExperts", "mixtral", {"hidden_act": "gelu"}, GELU()),
        ("mixtral:MixtralExperts", "mixtral", {"hidden_act": "gelu_new"}, GELU(tanh=True)),
    ],
)
def test_a_gate_is_known_by_what_it_computes(name, config, settings, activation):
    family, experts = name.split(":")
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    with torch.device("meta"):
        assert (
            activation_of(getattr(module, experts)(transformers.AutoConfig.for_model(config, **settings))) == activation
        )


def test_unknown_gating_is_refused():
    with pytest.raises(NotImplementedError, match="MiniMaxM2Experts: their gate's activation is Mish"):
        made("minimax_m2", hidden_act="mish")
    experts = experts_of(model := random_model("gpt_oss"))
    experts.__class__ = type("Other", (type(experts),), {"_apply_gate": lambda self, both: both[..., ::2]})
    with pytest.raises(NotImplementedError, match=r"cannot run Other: their gating is .*lambda"):
        model(TOKENS)


@pytest.mark.parametrize("kind", ["llama4_text", "llama"])
def test_a_model_that_would_never_call_the_kernels_says_so(kind):
    with pytest.warns(RuntimeWarning, match=f"never be called: no experts of {kind}"):
        made(kind, intermediate_size_mlp=32)


def test_training_and_other_types_are_refused():
    with pytest.raises(NotImplementedError, match="no gradient"):
        random_model("minimax_m2").train()(TOKENS)
    complaint = r"in torch\.bfloat16, but its weights are torch\.float32"
    with pytest.warns(RuntimeWarning, match=complaint):
        model = random_model("minimax_m2", torch.float32)
    with pytest.raises(TypeError, match=complaint):
        model(TOKENS)


def test_explaining_a_model_leaves_it_right_and_backward_is_refused():
    model = random_model("minimax_m2")
    assert [decision.operator for decision in fly.explain(model, TOKENS)] == ["flydsl::fused_moe"]
    assert error_from_eager(model) < 1.5e-2
    with pytest.raises(NotImplementedError, match="no gradient"):
        model(TOKENS).logits.sum().backward()
