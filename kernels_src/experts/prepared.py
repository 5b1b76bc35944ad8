"""A layer's expert weights, in the layouts that the kernels read."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.mxfp4 import GROUP
from flydsl.kernels.formats.shuffles import repack_scales, repack_weights
from flydsl.kernels.targets import native_fp8

SEPARATED = "gate_up_separated_preshuffled"
INTERLEAVED = "gate_up_interleaved_preshuffled"

_BYTES = (torch.uint8, torch.int8)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FORMATS = {
    **dict.fromkeys((torch.float4_e2m1fn_x2, *_BYTES), "mxfp4"),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e4m3fnuz), "fp8"),
    torch.bfloat16: "bf16",
}
_SCALE_TYPES = {"mxfp4": (torch.float8_e8m0fnu, *_BYTES), "fp8": (torch.float32, torch.float8_e8m0fnu), "bf16": ()}
_NAMES = ("w1", "w2", "w1_scale", "w2_scale", "w1_bias", "w2_bias")


def _check_types(tensors: dict[str, Any]) -> str:
    """Returns the format."""
    w1 = tensors["w1"]
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) and (tensor is not None or name in ("w1", "w2")):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor is not None and tensor.device != w1.device:
            raise ValueError(f"{name} is on {tensor.device}, but w1 is on {w1.device}")
    if (form := _FORMATS.get(w1.dtype)) is None:
        raise TypeError(f"w1 must have one of the types {', '.join(map(str, _FORMATS))}, got {w1.dtype}")
    same = [dtype for dtype, each in _FORMATS.items() if each == form == "mxfp4" or dtype == w1.dtype]
    for name, allowed in zip(_NAMES[1:], (same, _SCALE_TYPES[form], _SCALE_TYPES[form], _FLOATS, _FLOATS)):
        tensor = tensors[name]
        if tensor is None and allowed and "scale" in name:
            raise TypeError(f"{form} experts need {name}")
        if tensor is not None and tensor.dtype not in allowed:
            raise TypeError(f"{name} must be {' or '.join(map(str, allowed)) or None} for {form}, got {tensor.dtype}")
    return form


def _check_shapes(tensors: dict[str, Any], form: str, shuffled: bool) -> None:
    w1 = tensors["w1"]
    per_item = 2 if form == "mxfp4" else 1
    multiple = fp8.BLOCK if form == "fp8" else GROUP
    if w1.ndim != 3 or not w1.numel() or w1.shape[1] % (2 * multiple) or w1.shape[2] * per_item % multiple:
        raise ValueError(
            f"w1 must be [experts, 2 * inner, width{' / 2' * (per_item - 1)}], with both widths positive multiples of "
            f"{multiple} for {form}, got shape {tuple(w1.shape)}"
        )
    experts = len(w1)
    inner = w1.shape[1] // 2
    width = w1.shape[2] * per_item

    def scales(rows: int, depth: int) -> tuple[int, ...]:
        if form == "fp8":
            return experts, rows // fp8.BLOCK, depth // fp8.BLOCK
        return experts, rows, fly.cdiv(depth, 8 * GROUP) * 8 if shuffled else depth // GROUP

    wanted = (experts, width, inner // per_item), scales(2 * inner, width), scales(width, inner)
    for name, shape in zip(_NAMES[1:], (*wanted, (experts, 2 * inner), (experts, width))):
        if tensors[name] is not None and tensors[name].shape != shape:
            raise ValueError(
                f"{name} must have shape {shape}, as w1 is {form} of shape {tuple(w1.shape)}, "
                f"got {tuple(tensors[name].shape)}"
            )


@dataclass(frozen=True, eq=False)
class PreparedExperts:
    """Preshuffled weights, each tensor with the expert axis first. Making one copies nothing.

    `layout` names the order of w1's rows: "gate_up_separated_preshuffled" or "gate_up_interleaved_preshuffled".
    Scales of MXFP4 may also be given as aiter has them, [experts * rows, groups].
    """

    w1: torch.Tensor
    w2: torch.Tensor
    w1_scale: torch.Tensor | None = None
    w2_scale: torch.Tensor | None = None
    _: KW_ONLY
    layout: str
    w1_bias: torch.Tensor | None = None  # the gate's and then the up projection's, in either layout
    w2_bias: torch.Tensor | None = None

    def __post_init__(self) -> None:
        layout = getattr(self.layout, "value", self.layout)
        form = _check_types(self._everything())
        if layout not in (SEPARATED, INTERLEAVED)[: 1 if form == "fp8" else 2]:
            choices = repr(SEPARATED) + f" or {INTERLEAVED!r}" * (form != "fp8")
            raise ValueError(f"layout must be {choices} for {form}, got {layout!r}: see prepare_experts")
        tag = getattr(self.w1, "kimi_k3_w13_layout", layout)
        if getattr(tag, "value", tag) != layout:
            raise ValueError(f"layout is {layout!r}, but w1 is marked as '{getattr(tag, 'value', tag)}'")
        object.__setattr__(self, "layout", layout)
        for name, weights in (("w1_scale", self.w1), ("w2_scale", self.w2)):
            scale = getattr(self, name)
            rows = weights.shape[:2].numel()
            if form == "mxfp4" and scale.ndim == 2 and len(scale) in (rows, fly.cdiv(rows, 256) * 256):
                object.__setattr__(self, name, scale[:rows].unflatten(0, weights.shape[:2]))
        _check_shapes(self._everything(), form, shuffled=True)
        for name, tensor in self.tensors().items():
            if not getattr(tensor, "is_shuffled", True) and name in ("w1", "w2"):
                raise ValueError(f"{name} is marked as not preshuffled: see prepare_experts")
            if not tensor.is_contiguous():
                raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")

    def _everything(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _NAMES}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Those that are present, by name: `PreparedExperts(**experts.tensors(), layout=experts.layout)`."""
        return {name: tensor for name, tensor in self._everything().items() if tensor is not None}

    @property
    def format(self) -> str:
        """One of "mxfp4", "fp8" and "bf16"."""
        return _FORMATS[self.w1.dtype]

    @property
    def num_experts(self) -> int:
        return self.w1.shape[0]

    @property
    def model_dim(self) -> int:
        return self.w2.shape[1]

    @property
    def intermediate_dim(self) -> int:
        return self.w1.shape[1] // 2


