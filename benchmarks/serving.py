"""Times generation in vLLM or transformers, with the kernels and without, on dummy weights of a real model's widths.

Run it where the engine is installed: `python benchmarks/serving.py vllm`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import figures
import torch
from models import positive

Generate = Callable[[torch.Tensor, int], object]  # so many tokens after each of these prompts

_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "num_local_experts": 32,
    "num_hidden_layers": 24,
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "Qwen3-30B-A3B": _QWEN,
    "Qwen3-30B-A3B-FP8": _QWEN | {"quantization_config": _FP8},
    "gpt-oss-20b": _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
}
_DEFAULT_MODELS = {"vllm": ["Qwen3-30B-A3B", "Qwen3-30B-A3B-FP8"], "transformers": ["Qwen3-30B-A3B"]}
_SHORT_PROMPT = 8
_FIRST_IDS = 100  # which may be special
_REPEATS = 3


def start_vllm(folder: str, is_ours: bool, options: argparse.Namespace) -> Generate:
    os.environ.update(
        FLYDSL_MOE=str(int(is_ours)),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # so that the model can be looked at
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
    import vllm

    settings = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_num_seqs": max(options.sequences),
        "max_model_len": max(options.prompt + 1, _SHORT_PROMPT + options.tokens),
    }
    engine = vllm.LLM(folder, **settings | options.settings)
    (methods,) = engine.apply_model(lambda model: [getattr(each, "quant_method", None) for each in model.modules()])
    if any(hasattr(method, "resident") for method in methods) != is_ours:
        raise SystemExit("the plugin took no layer: its line in the log says why, if flydsl is installed")

    def generate(prompts: torch.Tensor, tokens: int) -> object:
        sampling = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        return engine.generate([{"prompt_token_ids": each} for each in prompts.tolist()], sampling, use_tqdm=False)

    return generate


def start_transformers(folder: str, is_ours: bool, options: argparse.Namespace) -> Generate:
    import transformers

    from flydsl.kernels import transformers_adapter

    config = transformers.AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        raise SystemExit("transformers has no dummy weights for a quantised model")
    chosen = {}
    if is_ours:
        transformers_adapter.register()
        chosen["experts_implementation"] = "flydsl"
    with torch.device(torch.accelerator.current_accelerator() or "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, **chosen).eval()

    def generate(prompts: torch.Tensor, tokens: int) -> object:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(prompts.to(model.device), do_sample=True, **lengths, **options.settings).cpu()

    return generate


def milliseconds(generate: Generate, prompts: torch.Tensor, tokens: int) -> float:
    """The median of a few runs, after one that is not counted."""
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        generate(prompts, tokens)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def measure(name: str, is_ours: bool, options: argparse.Namespace) -> None:
    """Tokens are sampled, and dummy weights make all about as likely, so the sequences go to different experts."""
    config = MODELS.get(name) or json.loads(Path(name).read_text())
    config |= {"num_hidden_layers": options.layers} if options.layers else {}
    table = f"{name}, {config['num_hidden_layers']} layers, in ms"
    row = "flydsl" if is_ours else f"{options.engine}'s default"
    last_id = config.get("vocab_size", _QWEN["vocab_size"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        generate = (start_vllm if options.engine == "vllm" else start_transformers)(folder, is_ours, options)
        torch.manual_seed(0)
        for sequences in options.sequences:
            prompts = torch.randint(_FIRST_IDS, last_id, (sequences, _SHORT_PROMPT))
            later_tokens = milliseconds(generate, prompts, options.tokens) - milliseconds(generate, prompts, 1)
            figures.record(table, row, f"A token, {sequences} at once", later_tokens / (options.tokens - 1))
        prompt = torch.randint(_FIRST_IDS, last_id, (1, options.prompt))
        figures.record(table, row, f"First token after {options.prompt:,}", milliseconds(generate, prompt, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=list(_DEFAULT_MODELS))
    parser.add_argument("--model", action="append", help=f"one of {', '.join(MODELS)}, or a config.json")
    parser.add_argument("--layers", type=positive, help="fewer than the model has")
    parser.add_argument("--sequences", type=positive, nargs="+", default=[1, 16, 256])
    parser.add_argument("--tokens", type=positive, default=128, help="that each sequence generates")
    parser.add_argument("--prompt", type=positive, default=8192, help="the length of the long prompt")
    parser.add_argument("--settings", type=json.loads, default={}, metavar="JSON", help="more arguments for the engine")
    parser.add_argument("--only", choices=["default", "flydsl"], help="measure one side, in this process")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be 2 or more, as the first is not counted")
    if options.only:
        measure((options.model or _DEFAULT_MODELS[options.engine])[-1], options.only == "flydsl", options)
        return 0

    failures = 0
    with tempfile.NamedTemporaryFile() as log:
        for name in options.model or _DEFAULT_MODELS[options.engine]:
            for side in ("default", "flydsl"):  # a process each, and so all of the GPU's memory
                command = [sys.executable, *sys.argv, "--model", name, "--only", side]
                failures += bool(subprocess.run(command, env=os.environ | {figures.LOG: log.name}).returncode)
        print(figures.markdown(figures.read(Path(log.name))))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
