"""A tile language for GPU kernels. `docs/language.md` is the reference."""

import typing as _typing

from flydsl import hints as _hints
from flydsl.builtins.arithmetic import absolute as abs
from flydsl.builtins.arithmetic import (
    cdiv,
    ceil,
    clamp,
    copysign,
    floor,
    fma,
    isinf,
    isnan,
    maximum,
    minimum,
    round,
    sqrt,
    trunc,
    where,
)
from flydsl.builtins.gather import take_along_axis
from flydsl.builtins.grid import block_id, num_blocks, release_dependents
from flydsl.builtins.maths import cos, erf, exp, exp2, log, log2, rsqrt, sigmoid, sin, tanh
from flydsl.builtins.matmul import dot
from flydsl.builtins.memory import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    load,
    store,
)
from flydsl.builtins.messages import print, static_assert
from flydsl.builtins.ranges import staged_range as range
from flydsl.builtins.ranges import static_range
from flydsl.builtins.reductions import all, any, argmax, argmin, cummax, cummin, cumprod, cumsum, max, min, prod, sum
from flydsl.builtins.shapes import arange, broadcast_to, concatenate, full, stack, with_layout, zeros
from flydsl.builtins.tensor import Tensor, shared
from flydsl.dtypes import (
    DType,
    bf16,
    bool,
    e8m0,
    f4e2m1,
    f8e4m3fn,
    f8e4m3fnuz,
    f8e5m2,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from flydsl.errors import CompileError, KernelError, ToolchainError
from flydsl.layout_picture import draw_layout
from flydsl.runtime.calls.arguments import Constexpr, overlaps
from flydsl.runtime.calls.dry_run import always_run
from flydsl.runtime.launch.devices import target_of
from flydsl.runtime.launch.kernel import Kernel, compile, kernel
from flydsl.runtime.launch.properties import Properties, properties
from flydsl.runtime.torch_ops.ops import op
from flydsl.runtime.torch_ops.replay import replayed
from flydsl.runtime.tuning.dispatch import autotune, explain
from flydsl.runtime.tuning.variants import Call, Variant
from flydsl.tile import Tile
from flydsl.topk import topk
from flydsl.tracing.source import func

__version__ = "0.1.0"

# fmt: off
__all__ = [  # noqa: RUF022  (grouped by subject)
    "kernel", "func", "op", "compile", "target_of", "overlaps", "Kernel", "Constexpr", "Tensor", "Tile",
    "properties", "Properties",
    "autotune", "explain", "always_run", "replayed", "Variant", "Call",
    "CompileError", "KernelError", "ToolchainError",
    "DType", "bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64",
    "f16", "bf16", "f32", "f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "e8m0", "f4e2m1",
    "block_id", "num_blocks", "range", "static_range", "release_dependents",
    "arange", "zeros", "full", "broadcast_to", "concatenate", "stack", "take_along_axis", "with_layout",
    "shared", "load", "store",
    "atomic_add", "atomic_min", "atomic_max", "atomic_and", "atomic_or", "atomic_xor", "atomic_exchange", "atomic_cas",
    "where", "abs", "minimum", "maximum", "clamp", "cdiv", "fma", "copysign", "isnan", "isinf",
    "floor", "ceil", "trunc", "round",
    "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "sigmoid", "tanh", "erf", "sin", "cos",
    "sum", "prod", "min", "max", "any", "all", "argmin", "argmax", "cumsum", "cumprod", "cummin", "cummax",
    "topk", "dot",
    "print", "static_assert", "draw_layout",
]
# fmt: on


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not _typing.TYPE_CHECKING:  # or a type checker would take any name

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _hints.no_attribute("module 'flydsl'", name, _hints.MODULE)
