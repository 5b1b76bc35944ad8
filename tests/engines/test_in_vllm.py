import contextlib
import logging

import pytest
import served
import small_models
import vllm
from served import PROMPTS
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle import base as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.models.glm4_moe import Glm4MoeForCausalLM
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

SETTINGS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": served.MOST_TOKENS,
    "max_num_batched_tokens": served.MOST_TOKENS,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 1 << 22,
    "enable_prefix_caching": False,
    "kernel_config": {"enable_jit_warmup": False},
}


@pytest.fixture(scope="module", autouse=True)
def imported_models():
    """Or vLLM starts a process to look at each."""
    for model in (Glm4MoeForCausalLM, GptOssForCausalLM, Qwen3MoeForCausalLM):
        vllm.ModelRegistry.register_model(model.__name__, model)


@pytest.fixture
def log(monkeypatch):
    """The plugin's lines."""
    lines = []
    monkeypatch.setattr(logging.getLogger("vllm.flydsl"), "filters", [lambda record: lines.append(record.getMessage())])
    return lines


@contextlib.contextmanager
def started(checkpoint, **changes):
    engine = vllm.LLM(str(checkpoint.folder), **SETTINGS | changes)
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


def generate(engine):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=served.NEW_TOKENS, logprobs=served.TOP, ignore_eos=True)
    results = engine.generate([{"prompt_token_ids": each} for each in PROMPTS], sampling, use_tqdm=False)
    return [
        (list(output.token_ids), [{token: each.logprob for token, each in step.items()} for step in output.logprobs])
        for output in (result.outputs[0] for result in results)
    ]


def check(engine, checkpoint, ranks=1):
    return served.check_generation(lambda: generate(engine), checkpoint, ranks)


def only_layer(engine):
    (layer,) = engine.apply_model(lambda model: model.model.layers[0].mlp.experts.routed_experts)
    return layer


def addresses(engine):
    """Of what the kernels read, which must be the engine's own parameters."""
    layer = only_layer(engine)
    read = {tensor.data_ptr() for tensor in layer.quant_method.call.experts.tensors().values()}
    assert read <= {parameter.data_ptr() for parameter in layer.parameters()}
    return read


@pytest.mark.parametrize("form", served.mostly_sweeps(served.SERVED, quick=["mxfp4", "awq"]))
def test_serves_and_reloads(form, tmp_path, log):
    first, second = (small_models.write(tmp_path / str(seed), form, seed=seed) for seed in range(2))
    with started(first) as engine:
        line = f"flydsl runs 1 of 1 MoE layers. model.layers.0.mlp.experts: {first.format} experts and routing"
        assert log == [line]
        served.check_bundle(first, "engine=vllm", check(engine, first))
        before = addresses(engine)
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(second.folder)})
        check(engine, second)
        assert addresses(engine) == before


@pytest.mark.parametrize("form", served.mostly_sweeps(["mxfp4", "awq"], quick=["awq"]))
def test_reloads_layer_by_layer(form, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    first, second = (small_models.write(tmp_path / str(seed), form, seed=seed) for seed in range(2))
    with started(first) as engine:
        before = addresses(engine)
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(second.folder)})
        check(engine, second)
        assert addresses(engine) == before


def test_compiled_with_shared_experts_and_grouped_routing(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # which traces the model, and spares it Inductor
    checkpoint = small_models.write(tmp_path, "bf16", "glm4_moe")
    with started(checkpoint, enforce_eager=False) as engine:
        served.check_bundle(checkpoint, "engine=vllm", check(engine, checkpoint))


@pytest.mark.parametrize(
    ("form", "parallel"), [pytest.param("mxfp4", "tp", marks=pytest.mark.sweep), ("fp8_blocks", "ep")]
)
def test_two_ranks(form, parallel, tmp_path):
    checkpoint = small_models.write(tmp_path, form)
    with started(checkpoint, tensor_parallel_size=2, enable_expert_parallel=parallel == "ep") as engine:
        served.check_bundle(checkpoint, f"engine=vllm {parallel}=2", check(engine, checkpoint, ranks=2))
        served.check_loopback()


def test_a_layer_that_cannot_be_served_is_left_to_vllm(tmp_path, log, monkeypatch):
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda *_: None)  # needs a GPU
    with started(small_models.write(tmp_path, "bf16"), dtype="float32") as engine:
        assert type(only_layer(engine).quant_method) is UnquantizedFusedMoEMethod
    assert log == [
        "flydsl runs 0 of 1 MoE layers. model.layers.0.mlp.experts: left to vLLM, "
        "as the model runs in torch.float32, and the kernels in bf16 or f16"
    ]


@pytest.mark.sweep
def test_a_batch_for_each_expert(tmp_path, monkeypatch):
    """As low-latency expert parallelism hands tokens over. vLLM's reference dispatcher stands in for DeepEP."""
    dispatcher = BatchedPrepareAndFinalize(served.MOST_TOKENS, num_local_experts=4, num_dispatchers=1, rank=0)
    monkeypatch.setattr(FusedMoEConfig, "activation_format", dispatcher.activation_format)
    monkeypatch.setattr(oracle, "maybe_make_prepare_finalize", lambda **_: dispatcher)
    checkpoint = small_models.write(tmp_path, "fp8_blocks")
    with started(checkpoint) as engine:
        check(engine, checkpoint)
        assert type(only_layer(engine).quant_method.call).__name__ == "BatchedCall"
