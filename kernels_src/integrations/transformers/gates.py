"""Finds which of the kernels' activations an experts module has, by trying its gate on a grid of values.

Many families spell the same gate in functions of their own, and a subclass may change one. Neither shows in a name.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import gelu

from flydsl.kernels.activations import GELU, Activation, ReLU2, SiLU, SiTU, SwiGLU
from flydsl.kernels.integrations.engines import Unserved

_SETTING = re.compile("limit|alpha|beta|cap")  # in the name of an attribute that may be one
_NUMBERS = {int, float}
_TOLERANCE = 1e-5  # some gates compute in f32. GELU's two forms are further apart than this


def _settings(module: Any) -> tuple[float, ...]:
    numbers = [pair for part in module.modules() for pair in vars(part).items() if type(pair[1]) in _NUMBERS]
    return tuple(float(value) for name, value in numbers if _SETTING.search(name) and 0 < value < math.inf)


def _candidates(settings: tuple[float, ...]) -> Iterator[Activation]:
    yield from (SiLU(), GELU(), GELU(tanh=True), ReLU2())
    for first in settings:
        yield from (SiLU(first), SwiGLU(first, None))
        for second in settings:
            yield from (SwiGLU(first, second), SiTU(first, second))


def _formula(activation: Activation, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if limit := getattr(activation, "limit", None):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    match activation:
        case SiLU():
            return gate * gate.sigmoid() * up
        case SwiGLU(alpha):
            return gate * (alpha * gate).sigmoid() * (up + 1)
        case SiTU(beta, linear_beta):
            return beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
        case GELU(tanh):
            return gelu(gate, approximate="tanh" if tanh else "none") * up
    return gate.relu() ** 2 * up


def _recognised(module: Any) -> Activation | None:
    magnitudes = torch.logspace(-2, 4, 25, dtype=torch.float64, device="cpu")
    values = torch.cat([-magnitudes, magnitudes])
    gate, up = (each.contiguous() for each in torch.meshgrid(values, values, indexing="ij"))
    if not getattr(module, "has_gate", True):
        up = torch.ones_like(up)
        result = module.act_fn(gate.clone())
    elif is_alternating(module):
        result = module._apply_gate(torch.stack([gate, up], -1).flatten(1))
    else:
        result = module._apply_gate(torch.cat([gate, up], -1))

    allowance = _TOLERANCE * (result.abs() + up.abs() + 1)
    for candidate in _candidates(_settings(module)):
        if ((result - _formula(candidate, gate, up)).abs() <= allowance).all():
            return candidate
    return None


def is_alternating(module: Any) -> bool:
    """Early releases have no flag for it, and only gpt-oss's rows alternate there."""
    return not getattr(module, "is_concatenated", not type(module).__name__.startswith("GptOss"))


def _activation(module: Any) -> Activation:
    function = getattr(module, "act_fn", None)
    if getattr(module, "has_post_expert_norm", False):
        raise Unserved("they normalise each expert's output")
    has_weights = isinstance(function, torch.nn.Module) and any(True for _ in function.parameters())
    found = None if has_weights else _recognised(module)
    if found is not None:
        return found
    gate = module._apply_gate
    if gate.__name__ == "_default_apply_gate":
        raise Unserved(f"their gate's activation is {function}")
    raise Unserved(f"their gating is {gate.__module__}.{gate.__qualname__}, which is none of the kernels'")


def activation_of(module: Any) -> Activation:
    """It is noted on the module, where a compiled graph can read it, until anything that it depends on changes."""
    if not torch.compiler.is_compiling():
        _note_activation(module)
    elif not hasattr(module, "flydsl_activation"):
        _note_outside_the_graph(module)
    activation: Activation = module.flydsl_activation
    return activation


def _note_activation(module: Any) -> None:
    sources = type(module), id(getattr(module, "act_fn", None)), id(vars(module).get("_apply_gate")), _settings(module)
    if getattr(module, "flydsl_sources", None) != sources:
        module.flydsl_activation = _activation(module)
        module.flydsl_sources = sources


_note_outside_the_graph = torch.compiler.disable(_note_activation)  # type: ignore[no-untyped-call]
