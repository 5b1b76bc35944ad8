"""Watches the objects that may be one and the same at run time.

After `chosen = first if a > b else second`, the tracer's `chosen` is a copy. That is right for as long as neither it
nor `first` is written while the other is still to be read. So when one is written, the kernel is traced again with the
other *spoilt* from the statement that writes: if nothing then touches a spoilt value, the copy did no harm.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from flydsl.errors import CompileError, Location
from flydsl.ir import builder
from flydsl.objects.anatomy import same_value
from flydsl.objects.holders import Contents, Holder


class Origin(NamedTuple):
    """Where a copy is made. It is the same in every trace of a kernel."""

    location: Location | None
    name: str

    def refusal(self) -> CompileError:
        return CompileError(
            f"a run-time condition here decides whether `{self.name}` and another name are one object, so it cannot "
            "be changed in place afterwards: assign a new one, or make the change under the `if` itself",
            self.location,
        )


class Spoilt:
    """Stands for a value that must not be read."""

    def _refuse(self, *others: Any) -> NoReturn:
        builder.current().fail(CompileError("a value is read through another name than it was written"))

    __bool__ = __eq__ = __ne__ = __index__ = __float__ = __format__ = __str__ = __getattr__ = __hash__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse


class Tally(Spoilt):
    """Stands for a count, or a log's text, that is added to and never read."""

    def __add__(self, other: Any) -> Tally:
        return self

    __radd__ = __sub__ = __add__

    @staticmethod
    def stands_for(a: Any, b: Any) -> bool:
        return type(a) in (int, float, str) and type(b) in (int, float, str) and not same_value(a, b)


class Suspect(NamedTuple):
    is_copy_written: bool  # so that it is the partners that are spoilt, and not the copy
    statements: set[int]  # that write


@dataclass
class _Watched:
    value: Any
    holders: Sequence[Holder]
    contents: list[Contents]
    since: int
    partners: dict[int, Any]
    written: int = -1  # when the author last changed it
    resized: int = -1
    statements: set[int] = field(default_factory=set)  # that changed it


class _Tie(NamedTuple):
    origin: Origin
    copy: _Watched
    partners: list[_Watched]
    time: int


class Aliases:
    def __init__(self, to_spoil: dict[Origin, Suspect]) -> None:
        self._to_spoil = to_spoil
        self._statement = 0  # the line of the last one to begin
        self._watched: dict[int, _Watched] = {}
        self._ties: list[_Tie] = []
        self._clock = itertools.count()

    def now(self) -> int:
        return next(self._clock)

    def are_tied(self, a: Any, b: Any) -> bool:
        return id(a) in self._watched and id(b) in self._watched[id(a)].partners

    def partners(self, value: Any) -> list[Any]:
        return list(self._watched[id(value)].partners.values()) if id(value) in self._watched else []

    def is_older(self, value: Any, time: int) -> bool:
        return id(value) in self._watched and self._watched[id(value)].since < time

    def watch(self, value: Any, holders: Sequence[Holder]) -> None:
        if id(value) not in self._watched:
            self._watched[id(value)] = _Watched(value, holders, [], self.now(), {})

    def tie(self, origin: Origin, copy: Any, partners: Iterable[Any]) -> None:
        """All of them are being watched."""
        own = self._watched[id(copy)]
        others = [self._watched[id(each)] for each in partners]
        for other in others:
            own.partners[id(other.value)] = other.value
            other.partners[id(copy)] = copy
        self._ties.append(_Tie(origin, own, others, self.now()))
        self._spoil_ahead(self._ties[-1:])

    def begin_statement(self, line: int) -> None:
        self._note_writes()
        self._statement = line
        self._spoil_ahead(self._ties)

    def _spoil_ahead(self, ties: Sequence[_Tie]) -> None:
        """A statement may write and then read, so this comes before it."""
        for tie in ties if self._to_spoil else ():
            suspect = self._to_spoil.get(tie.origin)
            if suspect and self._statement in suspect.statements:
                for watched in tie.partners if suspect.is_copy_written else [tie.copy]:
                    _spoil(watched.holders)

    @contextlib.contextmanager
    def tracers_writes(self) -> Iterator[None]:
        """What changes inside this is not the author's doing."""
        self._note_writes()
        yield
        for watched in self._watched.values():
            watched.contents = [holder.read() for holder in watched.holders]
        self._spoil_ahead(self._ties)  # again, if the tracer has undone it

    def _note_writes(self) -> None:
        for watched in self._watched.values():
            for index, (holder, earlier) in enumerate(zip(watched.holders, watched.contents)):
                contents = watched.contents[index] = holder.read()
                if not contents.is_same(earlier):
                    watched.written = self.now()
                    watched.statements.add(self._statement)
                if contents.keys != earlier.keys:
                    watched.resized = self.now()

    def suspects(self) -> dict[Origin, Suspect]:
        """After a trace: what another must spoil."""
        self._note_writes()
        found: dict[Origin, Suspect] = {}
        for origin, copy, partners, time in self._ties:
            is_written = copy.written > time
            is_partner_written = any(each.written > time for each in partners)
            if not is_written and not is_partner_written:
                continue
            is_resized = any(each.resized > time for each in (copy, *partners))
            suspect = found.setdefault(origin, Suspect(is_written, set()))
            if is_resized or (is_written and is_partner_written) or suspect.is_copy_written != is_written:
                raise origin.refusal()
            suspect.statements.update(*(each.statements for each in (copy, *partners)))
        return found


def _spoil(holders: Iterable[Holder]) -> None:
    for holder in holders:
        keys = holder.read().keys
        holder.write(Contents(keys, [Spoilt() for _ in keys]))
