"""A layer's expert weights, in the layouts that the kernels read."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.formats import fp8, mxfp4
from flydsl.kernels.formats.preshuffled import INTERLEAVED, SEPARATED, padded_groups
from flydsl.kernels.formats.shuffles import repack_scales, repack_weights

_BYTES = (torch.uint8, torch.int8)
_MXFP4_TYPES = (torch.float4_e2m1fn_x2, *_BYTES)
_BIAS_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_SCALE_TYPES = {"mxfp4": (torch.float8_e8m0fnu, *_BYTES), "fp8": (torch.float32, torch.float8_e8m0fnu), "bf16": ()}
_FORMATS = {
    **dict.fromkeys(_MXFP4_TYPES, "mxfp4"),
    **dict.fromkeys(fp8.TYPES, "fp8"),
    torch.bfloat16: "bf16",
}
_NAMES = ("w1", "w2", "w1_scale", "w2_scale", "w1_bias", "w2_bias")
_PADDED_ROWS = 256  # `e8m0_shuffle` pads all the experts' rows together to a multiple of this


def _check_types(tensors: dict[str, Any]) -> str:
    """Returns the format."""
    w1 = tensors["w1"]
    for name, tensor in tensors.items():
        if tensor is None and name not in ("w1", "w2"):
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.device != w1.device:
            raise ValueError(f"{name} is on {tensor.device}, but w1 is on {w1.device}")
    if w1.dtype not in _FORMATS:
        raise TypeError(f"w1 must have one of the types {', '.join(map(str, _FORMATS))}, got {w1.dtype}")

    form = _FORMATS[w1.dtype]
    allowed_types = {
        "w2": _MXFP4_TYPES if form == "mxfp4" else (w1.dtype,),
        "w1_scale": _SCALE_TYPES[form],
        "w2_scale": _SCALE_TYPES[form],
        "w1_bias": _BIAS_TYPES,
        "w2_bias": _BIAS_TYPES,
    }
    for name, allowed in allowed_types.items():
        tensor = tensors[name]
        if tensor is None and allowed and name in ("w1_scale", "w2_scale"):
            raise TypeError(f"{form} experts need {name}")
        if tensor is not None and tensor.dtype not in allowed:
            wanted = " or ".join(map(str, allowed)) if allowed else "None"
            raise TypeError(f"{name} must be {wanted} for {form}, got {tensor.dtype}")
    return form


def _scale_shape(form: str, rows: int, depth: int, shuffled: bool) -> tuple[int, int]:
    """For one expert's matrix."""
    if form == "fp8":
        return rows // fp8.BLOCK, depth // fp8.BLOCK
    return rows, padded_groups(depth) if shuffled else depth // mxfp4.GROUP


def _check_shapes(tensors: dict[str, Any], form: str, *, shuffled: bool) -> None:
    w1 = tensors["w1"]
    per_item = mxfp4.PER_BYTE if form == "mxfp4" else 1
    multiple = fp8.BLOCK if form == "fp8" else mxfp4.GROUP
    if w1.ndim != 3 or not w1.numel() or w1.shape[1] % (2 * multiple) or w1.shape[2] * per_item % multiple:
        last_axis = "width / 2" if form == "mxfp4" else "width"
        raise ValueError(
            f"w1 must be [experts, 2 * inner, {last_axis}], with both widths positive multiples of "
            f"{multiple} for {form}, got shape {tuple(w1.shape)}"
        )

    experts = w1.shape[0]
    inner = w1.shape[1] // 2
    width = w1.shape[2] * per_item
    wanted_shapes = {
        "w2": (experts, width, inner // per_item),
        "w1_scale": (experts, *_scale_shape(form, 2 * inner, width, shuffled)),
        "w2_scale": (experts, *_scale_shape(form, width, inner, shuffled)),
        "w1_bias": (experts, 2 * inner),
        "w2_bias": (experts, width),
    }
    for name, shape in wanted_shapes.items():
        tensor = tensors[name]
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape}, as w1 is {form} of shape {tuple(w1.shape)}, got {tuple(tensor.shape)}"
            )


def _check_layout(layout: object, form: str, w1: torch.Tensor) -> None:
    allowed = (SEPARATED,) if form == "fp8" else (SEPARATED, INTERLEAVED)
    if layout not in allowed:
        wanted = " or ".join(map(repr, allowed))
        raise ValueError(f"layout must be {wanted} for {form}, got {layout!r}: see prepare_experts")
    marked = getattr(w1, "kimi_k3_w13_layout", layout)
    marked = getattr(marked, "value", marked)
    if marked != layout:
        raise ValueError(f"layout is {layout!r}, but w1 is marked as '{marked}'")


def _by_expert(scales: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """aiter's [experts * rows, groups] as [experts, rows, groups]. Any other shape is left as it is."""
    if scales.ndim != 2:
        return scales
    all_rows = weights.shape[:2].numel()
    padded_rows = fly.cdiv(all_rows, _PADDED_ROWS) * _PADDED_ROWS
    if len(scales) not in (all_rows, padded_rows):
        return scales
    return torch.unflatten(scales[:all_rows], 0, weights.shape[:2])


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
        layout = getattr(self.layout, "value", self.layout)  # of a KimiK3MXFP4W13Layout
        form = _check_types(self._everything())
        _check_layout(layout, form, self.w1)
        object.__setattr__(self, "layout", layout)
        if form == "mxfp4":
            for name, weights in (("w1_scale", self.w1), ("w2_scale", self.w2)):
                object.__setattr__(self, name, _by_expert(getattr(self, name), weights))
        _check_shapes(self._everything(), form, shuffled=True)
        for name, tensor in self.tensors().items():
            if name in ("w1", "w2") and not getattr(tensor, "is_shuffled", True):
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


def _prepared_scales(
    scales: torch.Tensor | None, form: str, *, alternating: bool, to_fnuz: bool
) -> torch.Tensor | None:
    if scales is None:
        return None
    if form == "mxfp4":
        return repack_scales(scales.detach(), alternating=alternating)
    factor = 2 if to_fnuz else 1  # the weights' bytes mean half as much in e4m3fnuz
    return (scales.detach().float() * factor).contiguous()


def _prepared_bias(bias: torch.Tensor | None, *, alternating: bool) -> torch.Tensor | None:
    if bias is None:
        return None
    if alternating:
        bias = bias.reshape(len(bias), -1, 2).mT.flatten(1)
    return bias.detach().contiguous()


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

    to_fnuz = w1.dtype is torch.float8_e4m3fn and fly.properties(w1.device).native_fp8 is torch.float8_e4m3fnuz
    w1_scale = _prepared_scales(w1_scale, form, alternating=alternating, to_fnuz=to_fnuz)
    w2_scale = _prepared_scales(w2_scale, form, alternating=False, to_fnuz=to_fnuz)
    w1_bias = _prepared_bias(w1_bias, alternating=alternating)
    w2_bias = _prepared_bias(w2_bias, alternating=False)
    # Last, when nothing is left that could fail.
    w1, w2 = repack_weights([w1, w2], alternating=alternating, to_fnuz=to_fnuz, inplace=inplace)
    return PreparedExperts(w1, w2, w1_scale, w2_scale, layout=SEPARATED, w1_bias=w1_bias, w2_bias=w2_bias)
