"""Times generation in vLLM or transformers, with the kernels and without, on random weights of a real model's widths.

Run it where the engine is installed: `python benchmarks/serving.py vllm`.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import figures
import torch
from models import positive

Config = dict[str, Any]
Likeliest = dict[int, float]  # some tokens, with their log-probabilities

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
_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", *(f"model.layers.{index}.mlp.gate" for index in range(48))],
}
MODELS = {
    "Qwen3-30B-A3B": _QWEN,
    "Qwen3-30B-A3B-FP8": _QWEN | {"quantization_config": _FP8},
    "gpt-oss-20b": _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
}
_DEFAULT_MODELS = {"vllm": ["Qwen3-30B-A3B", "Qwen3-30B-A3B-FP8"], "transformers": ["Qwen3-30B-A3B"]}
_SHORT_PROMPT = 8
_FIRST_IDS = 100  # which may be special
_REPEATS = 3
_SPREAD = 0.02  # the standard deviation of a weight
_FP8_SPREAD = 64.0  # and of its code, whose largest is 448
_LIKELIEST = 20
_TOLERANCE = 0.3  # rounding flips some routes in every deep model


class Engine(NamedTuple):
    generate: Callable[[torch.Tensor, int], object]  # samples so many tokens after each of these prompts
    predict: Callable[[torch.Tensor], list[list[Likeliest]]]  # for each prompt, its next two greedy steps


@torch.no_grad()
def randomise(model: torch.nn.Module) -> None:
    """The same on both sides. vLLM's own dummy weights are so small that every expert ties, and FP8 is all zeros.

    Attention adds little here, so the experts decide the logits, and each token is routed in its own way.
    """
    for name, weights in model.named_parameters():
        seeded = torch.Generator(weights.device).manual_seed(zlib.crc32(name.encode()))
        spread = 1.0 if "embed" in name else _SPREAD / 10 if "o_proj" in name else _SPREAD
        if weights.dtype is torch.uint8:  # MXFP4's codes, or their scales' exponents
            weights.random_(*(119, 121) if "scale" in name else (0, 256), generator=seeded)
        elif "norm" in name or "scale" in name:
            weights.fill_(1.0 if "norm" in name else spread / _FP8_SPREAD)
        elif weights.element_size() == 1:
            weights.copy_(torch.empty_like(weights, dtype=torch.bfloat16).normal_(std=_FP8_SPREAD, generator=seeded))
        elif weights.is_floating_point():
            weights.normal_(std=spread, generator=seeded)


def start_vllm(folder: str, is_ours: bool, options: argparse.Namespace) -> Engine:
    os.environ.update(
        FLYDSL_MOE=str(int(is_ours)),
        VLLM_WORKER_MULTIPROC_METHOD="fork",  # so that the engine's process has the loader below
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
    import vllm
    from vllm.model_executor import model_loader

    @model_loader.register_model_loader("random")
    class RandomLoader(model_loader.DummyModelLoader):
        def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
            if any(hasattr(getattr(each, "quant_method", None), "resident") for each in model.modules()) != is_ours:
                raise RuntimeError("the plugin took no layer: is flydsl installed beside vLLM?")
            randomise(model)

    settings = {
        "load_format": "random",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_num_seqs": max(options.sequences),
        "max_model_len": max(options.prompt + 1, _SHORT_PROMPT + options.tokens),
    }
    engine = vllm.LLM(folder, **settings | options.settings)

    def run(prompts: torch.Tensor, tokens: int, **more: int) -> list[vllm.RequestOutput]:
        sampling = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **more)
        return engine.generate([{"prompt_token_ids": each} for each in prompts.tolist()], sampling, use_tqdm=False)

    def predict(prompts: torch.Tensor) -> list[list[Likeliest]]:
        results = (each.outputs[0].logprobs for each in run(prompts, 2, temperature=0, logprobs=_LIKELIEST))
        return [[{token: each.logprob for token, each in step.items()} for step in steps] for steps in results]

    return Engine(run, predict)


def start_transformers(folder: str, is_ours: bool, options: argparse.Namespace) -> Engine:
    import transformers

    from flydsl.kernels import transformers_adapter

    config = transformers.AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        raise SystemExit("transformers has no dummy weights for a quantised model")
    chosen = {}
    if is_ours:
        transformers_adapter.register()
        chosen["experts_implementation"] = "flydsl"
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, **chosen).eval()
    randomise(model)

    def generate(prompts: torch.Tensor, tokens: int) -> object:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(prompts.to(model.device), do_sample=True, **lengths, **options.settings).cpu()

    def predict(prompts: torch.Tensor) -> list[list[Likeliest]]:
        wanted = {"output_logits": True, "return_dict_in_generate": True}
        result = model.generate(prompts.to(model.device), max_new_tokens=2, **wanted)
        values, tokens = torch.stack(result.logits, 1).log_softmax(-1).topk(_LIKELIEST)
        return [[dict(zip(*step)) for step in zip(*steps)] for steps in zip(tokens.tolist(), values.tolist())]

    return Engine(generate, predict)


def milliseconds(engine: Engine, prompts: torch.Tensor, tokens: int) -> float:
    """The median of a few runs, after one that is not counted."""
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        engine.generate(prompts, tokens)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def prompts_for(config: Config, sequences: int, length: int) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(sequences)
    return torch.randint(
        _FIRST_IDS, config.get("vocab_size", _QWEN["vocab_size"]), (sequences, length), generator=seeded
    )


def times(engine: Engine, config: Config, options: argparse.Namespace) -> Iterator[tuple[str, float]]:
    """Tokens are sampled, and random weights make many about as likely, so the sequences go to different experts."""
    for sequences in options.sequences:
        prompts = prompts_for(config, sequences, _SHORT_PROMPT)
        later_tokens = milliseconds(engine, prompts, options.tokens) - milliseconds(engine, prompts, 1)
        yield f"A token, {sequences} at once", later_tokens / (options.tokens - 1)
    yield f"First token after {options.prompt:,}", milliseconds(engine, prompts_for(config, 1, options.prompt), 1)


def predictions(engine: Engine, config: Config, options: argparse.Namespace) -> list[list[Likeliest]]:
    """At each size that is timed, and at one a little smaller, which vLLM pads to fill a graph."""
    counts = sorted({*options.sequences, *(count - 3 for count in options.sequences if count > 3)})
    batches = [prompts_for(config, count, _SHORT_PROMPT) for count in counts] + [
        prompts_for(config, 1, options.prompt - 1)
    ]
    return [steps for prompts in batches for steps in engine.predict(prompts)]


def differences(ours: list[list[Likeliest]], theirs: list[list[Likeliest]]) -> list[float]:
    """For each step, the mean over the tokens that both sides list, until they pick different ones."""
    found = []
    for both in zip(ours, theirs, strict=True):
        for our, their in zip(*both):
            shared = [abs(our[token] - their[token]) for token in our.keys() & their.keys()]
            found.append(statistics.fmean(shared or [math.inf]))
            if max(our, key=our.get) != max(their, key=their.get):
                break
    return found


def measure(name: str, is_ours: bool, options: argparse.Namespace) -> None:
    config = MODELS.get(name) or json.loads(Path(name).read_text())
    config |= {"num_hidden_layers": options.layers} if options.layers else {}
    table = f"{name}, {config['num_hidden_layers']} layers, in ms"
    row = "flydsl" if is_ours else f"{options.engine}'s default"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        engine = (start_vllm if options.engine == "vllm" else start_transformers)(folder, is_ours, options)
        for column, value in times(engine, config, options):
            figures.record(table, row, column, value)
        if options.predictions:
            torch.save(predictions(engine, config, options), options.predictions)


def compare(name: str) -> bool:
    """Each side has a process, and so all of the GPU's memory. Returns whether both ran, and agree."""
    with tempfile.TemporaryDirectory() as folder:
        files = {side: Path(folder, side) for side in ("default", "flydsl")}
        for side, file in files.items():
            subprocess.run([sys.executable, *sys.argv, "--model", name, "--only", side, "--predictions", file])
        if not all(file.exists() for file in files.values()):
            return False
        found = differences(*map(torch.load, files.values()))
    print(f"{name}: log-probabilities differ by {statistics.fmean(found):.3f} on average, and {max(found):.3f} at most")
    return all(difference < _TOLERANCE for difference in found)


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
    parser.add_argument("--predictions", metavar="FILE", help="where that side saves its log-probabilities")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be 2 or more, as the first is not counted")
    if options.only:
        measure((options.model or _DEFAULT_MODELS[options.engine])[-1], options.only == "flydsl", options)
        return 0

    with tempfile.NamedTemporaryFile() as log:
        os.environ[figures.LOG] = log.name
        outcomes = [compare(name) for name in options.model or _DEFAULT_MODELS[options.engine]]
        print(figures.markdown(figures.read(Path(log.name))))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
