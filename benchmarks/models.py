"""The experts of published models, and the options that choose among them or describe another."""

import argparse
import math
from typing import NamedTuple

FOUR_BITS = "mxfp4", "nvfp4", "int4"
FORMATS = *FOUR_BITS, "fp8", "bf16", "f16"
ACTIVATIONS = "silu", "limited_silu", "swiglu", "situ", "gelu", "gelu_tanh", "relu2"
TOKENS = 1, 4, 16, 256, 4096
_CURVE = 1, 4, 16, 64, 256, 512, 1024, 4096, 16384


class Model(NamedTuple):
    experts: int
    routes: int  # for each token
    width: int
    inner: int
    format: str
    activation: str = "silu"
    tokens: tuple[int, ...] = TOKENS
    dtype: str = "bfloat16"  # of the tokens
    gated: bool = True
    group: int | None = None  # of int4 weights that share a scale
    shows_reductions: bool = False

    @property
    def shared(self) -> int:
        """How many 4-bit weights share a scale."""
        return {"mxfp4": 32, "nvfp4": 16}.get(self.format) or self.group or math.gcd(self.width, self.inner, 128)


# Each is as one rank has it.
MODELS = {
    "Kimi-K3 MXFP4": Model(896, 16, 3584, 384, "mxfp4", "situ", _CURVE, shows_reductions=True),
    "Kimi-K3 by experts, MXFP4": Model(112, 2, 3584, 3072, "mxfp4", "situ"),
    "gpt-oss-120b MXFP4": Model(128, 4, 2880, 2880, "mxfp4", "swiglu"),
    "MiniMax-M2.5 FP8": Model(256, 8, 3072, 768, "fp8", tokens=_CURVE, shows_reductions=True),
    "DeepSeek-V3 FP8": Model(256, 8, 7168, 256, "fp8"),
    "Mixtral bf16": Model(8, 2, 4096, 3584, "bf16"),
    "GLM-4.5-Air bf16": Model(128, 8, 4096, 1408, "bf16"),
    "DeepSeek-V4 MXFP4, f16": Model(256, 6, 4096, 512, "mxfp4", "limited_silu", (1, 16, 64), "float16"),
    "DeepSeek-V4 MXFP4, bf16": Model(256, 6, 4096, 512, "mxfp4", "limited_silu", (1, 16, 64)),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for the benchmark of experts")
    which = group.add_mutually_exclusive_group()
    which.add_argument("--models", nargs="+", metavar="WORD", help="those whose names have one of these words")
    which.add_argument("--shape", nargs=4, type=positive, metavar=("EXPERTS", "ROUTES", "WIDTH", "INNER"))
    group.add_argument("--format", choices=FORMATS, help="by default the model's own, or bf16")
    group.add_argument("--group", type=positive, help="how many int4 weights share a scale: by default up to 128")
    group.add_argument("--activation", choices=ACTIVATIONS)
    group.add_argument("--ungated", action="store_true")
    group.add_argument("--tokens", nargs="+", type=positive, metavar="COUNT")
    group.add_argument("--skewed", action="store_true", help="half of the tokens choose the same experts")
    group.add_argument("--no-baseline", action="store_true", help="leave out Triton, whose tuning takes most time")


def arguments(options: argparse.Namespace) -> list[str]:
    """Those of `add_options` that were given, as words again."""
    alone = argparse.ArgumentParser()
    add_options(alone)
    words = []
    for name in vars(alone.parse_args([])):
        if value := getattr(options, name):
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return words


def chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, Model]:
    """By the names of their tables."""
    try:
        return _described(options)
    except ValueError as error:
        parser.error(str(error))


def _described(options: argparse.Namespace) -> dict[str, Model]:
    if options.shape:
        experts, routes, width, inner = options.shape
        if routes > experts:
            raise ValueError(f"--shape has {routes} routes for each token, but only {experts} experts")
        models = {f"{routes} of {experts} experts, {width} by {inner}": Model(*options.shape, "bf16")}
    else:
        models = {name: MODELS[name] for word in options.models or [""] for name in _names_with(word)}
    asked = {field: getattr(options, field) for field in ("format", "group", "activation") if getattr(options, field)}
    remarks = [f"{field} {value}" for field, value in asked.items()]
    remarks += [flag for flag in ("ungated", "skewed") if getattr(options, flag)]
    return {", ".join([name, *remarks]): _changed(model._replace(**asked), options) for name, model in models.items()}


def _names_with(word: str) -> list[str]:
    names = [name for name in MODELS if word.lower() in name.lower()]
    if not names:
        raise ValueError(f"no model has {word!r} in its name: give --shape, or choose from {'; '.join(MODELS)}")
    return names


def _changed(model: Model, options: argparse.Namespace) -> Model:
    if model.format in FOUR_BITS:
        multiple = math.lcm(model.shared, 32)
        if model.width % multiple or model.inner % multiple:
            raise ValueError(f"{model.format} needs multiples of {multiple}, got {model.width} by {model.inner}")
    if options.group and model.format != "int4":
        raise ValueError(f"--group is for --format int4, not {model.format}")
    if options.ungated and model.activation in ("swiglu", "situ"):
        raise ValueError(f"{model.activation} needs a gate: with --ungated, give another --activation")
    dtype = {"bf16": "bfloat16", "f16": "float16"}.get(model.format, model.dtype)
    return model._replace(dtype=dtype, gated=not options.ungated, tokens=tuple(options.tokens or model.tokens))
