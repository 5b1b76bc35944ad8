"""Makes a launch, or a tuned call, one node of `torch.compile`'s graph.

The node is the op `flydsl::call`. It takes the tensors that are written, those that are only read, the symbolic
integers, and the name of a *site*, which has the rest of the call. When the graph runs, the op makes an ordinary call.
Import this only while `torch.compile` is at work, as it imports that compiler.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._higher_order_ops import effects as torch_effects
from torch.utils._python_dispatch import _disable_current_modes

from flydsl.runtime.calls import undeclared_writes
from flydsl.runtime.calls.descriptions import Indescribable, by_identity, describe, rebuild, with_slots
from flydsl.runtime.calls.effects import Callee, Effects

_DIGEST_LENGTH = 16
_WHY_IT_BREAKS = (
    "a flydsl kernel is given an object that may change: pass a dataclass or a named tuple, or launch in a @fly.op"
)


@dataclass
class _Site:
    description: Any  # of the callee and its arguments, with slots
    sources: list[int]  # for each slot, its place among the op's written tensors, read tensors and integers
    effects: Effects  # less its tensors
    has_run: bool = False


_sites: dict[str, _Site] = {}


def add_call(callee: Callee, /, *args: Any, **kwargs: Any) -> None:
    """For `torch.compile` to trace."""
    try:
        description = "tuple", by_identity(callee), describe(args), describe(kwargs)
    except Indescribable:
        description = None
    if description is None:
        torch._dynamo.graph_break(msg=_WHY_IT_BREAKS)
        _run_between_graphs(callee, args, kwargs)
    else:
        _add_node(description)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_between_graphs(callee: Callee, args: Any, kwargs: Any) -> None:
    callee._run(*args, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _add_node(description: Any) -> None:
    """Each of torch's tracers runs this, on tensors and integers of its own."""
    _call_op(description)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_op(description: Any) -> None:
    values: list[Any] = []
    description = with_slots(description, values)
    callee, args, kwargs = rebuild(description, values)
    effects = _effects_of(callee, args, kwargs)
    written, read, integers = _sorted_slots(values, effects.written)
    order = [*written, *read, *integers]
    digest = hashlib.sha256(repr((description, order)).encode()).hexdigest()[:_DIGEST_LENGTH]
    name = f"{callee.__name__}:{digest}"
    sources = [order.index(slot) for slot in range(len(values))]
    _sites[name] = _Site(description, sources, effects._replace(written=()))
    operands = [[values[slot] for slot in slots] for slots in (written, read, integers)]
    with torch.no_grad():  # as autograd knows nothing of an eager launch either
        if written or not effects.reports:
            torch.ops.flydsl.call(name, *operands)
        else:
            torch.ops.flydsl.report(name, *operands[1:])


def _effects_of(callee: Callee, args: Any, kwargs: Any) -> Effects:
    try:
        with _disable_current_modes():
            return callee._effects(*args, **kwargs)
    except Exception:  # torch would wrap it in an error of its own. The call raises it again when the graph runs
        return Effects([], reports=True)


def _sorted_slots(values: Sequence[Any], written: Sequence[torch.Tensor]) -> tuple[list[int], list[int], list[int]]:
    """The slots of what is written, of what is only read, and of the integers.

    A tensor that shares memory with a written one counts as written, or torch might pass a copy of only one of them.
    """
    storages = {tensor.untyped_storage()._cdata for tensor in written}
    tensors = {slot: value for slot, value in enumerate(values) if isinstance(value, torch.Tensor)}
    changed = [slot for slot, tensor in tensors.items() if tensor.untyped_storage()._cdata in storages]
    unchanged = [slot for slot in tensors if slot not in changed]
    return changed, unchanged, [slot for slot in range(len(values)) if slot not in tensors]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(name: str, written: list[torch.Tensor], read: list[torch.Tensor], integers: list[int]) -> None:
    site = _sites.get(name)
    if site is None:
        raise RuntimeError(
            f"this graph calls {name.partition(':')[0]}, but was traced in another process: "
            "to save or export a graph, wrap its launches in @fly.op"
        )
    operands = [*written, *read, *integers]
    callee, args, kwargs = rebuild(site.description, [operands[source] for source in site.sources])
    if (site.has_run and site.effects.still_hold()) or not undeclared_writes.can_watch():
        callee._run(*args, **kwargs)
        return
    read_only = {f"#{number}": tensor for number, tensor in enumerate(read)}
    warning = f"which the compiled graph takes to be only read: {callee._remedy}"
    with undeclared_writes.watching(undeclared_writes.OpCall(callee.__name__, read_only, written, warning)):
        callee._run(*args, **kwargs)
    site.has_run = True


def _report(name: str, read: list[torch.Tensor], integers: list[int]) -> None:
    _call(name, [], read, integers)


def _define(schema: str, function: Any) -> Any:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flydsl::{name}", lambda *operands: None, lib=_library)
    return getattr(torch.ops.flydsl, name).default


_library: Any = torch.library.Library("flydsl", "FRAGMENT")  # type: ignore[no-untyped-call]
_define("call(str site, Tensor(a!)[] written, Tensor[] read, SymInt[] integers) -> ()", _call)
# An op that writes nothing is dropped from a graph, unless it is known to have another effect.
_reporting = _define("report(str site, Tensor[] read, SymInt[] integers) -> ()", _report)
torch_effects._register_effectful_op(_reporting, torch_effects._EffectType.ORDERED)
torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)  # or Inductor still drops it, before torch 2.10
