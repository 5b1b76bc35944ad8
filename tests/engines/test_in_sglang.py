import sglang_imports  # noqa: F401  # isort: skip

import atexit
import contextlib
import multiprocessing

import pytest
import served
import sglang
import small_models
import torch
import zmq
from served import PROMPTS
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.layers.quantization.gptq import gptq
from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock


def fail(*signal):
    pytest.fail("one of SGLang's processes has died")


SETTINGS = {
    "device": "cpu",
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "disable_radix_cache": True,
    "max_total_tokens": 256,
    "context_length": 32,
    "chunked_prefill_size": served.MOST_TOKENS,
    "max_running_requests": 2,
    "log_level": "info",
    "custom_sigquit_handler": fail,  # its own would end pytest
}
SERVED = [form for form in served.SERVED if form != "compressed_int4_zeros"]  # which SGLang cannot load
CHANGES = {
    "mxfp4": {"attention_backend": "triton", "disable_hybrid_swa_memory": True},
    "modelopt_nvfp4": {"moe_runner_backend": "marlin"},
}


@pytest.fixture(autouse=True)
def forked_and_private(monkeypatch, tmp_path):
    """Forked processes need not import it again. Ranks meet in a file, as its store would listen on any address."""
    multiprocessing.set_start_method("fork", force=True)
    monkeypatch.setattr(multiprocessing, "set_start_method", lambda *arguments, **named: None)
    monkeypatch.setenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", (tmp_path / "ranks").as_uri())
    yield
    for left_by_a_failure in multiprocessing.active_children():
        left_by_a_failure.kill()


@pytest.fixture(autouse=True)
def closed_sockets(monkeypatch):
    """An engine leaves its sockets open, and the garbage collector would wait for ever to end their context."""
    contexts = []
    usual = zmq.Context.__init__

    def noted(context, *arguments, **named):
        usual(context, *arguments, **named)
        contexts.append(context)

    monkeypatch.setattr(zmq.Context, "__init__", noted)
    yield
    for context in contexts:
        context.destroy(linger=0)


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    """SGLang reads AWQ and GPTQ only if it has Marlin, and runs gpt-oss only with attention that has sinks."""
    monkeypatch.setattr(awq, "_is_cuda", True)
    for module in (awq, gptq):
        monkeypatch.setattr(module, "check_marlin_supported", lambda *_, **__: True)
    monkeypatch.setattr(awq, "verify_marlin_supported", lambda *_, **__: None)
    monkeypatch.setitem(ATTENTION_BACKENDS, "triton", WithoutSinks)
    # Or its Qwen3 skips compressed-tensors' MXFP4 weights as it loads them, whichever kernel is to run.
    monkeypatch.setattr(FusedMoE, "serves_fused_mxfp4", property(lambda _: False, lambda *_: None), raising=False)


class WithoutSinks(TorchNativeAttnBackend):
    def forward(self, *arguments, sinks=None, **named):
        return super().forward(*arguments, **named)


@contextlib.contextmanager
def started(checkpoint, **changes):
    engine = sglang.Engine(model_path=str(checkpoint.folder), **SETTINGS | changes)
    try:
        yield engine
    finally:
        engine.shutdown()
        atexit.unregister(engine.shutdown)


def generate(engine):
    sampling = {"temperature": 0, "max_new_tokens": served.NEW_TOKENS, "ignore_eos": True}
    results = engine.generate(
        input_ids=PROMPTS, sampling_params=sampling, return_logprob=True, top_logprobs_num=served.TOP
    )
    return [
        (
            each["output_ids"],
            [{token: value for value, token, _ in step} for step in each["meta_info"]["output_top_logprobs"]],
        )
        for each in results
    ]


def check(engine, checkpoint, ranks=1):
    return served.check_generation(lambda: generate(engine), checkpoint, ranks)


@pytest.mark.parametrize("form", served.mostly_sweeps(SERVED, quick=["fp8_blocks", "compressed_int4"]))
def test_serves_and_reloads(form, tmp_path, capfd):
    first, second = (small_models.write(tmp_path / str(seed), form, seed=seed) for seed in range(2))
    with started(first, **CHANGES.get(form, {})) as engine:
        assert (
            f"1 of 1 MoE layers. model.layers.0.mlp.experts: {first.format} experts and routing"
            in capfd.readouterr().err
        )
        served.check_bundle(first, "engine=sglang", check(engine, first))
        succeeded, message, *_ = engine.update_weights_from_disk(str(second.folder))
        assert succeeded, message
        check(engine, second)


def test_shared_experts_and_grouped_routing(tmp_path):
    checkpoint = small_models.write(tmp_path, "bf16", "glm4_moe")
    with started(checkpoint) as engine:
        served.check_bundle(checkpoint, "engine=sglang", check(engine, checkpoint))


@pytest.mark.sweep
def test_routing_and_experts_are_one_graph(tmp_path, monkeypatch):
    """SGLang compiles a whole model only with its own compiled operators, so this compiles the plugin's part of it."""
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def forward(block, x, *arguments, **named):
        assert torch.compiler.is_compiling()
        choices = topk.select_experts(x, block.gate(x)[0], block.topk.topk_config)
        return block.experts(x, choices)

    monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "forward", forward)
    checkpoint = small_models.write(tmp_path, "fp8_blocks")
    with started(checkpoint) as engine:
        check(engine, checkpoint)


@pytest.mark.parametrize(
    ("form", "parallel"), [("bf16", "tp"), pytest.param("fp8_blocks", "ep", marks=pytest.mark.sweep)]
)
def test_two_ranks(form, parallel, tmp_path):
    checkpoint = small_models.write(tmp_path, form, moe_intermediate_size=256)  # or it is padded, on a CPU
    with started(checkpoint, tp_size=2, ep_size=2 if parallel == "ep" else 1) as engine:
        served.check_bundle(checkpoint, f"engine=sglang {parallel}=2", check(engine, checkpoint, ranks=2))
        served.check_loopback()


def test_a_layer_that_cannot_be_served_is_left_to_sglang(tmp_path, capfd):
    with started(small_models.write(tmp_path, "bf16"), dtype="float32"):
        assert (
            "0 of 1 MoE layers. model.layers.0.mlp.experts: left to SGLang, as the model runs" in capfd.readouterr().err
        )
