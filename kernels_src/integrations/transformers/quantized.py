"""Keeps experts quantised where transformers would expand them, and expands them if they are later needed so.

transformers loads a tensor into the parameter that has its name. So it is enough to give an experts module, before
loading, a parameter for each tensor that the checkpoint has for it.
"""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from flydsl.kernels.formats.checkpoints import QuantizedWeights
from flydsl.kernels.formats.dequantizing import dequantized
from flydsl.kernels.formats.repacking import alternate
from flydsl.kernels.integrations import packings
from flydsl.kernels.integrations.transformers import internals, weights
from flydsl.kernels.integrations.transformers.gates import is_alternating

_OF_FIRST_EXPERT = re.compile(r"(?P<linear>.*experts\.0\.\w+)\.(?P<tensor>weight\w*|scale)")
_OF_ALL_EXPERTS = re.compile(r"(?P<projection>.*experts\.\w+_proj)(?P<suffix>\w*)")


def _described(files: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """The files are mapped into memory, so little more than their headers is read."""
    for name in files:
        if str(name).endswith(".safetensors"):
            with internals.open_checkpoint(name, framework="pt") as file:
                for key in file.offset_keys():
                    if _OF_FIRST_EXPERT.fullmatch(key) or _OF_ALL_EXPERTS.fullmatch(key):
                        yield key, torch.empty_like(file.get_tensor(key), device="meta")


def _stored_tensors(model: Any, files: list[str]) -> dict[str, list[torch.Tensor]]:
    """Those of experts, with no contents, by the name that each would have in the model.

    A list has one tensor that holds all the experts, or else the first expert's part for each of its linear layers.
    """
    conversions = internals.conversions_of(model)
    converters = [each for each in conversions if isinstance(each, internals.Converter)]
    renamings = [each for each in conversions if each not in converters]
    known = model.state_dict()

    def renamed(key: str) -> str:
        name: str = internals.rename(key, renamings, converters, model.base_model_prefix, known)[0]
        return name

    stored = defaultdict(list)
    for key, tensor in _described(files):
        if match := _OF_FIRST_EXPERT.fullmatch(key):
            suffix = "_scale_inv" if match["tensor"] == "scale" else match["tensor"].removeprefix("weight")
            stored[renamed(f"{match['linear']}.weight") + suffix].append(tensor[None])
        elif match := _OF_ALL_EXPERTS.fullmatch(key):
            stored[renamed(match["projection"]) + match["suffix"]].append(tensor)
    return stored


def _stacked(parts: list[torch.Tensor], experts: int) -> torch.Tensor:
    _, *shape = parts[0].shape
    rows, *others = shape or [1]
    return parts[0].new_empty(experts, len(parts) * rows, *others)


def _hold_as_stored(module: Any, stored: dict[str, list[torch.Tensor]]) -> None:
    """Raises, and changes nothing, if the kernels do not have the format."""
    dense = dict(module._parameters)
    count = len(module.down_proj)
    width = module.down_proj.shape[2 if module.is_transposed else 1]
    projections = weights.projections(module).values()
    known = {projection + suffix for projection in projections for suffix in (*weights.ROLES, "_shape")}
    for projection in projections:
        delattr(module, projection)
    try:
        for name, parts in stored.items():
            if name not in known:
                raise ValueError(f"the kernels have no use for {name}")
            if name not in module._parameters:
                weights.hold(module, name, _stacked(parts, count))
        if (experts := weights.experts_of(module)).model_dim != width:
            raise ValueError(f"their values do not have the 4 bits of {experts.format}")
    except (TypeError, ValueError):
        module._parameters.clear()
        module._parameters.update(dense)
        raise
    module.flydsl_dense_type = dense["down_proj"].dtype
    module._is_hf_initialized = True  # or transformers would look for the dense weights, to fill them at random


def keep_quantized(model: Any, modules: dict[str, Any], files: list[str]) -> None:
    """For those of the modules that still have dense parameters, and a checkpoint that has scales for them."""
    everything = _stored_tensors(model, files)
    for path, module in modules.items():
        stored = {
            key.removeprefix(f"{path}."): parts for key, parts in everything.items() if key.startswith(f"{path}.")
        }
        if "w2_scale" in weights.parameter_names(module) or not any("scale" in name for name in stored):
            continue
        try:
            _hold_as_stored(module, stored)
        except (TypeError, ValueError) as error:
            message = f"flydsl runs {type(module).__name__} expanded to 16 bits, as it lacks their format ({error})"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def is_held(module: Any) -> bool:
    """Whether only the kernels can run it as it is."""
    return weights.is_repacked(module) or hasattr(module, "flydsl_dense_type")


def _expanded(tensors: dict[str, torch.Tensor], format: str, parts: int, dtype: torch.dtype) -> torch.Tensor:
    """A projection's weights, from its tensors by role. All its experts at once might not fit in f32."""
    stacks = [tensors.get(role) for role in packings.QUANTIZED_ROLES]
    matrices = []
    for expert in range(len(tensors[""])):
        own = QuantizedWeights._make(None if stack is None else stack[expert] for stack in stacks)
        matrices.append(dequantized(own, format, parts).to(dtype))
    return torch.stack(matrices)


def release(module: Any) -> None:
    """Gives a held module the parameters that transformers would have loaded."""
    if any(each.is_meta for each in module.parameters()):
        raise NotImplementedError("these experts are quantised for flydsl, and offloaded: load the model again")
    experts = weights.experts_of(module)
    plain = experts.unpack()
    dense_type = vars(module).pop("flydsl_dense_type", None)
    weights.remove_all(module)
    for matrix, projection in weights.projections(module).items():
        tensors = {name.removeprefix(matrix): each for name, each in plain.items() if name.startswith(matrix)}
        if dense_type is None:  # its own module for FP4
            weights.hold(module, projection, tensors[""].view(torch.int8))
            weights.hold(module, f"{projection}_scale_inv", tensors["_scale"])
            continue
        parts = 2 if matrix == "w1" and experts.gated else 1
        dense = _expanded(tensors, experts.format, parts, dense_type)
        was_separated = parts == 2 and is_alternating(module)
        reorder = alternate if was_separated else torch.detach
        weights.hold(module, projection, reorder(dense).mT if module.is_transposed else reorder(dense))
        if "_bias" in tensors:
            weights.hold(module, f"{projection}_bias", reorder(tensors["_bias"]))
