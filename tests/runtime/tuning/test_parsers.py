"""Whatever the text, each parser gives a value that works, or an error that says what is wrong."""

import contextlib
import csv
import io
import re

import pytest
import torch
from hypothesis import given, settings, strategies as st

import flydsl as fly
from flydsl.layout_notation import parse_layout
from flydsl.runtime.torch_ops.signature import parse_signature
from flydsl.runtime.torch_ops.sizes import describe, evaluate
from flydsl.runtime.tuning import checks, tables

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def one_of(text):
    return st.sampled_from(text.split("|"))


def joined(separator, parts, **sizes):
    return st.lists(parts, **sizes).map(separator.join)


@st.composite
def damaged(draw, texts):
    text = draw(texts)
    start = draw(st.integers(0, len(text)))
    return text[:start] + draw(st.text(max_size=3)) + text[start + draw(st.integers(0, 3)) :]


SIZES = st.recursive(
    one_of("M|M|M|0|1|2|7"),
    lambda inner: st.builds(
        str.format, one_of("{} + {}|{} - {}|{} * {}|{} // {}|({}) * ({})|cdiv({}, {})"), inner, inner
    ),
    max_leaves=5,
)
NAMES = one_of("a|b|c|d|e|f|g|M|mut|cdiv|dtype|int|lambda|None|Tensor|str|self|_|if|True|inf|out|Dict|Ellipsis")
TENSORS = st.builds("{}[{}]".format, one_of("f32|i8|any|x.dtype|a.dtype|f4e2m1|bool"), joined(", ", SIZES, max_size=2))
SCALARS = one_of(
    "int|int = -0|int = 999999999999999999|int? = None|float = 1|float = -1e-99|float = 1.e99|float = 5.|bool = True|"
    "bool? = False|str = ''|str = 'a b.c-d'|str = \"é\"|str = None|int = 1.5|f32[M]? = None"
)
SIGNATURES = st.builds(
    "(x: f32[M], {}) -> ({})".format,
    joined(", ", st.builds("{}: {}".format, NAMES, TENSORS | SCALARS), max_size=2),
    joined(", ", st.builds("{}: {}".format, NAMES, TENSORS), max_size=1),
)


@repeatable
@given(SIZES, st.integers(1, 100))
def test_a_size_means_what_it_does_in_python(text, m):
    def read(text):
        return parse_signature(f"(x: f32[M]) -> (y: f32[{text}])").outputs[0].shape[0]

    assert read(describe(read(text))) == read(text)
    try:
        expected = eval(text, {"M": m, "cdiv": fly.cdiv})
    except ZeroDivisionError:
        with pytest.raises(ValueError, match="divides by zero"):
            evaluate(read(text), {"M": m})
    else:
        assert evaluate(read(text), {"M": m}) == expected


@settings(repeatable, max_examples=150)
@given(SIGNATURES | damaged(SIGNATURES))
def test_a_signature_that_is_accepted_makes_an_op_with_its_defaults(text):
    try:
        signature = parse_signature(text)
    except ValueError as error:
        assert re.search("signature|type|default|size|name|output|tensor", str(error))
        return
    names = [parameter.name for parameter in (*signature.inputs, *signature.outputs)]
    fly.op("tests::parsed", text)(eval(f"lambda {', '.join(names)}: None"))
    for ours, theirs in zip(signature.inputs, torch.ops.tests.parsed.default._schema.arguments, strict=True):
        assert (theirs.default_value if theirs.has_default_value() else ...) == ours.default


@pytest.mark.parametrize("size", ["1 + " * 3000 + "M", "cdiv(" * 3000 + "M" + ", 2)" * 3000], ids=["long", "deep"])
def test_an_endless_size_is_refused(size):
    with pytest.raises(ValueError, match="nested"):
        parse_signature(f"(x: f32[M]) -> (y: f32[{size}])")


def test_only_text_is_read():
    with pytest.raises(TypeError, match="a signature is a string"):
        parse_signature(None)
    with pytest.raises(fly.CompileError, match="a layout is a string"):
        parse_layout((32, 4))


FACTORS = one_of("r1|r2|r3|r8|r999999999|t1|t2|t4|t8|t3|t32|t1@5|t2@1|t2@32|t3@32|t4@8|t2@3|t6@16|t999999999@999999999")
LAYOUTS = joined(", ", joined(" ", FACTORS, min_size=1, max_size=3), min_size=1, max_size=2)


@repeatable
@given(damaged(LAYOUTS) | st.text(max_size=10))
def test_a_layout_that_is_read_is_printed_as_the_same(text):
    try:
        layout = parse_layout(text)
    except fly.CompileError as error:
        assert "cannot read the layout" in str(error)
    else:
        assert parse_layout(str(layout)) == layout


@fly.kernel(threads=96)
def _copy(x, out, layout: fly.Constexpr[str], shape: fly.Constexpr[tuple]):
    where = fly.arange(shape[0] * shape[-1] ** (len(shape) - 1))
    out[where] = fly.with_layout(x[where].reshape(shape), layout).reshape(-1)


@settings(repeatable, max_examples=60)
@given(LAYOUTS)
def test_a_layout_is_refused_or_keeps_the_values(text):
    x = torch.arange(1.0, 26)
    out = torch.zeros(25)
    shape = (2,)
    with contextlib.suppress(fly.CompileError):
        shape = tuple(min(size, 5) for size in parse_layout(text).extents)
    try:
        _copy[1](x, out, text, shape)
    except fly.CompileError as error:
        assert re.search("cannot read the layout|does not suit 96 threads|registers in each", str(error))
    else:
        assert torch.equal(out, x * (x <= torch.Size(shape).numel()))


SHAPE = "dtype=bfloat16 experts=256 inner=768 topk=8 weights=fp8 width=3072"
VARIANTS = "sort=8 gate_up=n128k128s3w8 down=n128k128s4w4 reduction=ordered"
ROW = ["1", "flydsl::fused_moe", "H100", "sm_90", SHAPE, "4", VARIANTS, "79.10", "1080.25", "5.3e-03", "kimi_k3"]
ODD = one_of("|0|-1|1e999|nan|٣|1,000|=|a=b|a=b a=c|\0|\n|'|fp8|" + "9" * 5000)


@settings(repeatable, max_examples=150)
@given(st.data(), st.integers(0, len(ROW) - 1), one_of(",|;|\t"))
def test_a_table_with_an_odd_cell_gives_its_row_or_says_where(tmp_path_factory, data, column, delimiter):
    import flydsl.kernels  # noqa: F401  (it registers the operator)

    words = re.split("([ =])", ROW[column])
    words[data.draw(st.integers(0, len(words) - 1))] = data.draw(ODD | st.text(max_size=4))
    text = io.StringIO()
    path = tmp_path_factory.getbasetemp() / "odd.csv"
    csv.writer(text, delimiter=delimiter).writerows(
        [tables.COLUMNS, [*ROW[:column], "".join(words), *ROW[column + 1 :]]]
    )
    path.write_bytes(text.getvalue().encode())
    rows, problems = checks.check_table(path)
    assert rows or problems
    assert all(str(problem).startswith(f"{path}:2:") for problem in problems)
    for row in rows:
        tables.write_row(path, row)
        assert [(each.identity, each.variants) for each in tables.read_table(path)] == [(row.identity, row.variants)]
