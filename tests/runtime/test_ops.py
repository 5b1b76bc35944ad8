import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import flydsl as fly
from flydsl.cli import main
from flydsl.runtime.torch_ops.signature import parse_signature


@fly.kernel
def gated_kernel(x, bias, calls, out, scale: float):
    row = fly.block_id(0)
    columns = fly.arange(64)
    value = x[row, columns].to(fly.f32) * x[row, columns + out.shape[1]] * scale
    out[row, columns] = (value if bias is None else value + bias[columns]).to(out.dtype)
    fly.atomic_add(calls, 0, 1)


@fly.op(
    "tests::gated",
    "(x: f32|bf16[M, 2 * D], mut calls: i32[1], D: int, bias: f32[D]? = None, scale: float = 1.0)"
    " -> (out: x.dtype[M, D])",
)
def gated(x, calls, D, bias, scale, out):
    """Multiplies the halves of each row."""
    gated_kernel[x.shape[0]](x, bias, calls, out, scale)


def inputs(device, rows=3):
    return torch.randn(rows, 48, device=device), torch.zeros(1, dtype=torch.int32, device=device)


def test_allocates_its_outputs_and_applies_defaults(device):
    x, calls = inputs(device)
    bias = torch.randn(24, device=device)
    assert torch.equal(gated(x, calls, 24), x[:, :24] * x[:, 24:])
    assert torch.equal(torch.ops.tests.gated(x, calls, 24, scale=2.0, bias=bias), x[:, :24] * x[:, 24:] * 2 + bias)
    assert gated(x[:0].bfloat16(), calls, 24).shape == (0, 24)
    assert calls.item() == 6 and calls._version == 3 and gated.__doc__ == "Multiplies the halves of each row."


def test_an_error_of_its_function_is_not_blamed_on_a_numpy_scalar():
    @fly.op("tests::failing", "(x: f32[N], count: int, scale: float) -> ()")
    def failing(x, count, scale):
        raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError, match="out of memory"):
        failing(torch.zeros(4), np.int64(3), np.float32(0.5))


