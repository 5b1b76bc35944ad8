"""The shapes that `flydsl tune` is asked for: by a model's tag, in a file, or on the command line."""

from __future__ import annotations

import itertools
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
_AITER_TYPES = "dtype", "q_dtype_w", "q_type"
_AITER_COLUMNS = (*_AITER_SIZES, *_AITER_TYPES)


class _Format(NamedTuple):
    """Of the experts' weights."""

    name: str
    multiple: int  # of which its widths must be
    token_types: tuple[str, ...] = ("bfloat16", "float16")


_FP8 = _Format("fp8", 1)
# By aiter's type of the weights, and its kind of quantisation.
_AITER_FORMATS = {
    ("float4_e2m1fn_x2", "per_1x32"): _Format("mxfp4", 32),
    ("float8_e4m3fn", "per_1x128"): _FP8,
    ("float8_e4m3fn", "per_128x128"): _FP8,
    ("float8_e4m3fnuz", "per_1x128"): _FP8,
    ("float8_e4m3fnuz", "per_128x128"): _FP8,
    ("bfloat16", "no"): _Format("bf16", 1, token_types=("bfloat16",)),
}


class _Unsupported(Exception):
    """A row of aiter's describes something that no operator does."""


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
    jobs = []
    for operator in OPERATORS.values():
        models = [shapes for name, shapes in operator.models.items() if name.lower() == tag.lower()]
        for fields, counts in itertools.chain(*models):
            jobs += [Job(operator, shape_of(fields), tokens, tag.lower()) for tokens in counts]
    if not jobs:
        names = {name for operator in OPERATORS.values() for name in operator.models}
        raise ValueError(f"there is no model {tag!r}: there are {', '.join(sorted(names))}")
    return jobs


def file_jobs(path: Path) -> tuple[list[Job], Counter[str]]:
    """Also how many rows describe something that no operator does, by the reason."""
    sheet = read_sheet(path, _OWN_COLUMNS, _AITER_COLUMNS)
    jobs: list[Job] = []
    skipped: Counter[str] = Counter()
    for line in sheet.body():
        if "shape" in sheet.header:
            jobs += _own_jobs(sheet, line)
            continue
        try:
            jobs.append(_from_aiter(sheet, line))
        except _Unsupported as reason:
            skipped[str(reason)] += 1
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


def _from_aiter(sheet: Sheet, line: int) -> Job:
    cells = sheet.cells(sheet.records[line])
    sizes = _aiter_sizes(sheet, line)
    # They are spelled as in torch.bfloat16 and QuantType.per_1x32.
    dtype, weights, kind = (cells.get(name, "").lower().rpartition(".")[2] for name in _AITER_TYPES)
    form = _AITER_FORMATS.get((weights, kind))
    if form is None or dtype not in form.token_types:
        described = f"{dtype} tokens with {weights} weights and quantisation '{kind}'"
        raise _Unsupported(f"fused_moe has no format for {described}")
    if meaning(cells.get("use_g1u1", 1)) in (0, "false"):
        sizes["parts"] = 1
    if sizes["width"] % form.multiple or sizes["inner"] % form.multiple:
        raise _Unsupported(f"the widths of {form.name} experts are multiples of {form.multiple}")
    tokens = sizes.pop("tokens")
    shape = shape_of({**sizes, "weights": form.name, "dtype": dtype})
    return Job(operator_named("fused_moe"), shape, tokens, cells.get("_tag", ""))


def _aiter_sizes(sheet: Sheet, line: int) -> dict[str, int]:
    """By our names for them."""
    cells = sheet.cells(sheet.records[line])
    texts = {column: cells.get(column, "") for column in _AITER_SIZES}
    if not any(character.isdigit() for character in "".join(texts.values())):
        raise _Unsupported("no sizes are given")
    sizes = {}
    for column, name in _AITER_SIZES.items():
        size = meaning(texts[column].replace(",", "."))
        if isinstance(size, int) and size < 1:
            raise _Unsupported(f"fused_moe has no shape with {column}={size}")
        sizes[name] = _read_cell(sheet, line, column, whole_number)
    return sizes
