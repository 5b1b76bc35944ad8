"""Merges the state of two paths, and puts the result in place."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from flydsl import frames
from flydsl.errors import CompileError
from flydsl.ir import Value, builder
from flydsl.objects import holders
from flydsl.objects.holders import Holder, Namespace, Opaque
from flydsl.tracing import attempts, forms
from flydsl.tracing.aliases import Origin, Spoilt, Tally
from flydsl.tracing.forms import Form, Forms, Group, Join, Kept, Mismatch, Side
from flydsl.tracing.state import Missing, Place, Snapshot, State, name_of, still_in_use

RESULT = "_fly_result"  # the variable that takes a function's returned value
VALUE = "_fly_value"  # stands for the value of a conditional expression
FLAG = "_fly_flag_"  # the prefix of the flags that `return`, `break` and `continue` set
RETURNED = f"{FLAG}Return"


class _Ties(NamedTuple):
    """What a copy may be the same object as."""

    older: list[Any]
    peers: list[Group]


class Merge:
    """The forms of what differs between two sides, and what could not be given one."""

    def __init__(self, first: Side, second: Side, began: int) -> None:
        """`began` is when the paths parted, by the clock of `aliases`."""
        self.state = first.state
        self.first = first
        self.second = second
        self.forms: Forms = {}
        self.doubts: list[str] = []  # differences that are harmless only if the kernel is the same either way
        self.is_memo = True  # whether each of those is only an entry or an attribute that one side lacks
        self.abandoned: set[Place] = set()  # places of holders, whose two values cannot be one
        self.advanced: list[Holder] = []  # opaque ones that changed
        self._join = Join(first, second)
        self._began = began

    def join(self, place: Place, carry_all: bool = False) -> Form:
        name = "the returned value" if place == RESULT else "a value" if place == VALUE else name_of(place)
        return self._join.form(self.first.snapshot[place], self.second.snapshot[place], name, carry_all)

    def give_up(self, name: str, reason: str) -> None:
        """A variable that cannot be merged is an error only if it is read."""
        if name in (RESULT, VALUE):
            what = "the returned value" if name == RESULT else "a value"
            raise CompileError(f"{what} {reason}: give it one type and shape")
        builder.current().unbound[name] = f"{reason}: give it one type and shape, starting before that"
        self.forms[name] = Kept(Missing.UNBOUND)

    def add_holders(self, carried: Collection[Holder] = (), skipped: Collection[Place] = ()) -> None:
        """The tiles of `carried` holders are carried whether or not they differ."""
        first = self.first.snapshot
        second = self.second.snapshot
        for holder in self.state.holders:
            if holder not in carried and first.contents[holder].is_same(second.contents[holder]):
                continue
            if isinstance(holder, Opaque):
                self.advanced += [] if first.contents[holder].is_same(second.contents[holder]) else [holder]
                continue
            self.state.host.is_changed_under_control_flow |= holder in self.state.host.initial
            keys, difference = _changed_places(first, second, holder)
            if difference:
                has_other_keys = any(len(side.contents[holder].keys) > len(keys) for side in (first, second))
                self._doubt(difference, has_other_keys and isinstance(holder, holders.Entries | holders.Namespace))
            for key in keys:
                self._add_place((holder, key), holder in carried, (holder, key) in skipped)
        for group in forms.groups_in(self.forms):
            if group.other_order:
                self._doubt(f"`{group.name}` cannot have its keys in two orders", False)

    def _add_place(self, place: tuple[Holder, Any], carry_all: bool, is_skipped: bool) -> None:
        try:
            form = self._uncarried(place) or self.join(place, carry_all)
            if is_skipped and not isinstance(form, Kept):
                raise Mismatch("values of several types")
        except Mismatch as mismatch:
            self.abandoned.add(place)
            self._doubt(f"`{name_of(place)}` cannot be both {mismatch}", False)
            return
        if not isinstance(form, Kept) or isinstance(form.value, Spoilt) or form.value is not self.first.snapshot[place]:
            self.forms[place] = form

    def _uncarried(self, place: tuple[Holder, Any]) -> Form | None:
        """For a host whose values stay Python's: a count cannot be read again, and a flag is in doubt."""
        if self.state.host.carries or place[0] not in self.state.host.initial:
            return None
        a = self.first.snapshot[place]
        b = self.second.snapshot[place]
        if type(a) is type(b) is bool and a != b:
            raise Mismatch(f"{a} and {b}")
        return Kept(Tally()) if Tally.stands_for(a, b) else None

    def _doubt(self, what: str, is_memo: bool) -> None:
        self.doubts.append(what)
        self.is_memo &= is_memo

    def takes_other(self) -> bool:
        """Whether, with something in doubt, this attempt goes on with the less usual possibility."""
        return bool(self.doubts) and attempts.current().takes_other(self.doubts[0], self.is_memo)

    @functools.cached_property
    def _ties(self) -> dict[Group, _Ties]:
        aliases = attempts.current().aliases
        copies = [group for group in forms.groups_in(self.forms) if group.is_copy]

        def is_older(value: Any) -> bool:
            return self.state.has(value) or aliases.is_older(value, self._began)

        def may_be_one(a: Group, b: Group) -> bool:
            return a is not b and any(x is y or aliases.are_tied(x, y) for x, y in zip(a.sources, b.sources))

        found = {}
        for group in copies:
            candidates = {id(each): each for source in group.sources for each in (source, *aliases.partners(source))}
            older = [each for each in candidates.values() if is_older(each)]
            found[group] = _Ties(older, [other for other in copies if may_be_one(group, other)])
        return found

    def outline(self) -> object:
        """Equal for two tries at a loop if the second has learnt nothing."""
        ties = [({*map(id, older)}, {peer.name for peer in peers}) for older, peers in self._ties.values()]
        return forms.outline(self.forms), ties

    def apply(self, base: Snapshot, values: list[Value], second_order: bool = False) -> forms.Rebuilt:
        """Restores `base`, and gives each merged place its new value."""
        with attempts.current().aliases.tracers_writes():
            self.state.restore(base)
            rebuilt = forms.rebuild(self.forms, values, second_order)
            self._note_leftovers()
            self.state.assign(rebuilt.values)
            self._tie(rebuilt)
        return rebuilt

    def _note_leftovers(self) -> None:
        leftovers = attempts.current().leftovers
        host = self.state.host
        for place in self.forms:
            if (own := self.state.hosts_place(place)) is None:
                continue
            for value in (self.first.snapshot[place], self.second.snapshot[place]):
                is_first = own not in leftovers or leftovers[own] is host.initial[own[0]].as_dict().get(own[1])
                if is_first and not isinstance(value, Missing) and not attempts.has_tile(value, host):
                    leftovers[own] = value

    def _tie(self, rebuilt: forms.Rebuilt) -> None:
        if not any(older or peers for older, peers in self._ties.values()):
            return
        attempt = attempts.current()
        host = self.state.host
        in_use = still_in_use(host, [*attempt.iterators, *rebuilt.values.values()])
        location = frames.caller_location()
        for group, (older, peers) in self._ties.items():
            copy = rebuilt.objects[group]
            partners = [each for each in older if id(each) in in_use or id(each) in host.objects]
            partners += [rebuilt.objects[peer] for peer in peers]
            for each in (copy, *partners) if partners else ():
                attempt.aliases.watch(each, _contents_holders(each, self.state))
            if partners:
                names = [holder.name for each in partners for holder in self.state.holders_of(each)]
                attempt.aliases.tie(Origin(location, [*names, group.name][0]), copy, partners)