def test_passes_opcheck(device):
    x, calls = inputs(device)
    for arguments in ((x, calls, 24), (x.bfloat16(), calls, 24, torch.randn(24, device=device), 0.5)):
        assert set(torch.library.opcheck(torch.ops.tests.gated.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_compiled_graph_serves_every_token_count(place):
    compiled = torch.compile(lambda x, calls: gated(x + 1, calls, 24, scale=0.5) - 1, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (5, 9, 32):
            x, calls = inputs(place, rows)
            torch.testing.assert_close(compiled(x, calls), (x[:, :24] + 1) * (x[:, 24:] + 1) * 0.5 - 1)
            assert calls.item() == rows


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(3, 48).half()}, TypeError, "x must be torch.float32 or torch.bfloat16, got torch.float16"),
        ({"x": torch.zeros(3, 50)}, ValueError, r"x must have shape \[M, 2 \* D\] with D = 24, M = 3, got \[3, 50\]"),
        ({"x": torch.zeros(48)}, ValueError, r"x must have shape \[M, 2 \* D\].*got \[48\]"),
        ({"bias": torch.zeros(25)}, ValueError, r"bias must have shape \[D\] with D = 24"),
        ({"bias": torch.zeros(24, device="meta")}, ValueError, "bias is on meta, but x is on cpu"),
        ({"x": None}, TypeError, "x must be a torch.Tensor, got NoneType"),
        ({"calls": [0]}, TypeError, "calls must be a torch.Tensor, got list"),
        ({"scale": "2"}, TypeError, "scale must be float, got str"),
        ({"size": 3}, TypeError, "size"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    x, calls = inputs("cpu")
    with pytest.raises(error, match=message):
        gated(**{"x": x, "calls": calls, "D": 24} | change)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(x: f32[M] -> ()", r"cannot read the signature at column 12: expected '\)', ',', '=' or '\?'"),
        ("(Tensor x) -> Tensor", "column 9: expected ':'"),
        ("(x: f32[M]) -> f32[M]", r"(?s)column 16: expected '\('.*A signature looks like"),
        ("(x: f32[*B, N]) -> ()", r"expected '\(', '...', '\]', 'cdiv', a name or a number"),
        ("(x: f32[M, ...]) -> ()", "column 12: expected"),
        ("(x: f32[M])", "stops short: expected '->'"),
        ("(x: f32[M], y: f32[...]?) -> (z: f32[M])", "y has the leading axes"),
        ("(x: float32[M]) -> ()", "x has the type float32"),
        ("(x: f32[M]) -> (y: f32[N])", "y uses the size N"),
        ("(x: f32[2 * M]) -> ()", "x uses the size M"),
        ("(x: f32[M], x: int) -> ()", "used twice"),
        ("(n: int) -> (y: f32[n])", "needs a tensor input"),
        ("(x: f32[M]) -> (y: f16|f32[M])", "tensor of one type"),
        ("(x: f32[M], n: int = 1.5) -> ()", "cannot be the default of n"),
        ("(x: f32[M]) -> (y: z.dtype[M])", "z, which is not a required tensor"),
    ],
)
def test_bad_signatures_are_explained(signature, message):
    with pytest.raises(ValueError, match=message):
        fly.op("tests::bad", signature)


@given(st.lists(st.sampled_from([*"(),:[]?|*=xM2 ", "->", "f32", "int", "mut ", "None", ".dtype", "//"]), max_size=8))
def test_any_text_gives_a_signature_or_a_value_error(pieces):
    try:
        assert parse_signature(f"(a: f32[M], b{''.join(pieces)}) -> ()").inputs[0].name == "a"
    except ValueError as error:
        assert str(error)


@fly.op("tests::sums", "(x: f32[..., N], start: f32[...]? = None) -> (out: f32[...], copy: f32[..., 1, N])")
def sums(x, start, out, copy):
    out.copy_(x.sum(-1) + (0 if start is None else start))
    copy.copy_(x[..., None, :])


@pytest.mark.parametrize("leading", [(), (3,), (2, 0), (2, 3, 4)])
def test_leading_axes_are_any_in_number(leading):
    x = torch.randn(*leading, 5)
    start = torch.randn(leading)
    out, copy = sums(x, start)
    assert torch.equal(out, x.sum(-1) + start) and copy.shape == (*leading, 1, 5)


def test_leading_axes_must_agree_and_may_be_symbolic():
    with pytest.raises(ValueError, match=r"start must have shape \[...\] with ... = \[2, 3\], got \[6\]"):
        sums(torch.ones(2, 3, 5), torch.ones(6))
    with pytest.raises(ValueError, match=r"x must have shape \[..., N\].*got \[\]"):
        sums(torch.ones(()))
    compiled = torch.compile(lambda x: sums(x)[0] + 1, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((2, 3, 5), (4, 6, 7)):
            assert torch.equal(compiled(torch.ones(shape)), torch.full(shape[:2], shape[2] + 1.0))


def test_the_function_must_match_the_signature():
    with pytest.raises(TypeError, match=r"must take exactly \(x, y\)"):
        fly.op("tests::bad", "(x: f32[M]) -> (y: f32[M])")(lambda x: None)


def test_an_op_can_be_defined_again():
    for value in (1.0, 2.0):
        fill = fly.kernel(lambda y, value: fly.store(y, 0, value))
        op = fly.op("tests::again", "(x: any[]) -> (y: f32[1])")(lambda x, y: fill[1](y, value))  # noqa: B023
        assert op(torch.tensor(0)).item() == value


def doubling(name):
    double = fly.kernel(lambda x, out: fly.store(out, fly.arange(8), 2 * x[fly.arange(8)]))
    return double, fly.op(name, "(x: f32[N]) -> (out: f32[N])")(lambda x, out: double[1](x, out))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)])
def test_a_backward_pass_raises_at_an_op_with_no_formula(wrap):
    double, twice = doubling("tests::twice")
    into = fly.op("tests::into", "(x: f32[N], mut out: f32[N]) -> ()")(lambda x, out: double[1](x, out))

    def written(x):
        into(x, out := torch.empty(8))
        return out + x

    x = torch.ones(8, requires_grad=True)
    for function, name in ((lambda x: twice(x) + x, "twice"), (written, "into")):
        result = wrap(function)(x)
        assert result.tolist() == [3] * 8
        with pytest.raises(NotImplementedError, match=f"tests::{name} has no gradient"):
            result.sum().backward()
    with torch.no_grad():
        assert not twice(x).requires_grad
    with pytest.raises(TypeError, match="writes to an input"):
        into.register_autograd(None)


def test_an_op_takes_a_formula_for_its_gradient():
    x = torch.ones(8, requires_grad=True)
    for _ in range(2):
        _, twice = doubling("tests::with_formula")
        twice.register_autograd(lambda ctx, gradient: gradient)
        twice.register_autograd(lambda ctx, gradient, twice=twice: twice(gradient))
        assert torch.autograd.grad((twice(x) + x).sum(), x)[0].tolist() == [3] * 8


@fly.op("tests::copied", "(x: f32[..., N]) -> (out: f32[..., N])")
def copied(x, out):
    fly.kernel(lambda x, out: fly.store(out, (0, 0), x[0, 0]))[1](x, out)


def test_a_command_gives_leading_axes_as_one(capsys):
    assert main(["inspect", "tests::copied N=8", "--tokens", "3"]) == 0
    assert "stores 4 bytes of out" in capsys.readouterr().out
