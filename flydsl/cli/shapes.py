"""The shapes that `flydsl tune` is asked for: by a model's tag, in a file, or on the command line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from flydsl.cli.options import spelled_as
from flydsl.runtime.tuning.checks import check_fields, field_hints, operator_named
from flydsl.runtime.tuning.dispatch import OPERATORS, Tuned
from flydsl.runtime.tuning.sheets import read_sheet, whole_number
from flydsl.runtime.tuning.variants import Shape, read_pairs, shape_of

_OWN_COLUMNS = ("operator", "shape", "tokens")
_AITER_SIZES = {"token": "tokens", "model_dim": "width", "inter_dim": "inner", "expert": "experts", "topk": "topk"}
_AITER_COLUMNS = (*_AITER_SIZES, "dtype", "q_dtype_w", "q_type")
# From aiter's type of the weights and kind of quantisation to the format, and what its widths are multiples of.
_AITER_FORMATS = {
    ("float4_e2m1fn_x2", "per_1x32"): ("mxfp4", 32),
    **{(f"float8_e4m3{kind}", f"per_{rows}x128"): ("fp8", 128) for kind in ("fn", "fnuz") for rows in (1, 128)},
    ("bfloat16", "no"): ("bf16", 32),
}


class Job(NamedTuple):
    operator: Tuned
    shape: Shape
    tokens: int
    tag: str


def parse_shape(operator: Tuned, text: str) -> Shape:
    hints = field_hints(operator)
    shape = shape_of({name: spelled_as(hints.get(name), value) for name, value in read_pairs(text).items()})
    check_fields(operator, shape)
    return shape


def model_jobs(tag: str) -> list[Job]:
    models = [(operator, name) for operator in OPERATORS.values() for name in operator.models]
    shapes = [(operator, each) for operator, name in models if name == tag.lower() for each in operator.models[name]]
    if not shapes:
        raise ValueError(f"there is no model {tag!r}: there are {', '.join(sorted({name for _, name in models}))}")
    return [Job(op, shape_of(fields), n, tag.lower()) for op, (fields, counts) in shapes for n in counts]


def file_jobs(path: Path) -> tuple[list[Job], Counter[str]]:
    """Also how many rows describe something that no operator does, by the reason."""
    sheet = read_sheet(path, _OWN_COLUMNS, _AITER_COLUMNS)
    skipped: Counter[str] = Counter()

    def jobs() -> Iterator[Job]:
        for line, record in sheet.body().items():
            cells, column = sheet.cells(record), "operator"
            try:
                if "shape" in sheet.header:
                    operator, column = operator_named(cells.get(column, "").lower()), "shape"
                    shape, column = parse_shape(operator, cells.get(column, "")), "tokens"
                    yield Job(
                        operator, shape, whole_number(cells.get(column, "")), cells.get("tag", "").removeprefix("'")
                    )
                    continue
                sizes = {}
                for column, name in _AITER_SIZES.items():
                    sizes[name] = whole_number(cells.get(column, ""))
            except ValueError as error:
                raise ValueError(sheet.problem(line, column, str(error))) from None
            if isinstance(job := _from_aiter(sizes, cells), Job):
                yield job
            else:
                skipped[job] += 1

    return list(jobs()), skipped


def _from_aiter(sizes: dict[str, int], cells: dict[str, str]) -> Job | str:
    dtype, weights, kind = (cells.get(name, "").lower().rpartition(".")[2] for name in _AITER_COLUMNS[-3:])
    form, multiple = _AITER_FORMATS.get((weights, kind), (None, 1))
    if form is None or dtype not in ("bfloat16", "float16")[: 1 if form == "bf16" else 2]:
        return f"fused_moe has no format for {dtype} tokens with {weights} weights and quantisation '{kind}'"
    if cells.get("use_g1u1", "1").lower() in ("0", "false"):
        return "fused_moe has only gated experts"
    if sizes["width"] % multiple or sizes["inner"] % multiple:
        return f"the widths of {form} experts are multiples of {multiple}"
    tokens = sizes.pop("tokens")
    shape = shape_of({**sizes, "weights": form, "dtype": dtype})
    return Job(operator_named("fused_moe"), shape, tokens, cells.get("_tag", ""))
