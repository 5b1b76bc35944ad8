"""An entry's spelling in a bundle's manifest.

Users keep bundles, so every key is written out here, and none follows from the name of a field in the code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from flydsl import dtypes
from flydsl.builtins.messages import LOG
from flydsl.errors import Location
from flydsl.ir import Message, Options, Parameter
from flydsl.lowering.thread.program import TensorMap, ThreadProgram
from flydsl.runtime.bundles.entries import Assumption, Entry
from flydsl.runtime.calls.contract import Contract
from flydsl.tracing.trace import ScalarKind, TensorKind

T = TypeVar("T")
Fields = Mapping[str, Any]

_OPTIONS = "threads", "blocks_per_sm", "dependent_launch", "max_registers"  # that versions 1 and 2 have
_TENSOR_MAP = "slot", "offset", "sizes", "strides", "box", "swizzle"  # in the order of `TensorMap`'s fields


def to_json(entry: Entry, store: Callable[[bytes], str]) -> dict[str, Any]:
    """`store` puts code in the bundle, and returns the file's name."""
    contract = entry.contract
    program = entry.program
    return {
        "name": entry.name,
        "source": entry.source,
        "options": _write_options(entry.options),
        "target": entry.target,
        "features": sorted(entry.features),
        "arguments": {name: _write_argument(assumed) for name, assumed in entry.arguments.items()},
        "symbol": program.symbol,
        "threads": program.threads,
        "shared_bytes": program.shared_bytes,
        "dependent_launch": program.dependent_launch,
        "slots": [[each.argument, each.part, each.dtype.name, each.axis] for each in contract.parameters],
        "tensor_maps": [dict(zip(_TENSOR_MAP, each, strict=True)) for each in program.tensor_maps],
        "required_bytes": dict(contract.required_bytes),
        "written": sorted(contract.written),
        "messages": [_write_message(each) for each in contract.messages],
        "binary": store(entry.binary),
        "assembly": None if entry.assembly is None else store(entry.assembly),
    }


def _write_options(options: Options) -> dict[str, Any]:
    """A newer option is left out where it has its default, so that the releases that lack it still read the entry."""
    defaults = dataclasses.asdict(Options())
    given = dataclasses.asdict(options)
    return {name: value for name, value in given.items() if name in _OPTIONS or value != defaults[name]}


def _write_argument(assumed: Assumption) -> dict[str, Any]:
    if isinstance(assumed, str):
        return {"constant": assumed}
    if isinstance(assumed, ScalarKind):
        return {"scalar": assumed.passed_as.name, "divisor": assumed.divisor}
    return {
        "tensor": assumed.dtype.name,
        "size_divisors": assumed.size_divisors,
        "stride_divisors": assumed.stride_divisors,
        "aligned": assumed.aligned,
        "small": assumed.small,
        "aliases": assumed.aliases,
        **({"short_axes": True} if assumed.relies_on_short_axes else {}),
    }


def _write_message(message: Message) -> dict[str, Any]:
    return {"location": message.location, "parts": message.parts, "is_failure": message.is_failure}


def from_json(fields: Fields, load: Callable[[str], bytes], version: int) -> Entry:
    """Raises LookupError, TypeError, AttributeError or ValueError for what is not an entry."""
    options = Options(**fields["options"])  # one that is newer than the bundle takes its default
    arguments = {name: _read_argument(each) for name, each in fields["arguments"].items()}
    return Entry(
        name=_typed(str, fields["name"]),
        source=_typed(str, fields["source"]),
        options=options,
        target=_typed(str, fields["target"]),
        features=frozenset(fields["features"]),
        arguments=arguments,
        contract=_read_contract(fields, arguments),
        program=_read_program(fields, options),
        binary=load(fields["binary"]),
        assembly=None if fields["assembly"] is None else load(fields["assembly"]),
        version=version,
    )


def _read_argument(fields: Fields) -> Assumption:
    if "constant" in fields:
        return _typed(str, fields["constant"])
    if "scalar" in fields:
        return ScalarKind(dtypes.BY_NAME[fields["scalar"]], _count(fields["divisor"], least=1))
    axes = list(zip(fields["size_divisors"], fields["stride_divisors"], strict=True))
    return TensorKind(
        dtypes.BY_NAME[fields["tensor"]],
        size_divisors=tuple(_count(size, least=1) for size, _ in axes),
        stride_divisors=tuple(None if stride is None else _count(stride, least=1) for _, stride in axes),
        aligned=_typed(bool, fields["aligned"]),
        small=_typed(bool, fields["small"]),
        aliases=_typed(str, fields["aliases"]),
        short_axes=_typed(bool, fields.get("short_axes", fields["small"])),
    )


def _read_contract(fields: Fields, arguments: Mapping[str, Assumption]) -> Contract:
    return Contract(
        parameters=tuple(_read_parameter(each, arguments) for each in fields["slots"]),
        required_bytes={name: _count(size) for name, size in fields["required_bytes"].items()},
        written=frozenset(fields["written"]),
        messages=tuple(map(_read_message, fields["messages"])),
    )


def _read_parameter(listed: list[Any], arguments: Mapping[str, Assumption]) -> Parameter:
    argument, part, dtype, axis = listed
    if argument != LOG and not _has_part(arguments[argument], part, axis):
        raise ValueError(f"{argument} has no {part} {axis}")
    return Parameter(argument, part, dtypes.BY_NAME[dtype], axis)


def _has_part(assumed: Assumption, part: str, axis: Any) -> bool:
    if not isinstance(assumed, TensorKind):
        return part == "value" and isinstance(assumed, ScalarKind)
    if part in ("size", "stride"):
        return _count(axis) < len(assumed.size_divisors)
    return part == "pointer"


def _read_message(fields: Fields) -> Message:
    return Message(Location(*fields["location"]), _frozen(fields["parts"]), fields["is_failure"])


def _read_program(fields: Fields, options: Options) -> ThreadProgram:
    return ThreadProgram(
        mlir="",
        symbol=_typed(str, fields["symbol"]),
        threads=_count(fields["threads"], least=1),
        shared_bytes=_count(fields["shared_bytes"]),
        blocks_per_sm=options.blocks_per_sm,
        dependent_launch=_typed(bool, fields["dependent_launch"]),
        cooperative=_typed(bool, options.cooperative),
        tensor_maps=tuple(map(_read_tensor_map, fields["tensor_maps"])),
    )


def _read_tensor_map(fields: Fields) -> TensorMap:
    return TensorMap(*(_frozen(fields[key]) for key in _TENSOR_MAP))


def _typed(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {value!r:.60}")
    return value


def _count(value: Any, least: int = 0) -> int:
    if _typed(int, value) < least:
        raise ValueError(f"expected at least {least}, got {value}")
    return int(value)


def _frozen(value: Any) -> Any:
    """With tuples in place of JSON's lists."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
