"""What to write instead of a name from Triton, torch or NumPy. `docs/porting.md` has the same advice as tables."""

from __future__ import annotations

import re
from collections.abc import Mapping


def _each(advice: Mapping[str, str]) -> dict[str, str]:
    return {name: text for names, text in advice.items() for name in names.split()}


_TYPES = {
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (4, 8, 16, 32, 64)},
    **_each({"float32 float": "f32", "float16 half": "f16", "bfloat16": "bf16", "int1": "bool"}),
    **_each({"float64 double": "f64"}),
    **_each({"int": "i32", "long": "i64", "float8e4nv float8_e4m3fn": "f8e4m3fn"}),
    **_each({"float8e4b8 float8_e4m3fnuz": "f8e4m3fnuz", "float8e5 float8_e5m2": "f8e5m2"}),
}

# Elsewhere these are both functions and methods.
_OPERATIONS = _each(
    {
        "astype cast type": "write x.to(dtype)",
        "bitcast": "write x.view(dtype)",
        "trans transpose t": "write x.T, or x.permute(...)",
        "expand_dims unsqueeze": "write x[:, None]",
        "ravel flatten squeeze": "write x.reshape(...)",
        "expand": "write fly.broadcast_to(x, shape)",
        "split unbind": "unpack the first axis, as in `a, b = x`, or slice",
        "flip": "write x[::-1]",
        "mean": "write fly.sum(x) / count",
        "softmax": "write e = fly.exp(x - fly.max(x)), and then e / fly.sum(e)",
        "sort argsort": "fly.topk(x, k) gives the k largest in order, and their positions",
        "gather": "write x[indices], or fly.take_along_axis",
        "masked_fill": "write fly.where(condition, value, x)",
        "relu": "write fly.maximum(x, 0)",
        "clip": "write fly.clamp(x, low, high)",
        "power": "write x ** y, or fly.pow(x, y)",
        "matmul": "write fly.dot(a, b), or a @ b",
    }
)

MODULE = {
    **{name: f"write fly.{ours}" for name, ours in _TYPES.items()},
    **_OPERATIONS,
    **_each(
        {
            "jit": "write @fly.kernel, or @fly.func for a helper",
            "language math": "everything is in the one module, as in fly.exp2",
            "kernels": f"write `from {__package__} import kernels`",
            "constexpr": "write fly.Constexpr",
            "program_id block_idx": "write fly.block_id(axis)",
            "num_programs grid_dim": "write fly.num_blocks(axis)",
            "thread_idx thread_id": "a kernel is written for a whole block, and fly.arange(n) spreads over its threads",
            "range_constexpr": "write fly.static_range",
            "Config heuristics": "fly.autotune takes lists of values, in `stages`",
            "testing": "time a call with fly.bench",
            "zeros_like": "write fly.zeros(x.shape, x.dtype)",
            "ones ones_like full_like": "write fly.full(shape, value, dtype)",
            "reshape permute view": "it is a method, as in x.reshape(...), x.permute(...) and x.view(dtype)",
            "cat": "write fly.concatenate",
            "join": "write fly.stack([a, b], axis=-1)",
            "dot_scaled": "write fly.dot(a, b, a_scale=..., b_scale=...)",
            "atomic_xchg": "write fly.atomic_exchange",
            "histogram": "count with fly.atomic_add on a fly.shared tile",
            "xor_sum": "write fly.reduce(x, axis, lambda a, b: a ^ b)",
            "philox": "write fly.randint4x(seed, offset)",
            "inline_asm_elementwise": "write fly.inline_asm(meaning, x, ..., nvidia=text)",
            "umulhi": "write fly.mulhi",
            "next_power_of_2": "a tile may have any size",
            "make_block_ptr make_tensor_descriptor advance": "index the tensor, as in x[rows[:, None], cols]",
            "multiple_of max_contiguous assume": "leave it out: alignment is taken from the arguments of each launch",
            "debug_barrier barrier syncthreads": "leave it out: the compiler places the barriers",
            "grid_sync sync_grid this_grid": "write fly.grid_barrier(), in a @fly.kernel(cooperative=True)",
            "device_print": "write fly.print",
            "static_print": "Python's print runs at compile time",
            "device_assert": "Python's assert tests run-time values",
        }
    ),
}

