import kernel_log
import peft
import pytest
import small_models
import torch
import transformers
from served import PROMPTS, mostly_sweeps
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from flydsl.kernels import transformers_adapter
from flydsl.kernels.integrations.transformers import weights

TOKENS = torch.tensor(PROMPTS[:1])
SERVED = ["bf16", "f16", "fp8_blocks", "mxfp4", "deepseek_fp4"]
SERVED += [f"compressed_{name}" for name in ("fp8", "int4", "int4_zeros", "nvfp4", "mxfp4")]


@pytest.fixture(autouse=True)
def registered(turned_on):
    transformers_adapter.register()
    kernel_log.start()


def load(checkpoint, **more):
    return AutoModelForCausalLM.from_pretrained(checkpoint.folder, experts_implementation="flydsl", **more)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def error(model, reference):
    with torch.no_grad():
        ours, theirs = (each(TOKENS).logits.float().log_softmax(-1) for each in (model, reference))
    best = theirs.topk(5).indices
    return (ours - theirs).gather(-1, best).abs().max()


def check(model, checkpoint, is_ours=True):
    kernel_log.take()
    assert error(model, checkpoint.reference) < checkpoint.tolerance
    assert any("down" in event.kernel for event in kernel_log.take()) == is_ours


def size_of(module):
    return sum(each.nbytes for each in module.parameters())


@pytest.mark.parametrize("form", mostly_sweeps(SERVED, quick=["fp8_blocks", "mxfp4", "compressed_int4_zeros"]))
def test_stays_in_its_format_until_another_implementation_is_chosen(form, tmp_path):
    checkpoint = small_models.write(tmp_path, form)
    model = load(checkpoint)
    check(model, checkpoint)
    module = experts_of(model)
    read = weights.experts_of(module)
    assert read.format == checkpoint.format
    assert {each.data_ptr() for each in read.tensors().values()} <= {each.data_ptr() for each in module.parameters()}
    share_of_f32 = {"bf16": 0.5, "f16": 0.5, "fp8": 0.27}.get(checkpoint.format, 0.16)
    assert size_of(module) <= share_of_f32 * size_of(experts_of(checkpoint.reference))

    model.set_experts_implementation("eager")
    check(model, checkpoint, is_ours=False)


@pytest.mark.parametrize("form", mostly_sweeps(["bf16", "fp8_blocks", "mxfp4"], quick=["mxfp4"]))
def test_is_one_graph(form, tmp_path):
    checkpoint = small_models.write(tmp_path, form)
    check(torch.compile(load(checkpoint), fullgraph=True, backend="aot_eager"), checkpoint)


@pytest.mark.parametrize("form", ["bf16", "fp8_blocks", "mxfp4"])
def test_offloaded_weights_stay_on_disk(form, tmp_path):
    checkpoint = small_models.write(tmp_path / "model", form)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    model = load(checkpoint, device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path / "disk")
    for _ in range(2):
        check(model, checkpoint)
    assert all(each.is_meta for each in experts_of(model).parameters())


def test_a_lora_is_seen_before_and_after_merging(tmp_path):
    checkpoint = small_models.write(tmp_path, "bf16")
    lora = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = load(checkpoint)
    check(model, checkpoint)
    adapted = peft.get_peft_model(model, lora).eval()
    assert error(adapted, checkpoint.reference) > checkpoint.tolerance
    merged = adapted.merge_and_unload()
    assert error(merged, checkpoint.reference) > checkpoint.tolerance
    checkpoint.reference.load_state_dict(merged.state_dict())
    check(merged, checkpoint)


def test_saving_writes_what_transformers_can_read(tmp_path):
    checkpoint = small_models.write(tmp_path / "first", "mxfp4")
    with pytest.warns(RuntimeWarning, match="so that they can be saved"):
        load(checkpoint).save_pretrained(tmp_path / "second")
    check(AutoModelForCausalLM.from_pretrained(tmp_path / "second"), checkpoint, is_ours=False)


def test_expanding_is_left_to_the_user(tmp_path):
    checkpoint = small_models.write(tmp_path, "mxfp4")
    model = load(checkpoint, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert weights.experts_of(experts_of(model)).format == "bf16"
    check(model, checkpoint)


def test_a_format_that_the_kernels_lack_is_said_at_loading(tmp_path):
    checkpoint = small_models.write(tmp_path, "compressed_int8")
    with pytest.warns(RuntimeWarning, match="flydsl runs Qwen3MoeExperts expanded to 16 bits"):
        model = load(checkpoint)
    check(model, checkpoint)


@pytest.mark.parametrize("form", ["fp8_blocks", "deepseek_fp4"])
def test_its_own_module_for_fp8(form, tmp_path, monkeypatch):
    """Which it uses only if it finds a GPU."""
    monkeypatch.setattr(AUTO_QUANTIZER_MAPPING["fp8"], "validate_environment", lambda *_, **__: None)
    checkpoint = small_models.write(tmp_path, form)
    model = load(checkpoint)
    assert type(experts_of(model)).__name__ == "FP8Experts"
    check(model, checkpoint)


@pytest.mark.sweep
def test_a_pretrained_model():
    """It downloads 2.7 GB. The first three of its 24 layers run on the kernels, and the others in f32."""
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
    ours = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=3, experts_implementation="flydsl")
    states = []
    ours.model.layers[-1].register_forward_hook(lambda layer, inputs, output: states.append(output.float()))
    with torch.no_grad():
        expected = model(prompt).logits[0, -1].log_softmax(-1)
        kernel_log.take()
        ours(prompt)
        assert sum("down" in event.kernel and event.action == "launch" for event in kernel_log.take()) == 3
        model.model.layers[2].register_forward_hook(lambda *_: states[0])
        found = model(prompt).logits[0, -1].log_softmax(-1)
    best = expected.topk(5).indices
    assert found.argmax() == best[0]
    assert 0 < (found - expected)[best].abs().max() < 0.15
