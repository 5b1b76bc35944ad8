"""Compiles, checks and times the candidates for one call, on tensors of its own."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.tensors import overlaps
from flydsl.runtime.launch.devices import open_device
from flydsl.runtime.launch.specialisations import Specialisation, load_side_by_side
from flydsl.runtime.tuning.copies import copy_of
from flydsl.runtime.tuning.dispatch import Arguments, Tuned
from flydsl.runtime.tuning.spelling import Names
from flydsl.runtime.tuning.timing import GraphTimer


def _is_rounded(tensor: torch.Tensor) -> bool:
    """Whether it is compared within a tolerance. Integers and the floats of one byte must be exact."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def _error(actual: torch.Tensor, expected: torch.Tensor, initial: torch.Tensor) -> float:
    """That of the worst row, relative to what the call is meant to write or to add."""
    if not _is_rounded(expected):
        return 0.0 if _have_same_bits(actual, expected) else math.inf
    if not expected.numel():
        return 0.0
    actual, expected, initial = map(_as_rows, (actual, expected, initial))
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    wrong = torch.where(agree, 0, actual - expected).nan_to_num(math.inf).norm(dim=1)
    sizes = torch.minimum(_finite_norms(expected), _finite_norms(expected - initial))
    relative = wrong / sizes.clamp(min=float(sizes.mean()))
    return float(torch.where(wrong == 0, 0, relative).max())


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    width = tensor.shape[-1] if tensor.ndim else 1
    return tensor.double().reshape(-1, width)


def _finite_norms(rows: torch.Tensor) -> torch.Tensor:
    norms: torch.Tensor = rows.nan_to_num(nan=0, posinf=0, neginf=0).norm(dim=1)
    return norms


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor.double()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() == 1:  # torch cannot copy all such types
        tensor = tensor.view(torch.uint8)
    return tensor.contiguous().view(-1).view(torch.uint8)


def _have_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(_bytes(a), _bytes(b))


def _tensors(operator: Tuned, arguments: Arguments) -> list[tuple[str, torch.Tensor]]:
    """Each with the name of the parameter that holds it."""
    given = inspect.signature(operator.function).bind_partial(*arguments.args, **arguments.kwargs).arguments
    for name in (*operator.outputs, *operator.scratch):
        leaves = tree_leaves(given.get(name))
        if not all(isinstance(leaf, torch.Tensor | None) for leaf in leaves):  # so it was not copied
            raise TypeError(f"{operator.name}: the output {name} must be a tensor, or a tuple, list or dict of them")
    named = [(name, leaf) for name, value in given.items() for leaf in tree_leaves(value)]
    return [(name, leaf) for name, leaf in named if isinstance(leaf, torch.Tensor)]


class _Kept(NamedTuple):
    """A tensor of the call that candidates are checked on."""

    parameter: str
    tensor: torch.Tensor
    initial: torch.Tensor  # a copy, from before anything ran


class Trial:
    """`sets` are alike but for their tensors, which may all be overwritten. Candidates are checked on the last."""

    def __init__(self, operator: Tuned, device: torch.device, sets: Sequence[Arguments]) -> None:
        assert operator.reference is not None
        self.operator = operator
        self.device = device
        self.sets = list(sets)
        self._timer = GraphTimer(device)
        checked = sets[-1]
        tensors = _tensors(operator, checked)
        generator = torch.Generator(device).manual_seed(0)
        for name, tensor in tensors:
            if name in operator.outputs and _is_rounded(tensor):
                tensor.uniform_(1, 2, generator=generator)  # so that no candidate passes on what was there already
        copies = _tensors(operator, copy_of(checked))
        self._kept = [_Kept(name, tensor, copy) for (name, tensor), (_, copy) in zip(tensors, copies)]
        self._outputs = [kept for kept in self._kept if kept.parameter in operator.outputs]
        operator.reference(*checked.args, **checked.kwargs)
        self._expected = [output.tensor.clone() for output in self._outputs]

    def can_tell(self) -> bool:
        """Whether a wrong candidate would show. It would not if the reference wrote only zeros, NaN or nothing new."""
        for output, expected in zip(self._outputs, map(_comparable, self._expected)):
            is_new = expected != _comparable(output.initial)
            if (is_new & (expected.abs() > 0)).any():
                return True
        return False

    def _run(self, names: Names, index: int = -1) -> None:
        args, kwargs = self.sets[index % len(self.sets)]
        self.operator.function(*args, **kwargs, **self.operator.values(names))

    def _restore(self) -> None:
        one_for_each_storage = {kept.tensor.untyped_storage().data_ptr(): kept for kept in self._kept}
        for kept in one_for_each_storage.values():
            kept.tensor.untyped_storage().copy_(kept.initial.untyped_storage())

    def error(self, names: Names) -> float:
        self._restore()
        self._run(names)
        pairs = zip(self._outputs, self._expected)
        return max((_error(output.tensor, expected, output.initial) for output, expected in pairs), default=0.0)

    def overwritten_input(self) -> str | None:
        """After `error`. A real call's caller would lose that tensor."""
        writable = (*self.operator.outputs, *self.operator.scratch)
        written = [kept.tensor for kept in self._kept if kept.parameter in writable]
        for kept in self._kept:
            is_input = not any(overlaps(kept.tensor, tensor) for tensor in written)
            if is_input and kept.tensor.numel() and not _have_same_bits(kept.tensor, kept.initial):
                return kept.parameter
        return None

    def microseconds(self, names: Names, replays: int) -> float:
        return self._timer.microseconds(lambda index: self._run(names, index), len(self.sets), replays)

    def compile(self, candidates: Sequence[Names]) -> None:
        """Side by side. Whatever fails here fails again, and is reported, when its candidate runs."""
        new = [each for each in self._launched_by(candidates) if self.device not in each.loaded]
        load_side_by_side(new, self.device)

    def _launched_by(self, candidates: Sequence[Names]) -> list[Specialisation]:
        found = {}
        for names in candidates:
            with contextlib.suppress(Exception), dry_run.taking_notes() as notes:
                self._run(names)
                for kernel, args, kwargs in notes.skipped:
                    each = kernel._specialise_for(args, kwargs, open_device(self.device).target())
                    found[id(each)] = each
        return list(found.values())
