"""Every op that tracing makes. They are few, because most builtins are written in the language itself."""

from flydsl.ir.ops.control import ENDLESS, Assume, Carried, If, Loop, ReleaseDependents
from flydsl.ir.ops.elementwise import (
    Assembly,
    Binary,
    BinaryKind,
    Bitcast,
    Broadcast,
    Cast,
    Compare,
    CompareKind,
    Elementwise,
    Execute,
    Fma,
    PairedBinary,
    PairedWidening,
    Select,
    Unary,
    UnaryKind,
)
from flydsl.ir.ops.memory import (
    Access,
    Accessible,
    Addressing,
    Atomic,
    AtomicKind,
    Cache,
    GridBarrier,
    Load,
    Order,
    PrefetchRun,
    Scope,
    Store,
    View,
    synchronises,
)
from flydsl.ir.ops.sources import BlockId, Constant, Iota, NumBlocks, ReadParameter
from flydsl.ir.ops.tiles import (
    Combiner,
    Combining,
    Dot,
    Pack,
    Permute,
    Precision,
    Rearrangement,
    Reduce,
    ReduceWith,
    Reshape,
    Scan,
    Slice,
    Unpack,
    WithLayout,
)

# fmt: off
__all__ = [  # noqa: RUF022  (grouped by subject)
    "Constant", "Iota", "ReadParameter", "BlockId", "NumBlocks",
    "Elementwise", "Unary", "Binary", "Compare", "Fma", "Select", "Cast", "Bitcast", "Broadcast", "Execute",
    "Assembly", "PairedBinary", "PairedWidening", "UnaryKind", "BinaryKind", "CompareKind",
    "Rearrangement", "Reshape", "Permute", "Slice", "Pack", "Unpack", "WithLayout", "Dot", "Precision",
    "Reduce", "Combiner", "Combining", "ReduceWith", "Scan",
    "View", "Addressing", "Access", "Load", "Store", "Atomic", "Accessible", "PrefetchRun", "AtomicKind", "Cache",
    "Order", "Scope",
    "If", "Loop", "Carried", "ENDLESS", "Assume", "ReleaseDependents", "GridBarrier", "synchronises",
]
# fmt: on
