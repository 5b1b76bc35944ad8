"""A layer's expert weights, in a layout that the kernels read."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

import flydsl as fly
from flydsl.kernels.experts import checks
from flydsl.kernels.formats import catalogue, mxfp4, repacking
from flydsl.kernels.formats.catalogue import ALTERNATING, PLAIN, Format
from flydsl.kernels.formats.checkpoints import QuantizedWeights
from flydsl.kernels.formats.preshuffled import INTERLEAVED, SEPARATED
from flydsl.kernels.formats.repacking import movable

_NAMES = tuple(
    f"{matrix}{suffix}" for suffix in ("", "_scale", "_bias", "_zero", "_global_scale") for matrix in ("w1", "w2")
)
_PADDED_ROWS = 256  # `e8m0_shuffle` pads all the experts' rows together to a multiple of this


def _check_layout(layout: object, form: Format, w1: torch.Tensor) -> None:
    if layout not in form.layouts:
        wanted = " or ".join(map(repr, form.layouts))
        raise ValueError(f"layout must be {wanted} for {form.name}, got {layout!r}: see prepare_experts")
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
    """Weights that are in the stated `layout` already, each tensor with the expert axis first. Nothing is copied.

    The tensors' types tell the format, and their shapes whether the experts are gated. Scales of MXFP4 may also be
    given as aiter has them, [experts * rows, groups].
    """

    w1: torch.Tensor
    w2: torch.Tensor
    w1_scale: torch.Tensor | None = None
    w2_scale: torch.Tensor | None = None
    _: KW_ONLY
    layout: str
    w1_bias: torch.Tensor | None = None  # the gate's and then the up projection's, unless their rows alternate
    w2_bias: torch.Tensor | None = None
    w1_zero: torch.Tensor | None = None
    w2_zero: torch.Tensor | None = None
    w1_global_scale: torch.Tensor | None = None
    w2_global_scale: torch.Tensor | None = None

    def __post_init__(self) -> None:
        layout = getattr(self.layout, "value", self.layout)  # of a KimiK3MXFP4W13Layout
        form = checks.check_types(self._everything())
        _check_layout(layout, form, self.w1)
        object.__setattr__(self, "layout", layout)
        if form.name == "mxfp4":
            for name, weights in (("w1_scale", self.w1), ("w2_scale", self.w2)):
                object.__setattr__(self, name, _by_expert(getattr(self, name), weights))
        must_be_gated = layout in (ALTERNATING, INTERLEAVED) or self.w1.ndim != 3 or self.w2.ndim != 3
        checks.check_shapes(self._everything(), form, gated=must_be_gated or self.gated, layout=layout)
        is_shuffled = layout not in catalogue.PLAIN_LAYOUTS
        for name, tensor in self.tensors().items():
            if name in ("w1", "w2") and bool(getattr(tensor, "is_shuffled", is_shuffled)) != is_shuffled:
                marked = "not preshuffled" if is_shuffled else "preshuffled"
                raise ValueError(f"{name} is marked as {marked}, but layout is {layout!r}: see prepare_experts")
            if is_shuffled and not tensor.is_contiguous():
                raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")

    def _everything(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _NAMES}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Those that are present, by name: `PreparedExperts(**experts.tensors(), layout=experts.layout)`."""
        return {name: tensor for name, tensor in self._everything().items() if tensor is not None}

    @property
    def format(self) -> str:
        """One of "mxfp4", "nvfp4", "int4", "fp8", "bf16" and "f16"."""
        form = catalogue.format_of(self.w1.dtype, None if self.w1_scale is None else self.w1_scale.dtype)
        assert form is not None
        return form.name

    @property
    def gated(self) -> bool:
        return self.w1.shape[1] != self.intermediate_dim

    @property
    def num_experts(self) -> int:
        return self.w1.shape[0]

    @property
    def model_dim(self) -> int:
        return self.w2.shape[1]

    @property
    def intermediate_dim(self) -> int:
        return self.w2.shape[2] * catalogue.FORMATS[self.format].per_item

    def unpack(self) -> dict[str, torch.Tensor]:
        """The tensors as `prepare_experts` takes them, with the gate's rows first. Only what must move is copied."""
        plain = self.tensors()
        if self.layout == ALTERNATING:
            by_row = [name for name in plain if name.startswith("w1") and plain[name].shape[1] > 1]
            return plain | {name: repacking.separate(plain[name]) for name in by_row}
        if self.layout == PLAIN:
            return plain
        for matrix, depth in (("w1", self.model_dim), ("w2", self.intermediate_dim)):
            layout = SEPARATED if self.layout == INTERLEAVED and matrix == "w2" else self.layout
            packed = plain[matrix].view(torch.uint8)
            weights = torch.empty_like(packed)
            repacking.in_chunks(functools.partial(repacking.unpack_weights, layout=layout), packed, weights)
            plain[matrix] = weights.view(plain[matrix].dtype)
            for name in (f"{matrix}_scale", f"{matrix}_zero"):
                if name in plain and self.format != "fp8":
                    scales = repacking.unpack_scales(movable(plain[name]), layout, depth // mxfp4.GROUP)
                    plain[name] = scales.view(plain[name].dtype)
        return plain


def prepare_experts(
    w1: torch.Tensor | QuantizedWeights,
    w2: torch.Tensor | QuantizedWeights,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    *,
    format: str | None = None,
    gated: bool = True,
    w1_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    w1_zero: torch.Tensor | None = None,
    w2_zero: torch.Tensor | None = None,
    w1_global_scale: torch.Tensor | None = None,
    w2_global_scale: torch.Tensor | None = None,
    alternating: bool = False,
    inplace: bool = False,
    into: PreparedExperts | None = None,
) -> PreparedExperts:
    """Readies a checkpoint's w1 [E, 2I, D] and w2 [E, D, I] for `fused_moe`. Unless `gated`, w1 is [E, I, D].

    w1 has the gate's rows and then the up projection's, or with `alternating` one of each in turn, as do its scales
    and bias. Weights of 8 and 16 bits are used where they lie. Those of 4 bits are repacked: with `inplace`, over w1
    and w2 themselves. With `into`, everything goes to the memory of an earlier result, which is returned.
    """
    tensors = w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, w1_zero, w2_zero, w1_global_scale, w2_global_scale
    given = _spread_out(dict(zip(_NAMES, tensors)))
    form = checks.check_types(given, format)
    if alternating and not gated:
        raise ValueError("alternating must be False with gated=False: there are no gate rows to alternate with")
    plain_layout = ALTERNATING if alternating else PLAIN
    checks.check_shapes(given, form, gated=bool(gated), layout=plain_layout)
    checks.check_zero_points(given)
    _check_not_repacked(given, form, into)
    present = {name: tensor for name, tensor in given.items() if tensor is not None}

    if not form.is_repacked:
        made = PreparedExperts(**_marked(present, is_shuffled=False), layout=plain_layout)
        return made if into is None else _copied(made, _checked_destination(into, made))

    layout = form.layouts[0]
    repacked = {name: _repacked(name, present, form, alternating) for name in present if name not in ("w1", "w2")}
    for name in ("w1", "w2"):
        repacked[name] = _room_for(name, present[name], inplace, into)
    made = PreparedExperts(**_marked(repacked, is_shuffled=True), layout=layout)
    if into is not None:
        made = _copied(made, _checked_destination(into, made))
    # Last, when nothing is left that could fail.
    for name in ("w1", "w2"):
        out = movable(getattr(made, name))
        repacking.repack_weights(movable(present[name]), out, layout, alternating=alternating and name == "w1")
        if _is_same_memory(present[name], out):
            present[name].is_shuffled = True
    return made


def _spread_out(given: dict[str, Any]) -> dict[str, Any]:
    """With the tensors of a converter's results in their own places."""
    for matrix in ("w1", "w2"):
        if isinstance(converted := given[matrix], QuantizedWeights):
            given[matrix] = converted.weight
            for field in ("scale", "zero", "global_scale"):
                if given[f"{matrix}_{field}"] is not None:
                    raise TypeError(f"{matrix}_{field} must be None, as {matrix} comes from a converter with its own")
                given[f"{matrix}_{field}"] = getattr(converted, field)
    return given


def _is_same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return not a.is_meta and (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def _check_not_repacked(given: checks.Tensors, form: Format, into: PreparedExperts | None) -> None:
    """The mark on a tensor outlasts a reload, so for memory that is prepared again only the contents count."""
    if into is not None and not isinstance(into, PreparedExperts):
        raise TypeError(f"into must be an earlier result of prepare_experts, got {type(into).__name__}")
    for name in ("w1", "w2"):
        weights = given[name]
        is_reloaded = into is not None and _is_same_memory(weights, getattr(into, name))
        if getattr(weights, "is_shuffled", False) and not is_reloaded:
            raise ValueError(
                f"{name} is already preshuffled: adopt it with PreparedExperts(..., layout=...), or if plain weights "
                "have since been copied into it, pass the earlier result as `into`"
            )
        expert = repacking.first_repacked(movable(weights)) if form.is_repacked else None
        if expert is not None:
            raise ValueError(
                f"{name} is already preshuffled, as expert {expert} shows, and repacking twice would scramble "
                "it: load every expert's plain weights first, or get them back with PreparedExperts.unpack()"
            )


def _marked(tensors: dict[str, torch.Tensor], *, is_shuffled: bool) -> dict[str, torch.Tensor]:
    """Views of them. The weights' have aiter's attribute, so that they are not adopted in another layout."""
    views = {name: tensor.detach() for name, tensor in tensors.items()}
    for name in ("w1", "w2"):
        views[name].is_shuffled = is_shuffled  # type: ignore[attr-defined]
    return views


def _repacked(name: str, given: checks.Tensors, form: Format, alternating: bool) -> torch.Tensor:
    """One of the tensors that go with 4-bit weights."""
    tensor: torch.Tensor = given[name].detach()
    if name.endswith("global_scale"):
        return tensor.reshape(len(tensor), -1).contiguous()
    moved = movable(tensor)
    if alternating and name.startswith("w1"):
        moved = repacking.separate(moved)
    if name.endswith("bias"):
        return moved.contiguous()
    dtype = torch.float8_e8m0fnu if form.name == "mxfp4" else tensor.dtype
    return repacking.pack_scales(moved, form.layouts[0]).view(dtype)


def _room_for(name: str, weights: torch.Tensor, inplace: bool, into: PreparedExperts | None) -> torch.Tensor:
    if into is not None and getattr(into, name).shape == weights.shape:
        earlier: torch.Tensor = getattr(into, name)
        return earlier.view(weights.dtype) if earlier.element_size() == 1 else weights
    if not inplace:
        return torch.empty(weights.shape, dtype=weights.dtype, device=weights.device)
    if not weights.is_contiguous():
        raise ValueError(f"to be repacked in place, {name} must be contiguous, got strides {weights.stride()}")
    return weights


def _checked_destination(into: PreparedExperts, made: PreparedExperts) -> PreparedExperts:
    def described(experts: PreparedExperts) -> dict[str, str]:
        facts = {"the format": experts.format, "the layout": experts.layout, "the device": str(experts.w1.device)}
        for name, tensor in experts._everything().items():
            is_bytes = tensor is not None and tensor.element_size() == 1 and experts.format != "fp8"
            facts[name] = "None" if tensor is None else f"{'bytes' if is_bytes else tensor.dtype} {list(tensor.shape)}"
        return facts

    for (what, held), needed in zip(described(into).items(), described(made).values()):
        if held != needed:
            raise ValueError(f"into must come from weights like these, with {needed} for {what}, but it has {held}")
    return into


def _copied(made: PreparedExperts, into: PreparedExperts) -> PreparedExperts:
    """A source that lies in any of the destinations is cloned first, as an earlier copy might overwrite it."""
    destinations = into.tensors().values()
    copies = []
    for source, destination in zip(made.tensors().values(), destinations):
        if not _is_same_memory(source, destination):
            is_in_the_way = any(fly.overlaps(source, each) for each in destinations)
            copies.append((movable(source).clone() if is_in_the_way else movable(source), destination))
    for source, destination in copies:
        movable(destination).copy_(source)
    return into
