"""The shapes that `flydsl tune` is asked for: by a model's tag, in a file, or on the command line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from flydsl.runtime.tuning.checks import operator_named
from flydsl.runtime.tuning.dispatch import OPERATORS, Tuned
from flydsl.runtime.tuning.sheets import Sheet, read_sheet, token_cell
from flydsl.runtime.tuning.spelling import Shape, meaning, read_pairs, shape_of, whole_number

T = TypeVar("T")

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
    shape = operator.fields.shape(read_pairs(text))
    operator.fields.check_names(operator.name, shape)
    return shape


def model_jobs(tag: str) -> list[Job]:
    models = [(operator, name) for operator in OPERATORS.values() for name in operator.models]
    shapes = [
        (operator, each) for operator, name in models if name.lower() == tag.lower() for each in operator.models[name]
    ]
    if not shapes:
        raise ValueError(f"there is no model {tag!r}: there are {', '.join(sorted({name for _, name in models}))}")
    return [Job(op, shape_of(fields), n, tag.lower()) for op, (fields, counts) in shapes for n in counts]


def file_jobs(path: Path) -> tuple[list[Job], Counter[str]]:
    """Also how many rows describe something that no operator does, by the reason."""
    sheet = read_sheet(path, _OWN_COLUMNS, _AITER_COLUMNS)
    jobs: list[Job] = []
    skipped: Counter[str] = Counter()
    for line in sheet.body():
        if "shape" in sheet.header:
            jobs += _own_jobs(sheet, line)
        elif isinstance(job := _from_aiter(sheet, line), Job):
            jobs.append(job)
        else:
            skipped[job] += 1
    return jobs, skipped


def _read_cell(sheet: Sheet, line: int, column: str, read: Callable[[str], T]) -> T:
    try:
        return read(sheet.cells(sheet.records[line]).get(column, ""))
    except ValueError as error:
        raise ValueError(sheet.problem(line, column, str(error))) from None


def _own_jobs(sheet: Sheet, line: int) -> list[Job]:
    operator = _read_cell(sheet, line, "operator", operator_named)
    shape = _read_cell(sheet, line, "shape", lambda text: parse_shape(operator, text))
    ranges = _read_cell(sheet, line, "tokens", token_cell)
    tag = _read_cell(sheet, line, "tag", lambda text: text.removeprefix("'"))
    return [Job(operator, shape, tokens, tag) for counts in ranges for tokens in counts]


def _from_aiter(sheet: Sheet, line: int) -> Job | str:
    """The row's job, or why it has none."""
    cells = sheet.cells(sheet.records[line])
    if not any(character.isdigit() for column in _AITER_SIZES for character in cells.get(column, "")):
        return "no sizes are given"
    sizes = {}
    for column, name in _AITER_SIZES.items():
        size = meaning(cells.get(column, "").replace(",", "."))
        if isinstance(size, int) and size < 1:
            return f"fused_moe has no shape with {column}={size}"
        sizes[name] = _read_cell(sheet, line, column, whole_number)
    dtype, weights, kind = (cells.get(name, "").lower().rpartition(".")[2] for name in _AITER_COLUMNS[-3:])
    form, multiple = _AITER_FORMATS.get((weights, kind), (None, 1))
    if form is None or dtype not in ("bfloat16", "float16")[: 1 if form == "bf16" else 2]:
        return f"fused_moe has no format for {dtype} tokens with {weights} weights and quantisation '{kind}'"
    if meaning(cells.get("use_g1u1", 1)) in (0, "false"):
        return "fused_moe has only gated experts"
    if sizes["width"] % multiple or sizes["inner"] % multiple:
        return f"the widths of {form} experts are multiples of {multiple}"
    tokens = sizes.pop("tokens")
    shape = shape_of({**sizes, "weights": form, "dtype": dtype})
    return Job(operator_named("fused_moe"), shape, tokens, cells.get("_tag", ""))