_FUNCTIONS = (
    "sum prod min max any all argmin argmax cumsum cumprod cummin cummax topk dot abs clamp minimum maximum "
    "floor ceil trunc round sqrt rsqrt exp exp2 log log2 sigmoid tanh erf sin cos isnan isinf broadcast_to "
    "pow log1p expm1 softplus fmin fmax nanmin nanmax reduce associative_scan"
)

TILE = {
    **{name: f"write x.to(fly.{ours})" for name, ours in {**_TYPES, "bool": "bool"}.items()},
    **{name: f"it is a function, fly.{name}(x, ...)" for name in _FUNCTIONS.split()},
    **_OPERATIONS,
    **_each(
        {
            "size numel": "its sizes are in x.shape",
            "item": "a scalar tile serves as a number, and its value is not known until the kernel runs",
            "clone contiguous": "leave it out: a tile is a value, and never changes",
        }
    ),
}


TENSOR = {
    **dict.fromkeys(TILE, "a tensor is memory, so load a tile first, as in x[row, cols]"),
    **_each(
        {
            "size numel": "its sizes are in x.shape",
            "T t permute transpose": "swap the indices, transpose the loaded tile, or pass x.T from the host",
            "data_ptr": "there are no pointers: index it, as in x[row, cols]",
        }
    ),
}

_REDUCTIONS = "sum|prod|min|max|nanmin|nanmax|any|all|argmin|argmax|cumsum|cumprod|cummin|cummax|topk|concatenate|stack"

# By the builtin, and then by what Python's complaint about the call mentions.
_CALLS = {
    _REDUCTIONS: {
        "'dim'": "write axis=",
        "'keep_dims'|'keepdim'": "write keepdims=",
        "'return_indices'": "fly.argmax and fly.argmin give the positions",
        "'reverse'": "write fly.associative_scan(x, axis, combine, reverse=True)",
    },
    "reduce|associative_scan": {"'combine_fn'": "write combine=", "'keep_dims'": "write keepdims="},
    "minimum|maximum": {"'propagate_nan'": "these give NaN if either is, and fly.fmin and fly.fmax skip it"},
    r"rand\w*": {"'n_rounds'": "Philox always has ten rounds"},
    "range": {"'num_stages'": "write stages=", "'loop_unroll_factor'": "fly.static_range unrolls"},
    "Tile.to": {"'bitcast'": "write x.view(dtype)"},
    "Tile.view|Tensor.view": {"positional": "it takes a type, and x.reshape(...) takes a shape"},
    "dot": {
        "'out_dtype'": "the operands decide the result's type: convert it with .to(...)",
        "'(allow_tf32|input_precision)'": 'write precision="tf32"',
    },
    "load": {
        "'(eviction_policy|cache_modifier)'": 'write cache="stream" or cache="l2"',
        "'volatile'": "write fly.atomic_load",
        "'(boundary_check|padding_option)'": "every index is checked, and `other` is what one outside its axis loads",
        "positional": "write x[row, cols], or fly.load(x, (row, cols), mask=..., other=...)",
    },
    "store": {
        "'(eviction_policy|cache_modifier)'": 'write cache="stream" or cache="l2"',
        "positional": "write x[row, cols] = value, or fly.store(x, (row, cols), value, mask=...)",
    },
    r"atomic_\w+": {
        "'sem'": "write order=",
        "positional": "the tensor and its indices come apart, as in fly.atomic_add(x, (row, cols), value, mask=...)",
    },
}


def with_advice(complaint: str) -> str:
    """Adds to the text of Python's own error, if a builtin was used as Triton's or torch's would be."""
    if "'DType' object has no attribute 'element_ty'" in complaint:
        return f"{complaint}: a tensor's dtype is already that of its elements"
    if re.search(r"must be Tensor, not Tile|'Tile' does not support ufuncs|Tile doesn't define __trunc__", complaint):
        return f"{complaint}: a tile takes fly's functions, and not those of torch, NumPy or math"
    for functions, cases in _CALLS.items():
        for mention, advice in cases.items():
            if re.match(rf"TypeError: ({functions})\(\) .*({mention})", complaint):
                return f"{complaint}: {advice}"
    return complaint


def no_attribute(owner: str, name: str, advice: Mapping[str, str]) -> AttributeError:
    message = f"{owner} has no attribute {name!r}"
    # An error that comes with its name gets no guess from Python at a similar spelling.
    return AttributeError(f"{message}: {advice[name]}", name=name) if name in advice else AttributeError(message)