@fly.always_run()
def prepare_experts(
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    *,
    w1_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    alternating: bool = False,
    inplace: bool = False,
) -> PreparedExperts:
    """Repacks a checkpoint's w1 [E, 2I, D] and w2 [E, D, I], with their scales, for `fused_moe`.

    w1 has the gate's rows and then the up projection's, or with `alternating` one of each in turn, as do its scales
    and bias. With `inplace`, w1 and w2 are overwritten, a few experts at a time, and the result shares their memory.
    """
    given = dict(zip(_NAMES, (w1, w2, w1_scale, w2_scale, w1_bias, w2_bias)))
    form = _check_types(given)
    _check_shapes(given, form, shuffled=False)
    for name, weights in (("w1", w1), ("w2", w2)):
        if getattr(weights, "is_shuffled", False):
            raise ValueError(
                f"{name} is already preshuffled: adopt it with PreparedExperts(..., layout=...), "
                f"or `del {name}.is_shuffled` if plain weights have since been copied into it"
            )
        if inplace and not weights.is_contiguous():
            raise ValueError(f"to be repacked in place, {name} must be contiguous, got strides {weights.stride()}")
    if alternating and form == "fp8":
        raise ValueError("alternating rows cannot be FP8: the gate and up rows of a block would share one scale")
    # These bytes mean half as much in e4m3fnuz, the only FP8 that gfx942 multiplies.
    to_fnuz = w1.dtype is torch.float8_e4m3fn and native_fp8(w1.device) is torch.float8_e4m3fnuz
    scales = [w1_scale, w2_scale]
    for index, scale in enumerate(scales):
        if scale is not None and form == "mxfp4":
            scales[index] = repack_scales(scale.detach(), alternating and index == 0)
        elif scale is not None:
            scales[index] = (scale.detach().float() * (2 if to_fnuz else 1)).contiguous()
    if w1_bias is not None and alternating:
        w1_bias = w1_bias.reshape(len(w1), -1, 2).mT.flatten(1)
    biases = {name: b if b is None else b.detach().contiguous() for name, b in zip(_NAMES[4:], (w1_bias, w2_bias))}
    # Last, when nothing is left that could fail.
    w1, w2 = repack_weights([w1, w2], alternating, to_fnuz, inplace)
    return PreparedExperts(w1, w2, *scales, layout=SEPARATED, **biases)
