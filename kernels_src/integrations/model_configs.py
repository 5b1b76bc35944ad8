"""Works out from a model's `config.json` the calls that a server will make, for `flydsl build`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.activations import GELU, Activation, ReLU2, SiLU, SiTU, SwiGLU
from flydsl.kernels.experts.prepared import PreparedExperts, prepare_experts
from flydsl.kernels.formats import fp8, mxfp4
from flydsl.kernels.integrations import calls

Config = dict[str, Any]
EngineName = Literal["vllm", "sglang"]

_META = torch.device("meta")
_SGLANG_MXFP4_MULTIPLE = 64  # to which it pads a shard's inner width on a GPU


def _first(config: Config, *names: str, default: Any = ...) -> Any:
    """Families have their own names for the same thing."""
    found = next((config[name] for name in names if config.get(name) is not None), default)
    if found is ...:
        raise ValueError(f"it has none of {', '.join(names)}, so it is not that of a model with experts")
    return found


def _empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


class _Quantization(NamedTuple):
    format: str
    block: tuple[int | None, int | None] = (1, None)  # the rows and columns that share a scale. None is all of them
    has_zeros: bool = False


def _compressed(settings: Config) -> _Quantization:
    groups = list(settings["config_groups"].values())
    weights = next((each for each in groups if "experts" in str(each["targets"])), groups[0])["weights"]
    group = weights.get("group_size")
    match weights["type"], weights["num_bits"]:
        case "int", 4:
            return _Quantization("int4", (1, group), has_zeros=not weights.get("symmetric", True))
        case "float", 4:
            return _Quantization("mxfp4" if group == mxfp4.GROUP else "nvfp4", (1, group))
        case "float", 8:
            rows, columns = weights.get("block_structure") or (None if weights["strategy"] == "tensor" else 1, None)
            return _Quantization("fp8", (rows, columns))
    raise ValueError(f"the kernels do not have weights of type {weights['type']} with {weights['num_bits']} bits")


def _quantization(config: Config, settings: Config) -> _Quantization:
    method = settings.get("quant_method", "modelopt")
    algorithm = settings.get("quant_algo", "")
    if method == "mxfp4" or "fp4" in (config.get("expert_dtype"), settings.get("expert_dtype")):
        return _Quantization("mxfp4", (1, mxfp4.GROUP))
    if method == "fp8" or algorithm == "FP8":
        rows, columns = settings.get("weight_block_size") or (None, None)
        return _Quantization("fp8", (rows, columns))
    if algorithm.endswith("NVFP4"):
        return _Quantization("nvfp4", (1, 16))
    if method in ("awq", "gptq") and settings["bits"] == 4:
        group = settings["group_size"]
        return _Quantization("int4", (1, group if group > 0 else None), has_zeros=method == "awq")
    if method == "compressed-tensors":
        return _compressed(settings)
    raise ValueError(f"the kernels do not have the format of quant_method={method!r} {algorithm}".strip())


def _activation(config: Config) -> Activation:
    name = _first(config, "mlp_hidden_act", "hidden_act", "hidden_activation", default="silu")
    limit = config.get("swiglu_limit")
    if config.get("model_type") == "gpt_oss" or config.get("swiglu_alpha"):
        return SwiGLU(_first(config, "swiglu_alpha", default=SwiGLU.alpha), limit or SwiGLU.limit)
    if name == "situ":
        beta = _first(config, "activation_situ_beta", default=SiTU.beta)
        return SiTU(beta, _first(config, "activation_situ_linear_beta", default=SiTU.linear_beta))
    known: dict[str, Activation] = {"silu": SiLU(limit), "gelu": GELU(), "relu2": ReLU2()}
    known |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_tanh", "gelu_new"), GELU(tanh=True))
    if name not in known:
        raise ValueError(f"the kernels do not have the activation {name!r}")
    return known[name]


class _Shard(NamedTuple):
    """One rank's experts."""

    experts: int
    width: int
    inner: int
    gated: bool
    dtype: torch.dtype

    def matrix(self, name: str, quantization: _Quantization | None) -> dict[str, torch.Tensor]:
        parts, rows, depth = (1 + self.gated, self.inner, self.width) if name == "w1" else (1, self.width, self.inner)
        if quantization is None:
            return {name: _empty(self.dtype, self.experts, parts * rows, depth)}
        form, block, has_zeros = quantization
        if form == "fp8" and block[0] == fp8.BLOCK and self.inner % fp8.BLOCK:  # the engines halve it until it fits
            block = (self.inner & -self.inner,) * 2
        scales = self.experts, parts * fly.cdiv(rows, block[0] or rows), fly.cdiv(depth, block[1] or depth)
        scale_type = {"fp8": torch.float32, "mxfp4": torch.uint8, "nvfp4": torch.float8_e4m3fn}.get(form, self.dtype)
        weight_type, per_item = (torch.float8_e4m3fn, 1) if form == "fp8" else (torch.uint8, 2)
        tensors = {name: _empty(weight_type, self.experts, parts * rows, depth // per_item)}
        tensors[f"{name}_scale"] = _empty(scale_type, *scales)
        if has_zeros:
            tensors[f"{name}_zero"] = _empty(torch.uint8, *scales)
        if form == "nvfp4":
            tensors[f"{name}_global_scale"] = _empty(torch.float32, self.experts, parts)
        return tensors


def _prepared(config: Config, shard: _Shard, engine: EngineName) -> Iterator[PreparedExperts]:
    settings = config.get("quantization_config")
    quantization = _quantization(config, settings) if settings else None
    is_gpt_oss = config.get("model_type") == "gpt_oss"
    inner_widths = [shard.inner]
    if quantization and quantization.format == "mxfp4":
        multiples = [mxfp4.GROUP] + [_SGLANG_MXFP4_MULTIPLE] * (engine == "sglang")
        inner_widths = sorted({fly.cdiv(shard.inner, each) * each for each in multiples})
    for inner in inner_widths:
        padded = shard._replace(inner=inner)
        tensors: dict[str, Any] = padded.matrix("w1", quantization) | padded.matrix("w2", quantization)
        if is_gpt_oss or (engine == "vllm" and settings and settings.get("quant_method") == "gptq"):
            bias_type = torch.float32 if engine == "sglang" and not quantization else shard.dtype
            tensors |= {f"{name}_bias": _empty(bias_type, *tensors[name].shape[:2]) for name in ("w1", "w2")}
        yield prepare_experts(**tensors, gated=shard.gated, alternating=is_gpt_oss)


def _routers(config: Config, experts: int, topk: int, dtype: torch.dtype) -> Iterator[calls.RouterWarmUp]:
    """A model's code, and not its configuration, settles some of this. Each way that is open is built."""
    groups = _first(config, "n_group", "num_expert_group", default=1)
    topk_groups = _first(config, "topk_group", default=1)
    stated = _first(config, "scoring_func", "moe_router_activation_func", "score_function", default=None)
    scorings = [stated] if stated else ["softmax", "sigmoid"]
    renormalize = bool(_first(config, "norm_topk_prob", "moe_renormalize", default=True))
    for scoring, bias in itertools.product(scorings, (None, torch.float32, dtype)):
        router = calls.RouterCall(experts, topk, scoring, renormalize, groups, topk_groups)
        if router.is_served():
            yield calls.RouterWarmUp(router, _empty(bias, experts) if bias else None, dtype, _META)


def _read(path: Path) -> Config:
    config = json.loads(path.read_text())
    if not isinstance(config, dict):
        raise ValueError("it is not a model's configuration")
    return {**config, **config.get("text_config", {})}


def served_model(
    *,
    path: str,
    engine: EngineName = "vllm",
    tp: int = 1,
    ep: int = 1,
    dtype: Literal[None, "bfloat16", "float16"] = None,
) -> calls.Step:
    """`tp` ranks share each expert's inner width, and `ep` ranks share out the experts."""
    config = _read(Path(path))
    experts = _first(config, "n_routed_experts", "num_local_experts", "num_experts")
    topk = _first(config, "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")
    width = _first(config, "routed_expert_hidden_size", "moe_latent_size", "hidden_size")
    inner = _first(config, "moe_intermediate_size", "intermediate_size")
    if experts % ep or inner % tp:
        raise ValueError(f"ep={ep} must divide its {experts} experts, and tp={tp} their inner width of {inner}")
    stated = dtype or _first(config, "dtype", "torch_dtype", default="bfloat16")
    half = torch.float16 if stated == "float16" else torch.bfloat16
    activation = _activation(config)
    shard = _Shard(experts // ep, width, inner // tp, not isinstance(activation, ReLU2), half)

    # SGLang may add shared experts to the routed ones, as choices that every token makes.
    shared_counts = {0, _first(config, "n_shared_experts", default=0) if engine == "sglang" else 0}
    found: list[calls.Call] = list(_routers(config, experts, topk, half))
    for shared in sorted(shared_counts):
        expert_map = _empty(torch.int32, experts + shared) if ep > 1 else None
        for prepared in _prepared(config, shard._replace(experts=shard.experts + shared), engine):
            found.append(calls.ExpertsCall(prepared, activation, half, topk + shared, expert_map))
    return calls.together(found)