def _contents_holders(value: Any, state: State) -> list[Holder]:
    if id(value) not in state.host.objects:
        return holders.holders_of(value, "")
    return [holder for holder in state.holders_of(value) if not forms.is_identity(holder)]


def lose(state: State, advanced: Iterable[Holder]) -> list[str]:
    """Opaque state cannot be put back, so nothing may see it again: the variables that lead to it lose their values."""
    lost = list(advanced)
    names = []
    for holder in lost:
        for name in state.variables_leading_to(holder.owner):
            builder.current().unbound[name] = _lost(holder)
            state[name] = Missing.UNBOUND
            names.append(name)
    in_use = still_in_use(state.host, attempts.current().iterators) if lost else {}
    for holder in lost:
        if id(holder.owner) in in_use or id(holder.owner) in state.host.objects:
            raise CompileError(f"`{holder.name}` {_lost(holder)}")
    return names


def _lost(holder: Holder) -> str:
    if holder.is_iterator:
        return "is a Python iterator, which only some paths at run time advance: make a list of it first"
    return f"is a {type(holder.owner).__name__}, which only some paths at run time change: use numbers or tiles"


def _changed_places(first: Snapshot, second: Snapshot, holder: Holder) -> tuple[list[Any], str | None]:
    """The keys that both sides have; and how else the holder differs, if it does."""
    before = first.contents[holder]
    after = second.contents[holder]
    if before.keys == after.keys:
        return list(before.keys), None
    if isinstance(holder, holders.Items | holders.Members):
        return [], f"`{holder.name}` cannot grow or shrink"
    later = set(after.keys)
    common = [key for key in before.keys if key in later]
    odd = [key for key in (*before.keys, *after.keys) if key not in common][:1]
    if not odd:
        return common, None if isinstance(holder, Namespace) and holder.only else f"`{holder.name}` cannot be reordered"
    if isinstance(holder, holders.Entries):
        return common, f"`{holder.name}` cannot grow or shrink"
    return common, f"`{name_of((holder, odd[0]))}` cannot be added or deleted"
