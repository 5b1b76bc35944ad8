"""One compiled kernel in a bundle: what it assumes of a call, how it is launched, and its spelling in the manifest."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from flydsl import dtypes
from flydsl.builtins.messages import LOG
from flydsl.errors import Location
from flydsl.ir import Message, Options, Parameter
from flydsl.lowering.thread.program import TensorMap, ThreadProgram
from flydsl.runtime.bundles.fingerprint import VERSION, spell
from flydsl.runtime.calls.contract import Contract
from flydsl.tracing.trace import Constant, Kind, ScalarKind, TensorKind

T = TypeVar("T")
Assumption = TensorKind | ScalarKind | str  # a constant goes by its spelling


def assumptions(kinds: Mapping[str, Kind]) -> dict[str, Assumption]:
    return {name: spell(kind.value) if isinstance(kind, Constant) else kind for name, kind in kinds.items()}


def holds(assumed: Assumption | None, actual: Assumption | None) -> bool:
    """Code that assumes less of an argument than is true of it is still right."""
    if isinstance(assumed, ScalarKind) and isinstance(actual, ScalarKind):
        return assumed.passed_as is actual.passed_as and actual.divisor % assumed.divisor == 0
    if not isinstance(assumed, TensorKind) or not isinstance(actual, TensorKind):
        return assumed == actual
    strides = zip(assumed.stride_divisors, actual.stride_divisors)
    return (
        (assumed.dtype, len(assumed.size_divisors)) == (actual.dtype, len(actual.size_divisors))
        and assumed.aliases == actual.aliases
        and assumed.aligned <= actual.aligned
        and assumed.small <= actual.small
        and all(true % needed == 0 for needed, true in zip(assumed.size_divisors, actual.size_divisors))
        and all(true is None if needed is None else (true or 1) % needed == 0 for needed, true in strides)
    )


@dataclass(frozen=True)
class Entry:
    name: str
    source: str  # the fingerprint
    options: Options
    target: str
    features: frozenset[str]  # that the compiler was free to use
    arguments: Mapping[str, Assumption]
    contract: Contract
    program: ThreadProgram  # without its MLIR
    binary: bytes = dataclasses.field(repr=False)
    assembly: bytes | None = dataclasses.field(repr=False)  # from which a later generation's driver makes its own
    version: int = VERSION  # of the format, which says what the fingerprint covers


def to_json(entry: Entry, store: Callable[[bytes], str]) -> dict[str, Any]:
    """`store` puts code in the bundle, and returns the file's name."""
    contract = entry.contract
    program = entry.program
    return {
        "name": entry.name,
        "source": entry.source,
        "options": dataclasses.asdict(entry.options),
        "target": entry.target,
        "features": sorted(entry.features),
        "arguments": {name: _write_argument(assumed) for name, assumed in entry.arguments.items()},
        "symbol": program.symbol,
        "threads": program.threads,
        "shared_bytes": program.shared_bytes,
        "dependent_launch": program.dependent_launch,
        "slots": [[slot.argument, slot.part, slot.dtype.name, slot.axis] for slot in contract.slots],
        "tensor_maps": [each._asdict() for each in program.tensor_maps],
        "required_bytes": dict(contract.required_bytes),
        "written": sorted(contract.written),
        "messages": [each._asdict() for each in contract.messages],
        "binary": store(entry.binary),
        "assembly": None if entry.assembly is None else store(entry.assembly),
    }


def _write_argument(assumed: Assumption) -> dict[str, Any]:
    if isinstance(assumed, str):
        return {"constant": assumed}
    if isinstance(assumed, ScalarKind):
        return {"scalar": assumed.passed_as.name, "divisor": assumed.divisor}
    facts = ("size_divisors", "stride_divisors", "aligned", "small", "aliases")
    return {"tensor": assumed.dtype.name, **{name: getattr(assumed, name) for name in facts}}


def from_json(fields: Mapping[str, Any], load: Callable[[str], bytes], version: int) -> Entry:
    """Raises LookupError, TypeError, AttributeError or ValueError for what is not an entry."""
    options = Options(**fields["options"])
    arguments = {name: _read_argument(each) for name, each in fields["arguments"].items()}
    contract = Contract(
        tuple(_read_slot(arguments, *each) for each in fields["slots"]),
        {name: _count(size) for name, size in fields["required_bytes"].items()},
        frozenset(fields["written"]),
        tuple(
            Message(Location(*each["location"]), _frozen(each["parts"]), each["is_failure"])
            for each in fields["messages"]
        ),
    )
    program = ThreadProgram(
        "",
        _typed(str, fields["symbol"]),
        _count(fields["threads"], 1),
        _count(fields["shared_bytes"]),
        options.blocks_per_sm,
        _typed(bool, fields["dependent_launch"]),
        tuple(TensorMap(**{name: _frozen(part) for name, part in each.items()}) for each in fields["tensor_maps"]),
    )
    name, source, target = (_typed(str, fields[key]) for key in ("name", "source", "target"))
    code = load(fields["binary"]), None if fields["assembly"] is None else load(fields["assembly"])
    return Entry(
        name, source, options, target, frozenset(fields["features"]), arguments, contract, program, *code, version
    )


def _read_argument(fields: Mapping[str, Any]) -> Assumption:
    if "constant" in fields:
        return _typed(str, fields["constant"])
    if "scalar" in fields:
        return ScalarKind(dtypes.BY_NAME[fields["scalar"]], _count(fields["divisor"], 1))
    axes = list(zip(fields["size_divisors"], fields["stride_divisors"], strict=True))
    return TensorKind(
        dtypes.BY_NAME[fields["tensor"]],
        tuple(_count(size, 1) for size, _ in axes),
        tuple(None if stride is None else _count(stride, 1) for _, stride in axes),
        _typed(bool, fields["aligned"]),
        _typed(bool, fields["small"]),
        _typed(str, fields["aliases"]),
    )


def _read_slot(arguments: Mapping[str, Assumption], argument: str, part: Any, dtype: str, axis: int) -> Parameter:
    if argument != LOG:
        assumed = arguments[argument]
        if isinstance(assumed, TensorKind):
            exists = part == "pointer" or (part in ("size", "stride") and _count(axis) < len(assumed.size_divisors))
        else:
            exists = part == "value" and isinstance(assumed, ScalarKind)
        if not exists:
            raise ValueError(f"{argument} has no {part} {axis}")
    return Parameter(argument, part, dtypes.BY_NAME[dtype], axis)


def _typed(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {value!r:.60}")
    return value


def _count(value: Any, least: int = 0) -> int:
    if _typed(int, value) < least:
        raise ValueError(f"expected at least {least}, got {value}")
    return int(value)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
