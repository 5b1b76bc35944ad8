"""A tile language for GPU kernels. `docs/language.md` is the reference."""

# ruff: noqa: F403  (each module of builtins lists its public names)

import types as _types
import typing as _typing

from flydsl import hints as _hints
from flydsl.builtins import methods as _methods
from flydsl.builtins.arithmetic import *
from flydsl.builtins.assembly import *
from flydsl.builtins.bits import *
from flydsl.builtins.combining import *
from flydsl.builtins.grid import *
from flydsl.builtins.indexing import *
from flydsl.builtins.maths import *
from flydsl.builtins.matmul import *
from flydsl.builtins.memory import *
from flydsl.builtins.messages import *
from flydsl.builtins.powers import *
from flydsl.builtins.randomness import *
from flydsl.builtins.ranges import staged_range as _staged_range, static_range as static_range
from flydsl.builtins.reductions import *
from flydsl.builtins.shapes import *
from flydsl.builtins.tensor import *
from flydsl.dtypes import (
    DType as DType,
    bf16 as bf16,
    bool as bool,
    e8m0 as e8m0,
    f4e2m1 as f4e2m1,
    f8e4m3fn as f8e4m3fn,
    f8e4m3fnuz as f8e4m3fnuz,
    f8e5m2 as f8e5m2,
    f16 as f16,
    f32 as f32,
    f64 as f64,
    i4 as i4,
    i8 as i8,
    i16 as i16,
    i32 as i32,
    i64 as i64,
    u4 as u4,
    u8 as u8,
    u16 as u16,
    u32 as u32,
    u64 as u64,
)
from flydsl.errors import CompileError as CompileError, KernelError as KernelError, ToolchainError as ToolchainError
from flydsl.layout_picture import draw_layout as draw_layout
from flydsl.runtime.calls.arguments import Constexpr as Constexpr
from flydsl.runtime.calls.dry_run import always_run as always_run
from flydsl.runtime.calls.tensors import overlaps as overlaps
from flydsl.runtime.launch.devices import target_of as target_of
from flydsl.runtime.launch.kernel import Kernel as Kernel, compile as compile, kernel as kernel
from flydsl.runtime.launch.properties import Properties as Properties, properties as properties
from flydsl.runtime.replay.precompile import precompile as precompile
from flydsl.runtime.replay.replayed import on_every_call as on_every_call, replayed as replayed
from flydsl.runtime.torch_ops.ops import op as op
from flydsl.runtime.tuning.autotune import autotune as autotune, explain as explain
from flydsl.runtime.tuning.bench import Timing as Timing, bench as bench
from flydsl.runtime.tuning.variants import Call as Call, Variant as Variant
from flydsl.selection import topk as topk
from flydsl.tile import Tile as Tile
from flydsl.tracing.source import func as func

__version__ = "0.2.0"

range = _staged_range
_methods.install()

if _typing.TYPE_CHECKING:  # it reads the imports above, and with `__getattr__` would take any name
    from flydsl.builtins.tensor_like import TensorLike as _TensorLike

    Tensor: _typing.TypeAlias = _TensorLike
else:
    from flydsl.builtins.tensor import Tensor as Tensor

    __all__ = [
        name
        for name, value in globals().items()
        if not name.startswith("_") and not isinstance(value, _types.ModuleType)
    ]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _hints.no_attribute(f"module {__name__!r}", name, _hints.MODULE)
