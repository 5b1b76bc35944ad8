"""`fly.print`, `fly.static_assert`, and `assert` on run-time values."""

import inspect

import pytest
import torch

import flydsl as fly


@fly.kernel
def show(x: fly.Tensor, n: int):
    rows, cols = fly.block_id(0) * 2 + fly.arange(2), fly.arange(3)
    tile = x[rows[:, None], cols]
    fly.print("n is", n, "and the sums are", fly.sum(tile, axis=1), tile.shape)
    if fly.block_id(0) == 1:
        fly.print(tile.to(fly.i8) - 7, tile > 7)


def test_print_shows_scalars_tiles_and_text_block_by_block(device, capsys):
    x = torch.arange(12.0, device=device).reshape(4, 3).bfloat16()
    for _ in range(2):
        show[2](x, -(2**40))
        assert capsys.readouterr().out.splitlines() == [
            "block (0, 0, 0): n is -1099511627776 and the sums are [ 3. 12.] (2, 3)",
            "block (1, 0, 0): n is -1099511627776 and the sums are [21. 30.] (2, 3)",
            "block (1, 0, 0):",
            "[[-1  0  1]",
            " [ 2  3  4]]",
            "[[False False  True]",
            " [ True  True  True]]",
        ]


@fly.kernel
def gather(x: fly.Tensor, ids: fly.Tensor, out: fly.Tensor):
    cols = fly.block_id(0) * 4 + fly.arange(4)
    assert ids[cols] < x.shape[0], ("ids are", ids[cols])
    out[cols] = x[ids[cols]]


def test_a_failed_assertion_names_its_line_and_block_and_leaves_the_device_usable(device):
    x, out = torch.randn(5, device=device), torch.full((8,), torch.nan, device=device)
    ids = torch.tensor([0, 1, 2, 3, 4, 5, 0, 1], device=device)
    with pytest.raises(fly.KernelError, match=r"failed in block \(1, 0, 0\): ids are \[4 5 0 1\]") as caught:
        gather[2](x, ids, out)
    assert caught.value.location.line == inspect.getsourcelines(gather.__wrapped__)[1] + 3
    gather[2](x, ids % 5, out)
    assert torch.equal(out, x[ids % 5])


def test_an_assertion_is_reported_when_the_log_is_full(device, capsys, monkeypatch):
    @fly.kernel
    def chatty(x: fly.Tensor):
        for step in range(x.shape[0]):
            fly.print(step)
        assert x[0] > 0

    monkeypatch.setattr("flydsl.runtime.launch.messages._CAPACITY", 14)
    with pytest.raises(fly.KernelError, match="an assertion failed"):
        chatty[1](torch.zeros(9, device=device))
    printed = capsys.readouterr().out.splitlines()
    assert printed[:2] == ["block (0, 0, 0): 0", "block (0, 0, 0): 1"] and "left out" in printed[2]


def test_mistakes_with_messages_say_what_to_write():
    @fly.kernel
    def kernel(x: fly.Tensor, case: fly.Constexpr[int]):
        fly.static_assert(case > 0, f"case is {case}")
        if case == 1:
            fly.static_assert(x[0] > 0)
        fly.print(f"{x[0]}")

    for case, message in enumerate(["assertion failed: case is 0", "check it with `assert`", "argument of its own"]):
        with pytest.raises(fly.CompileError, match=message):
            kernel[1](torch.zeros(1), case)


@pytest.mark.gpu
def test_a_kernel_that_prints_refuses_capture():
    x = torch.zeros(4, 3, device="cuda")
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        show[1](x, 0)
