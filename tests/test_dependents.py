"""Handing results to the next kernel while this one still runs."""

import pytest
import torch
from harness import poisoned

import flydsl as fly


@fly.kernel(dependent_launch=True)
def produce(x, middle, rounds: int):
    cols = fly.block_id(0) * 300 + fly.arange(300)
    fly.reserve(middle, cols)
    fly.release_dependents()
    value = x[cols]
    for _ in range(rounds * fly.block_id(0)):  # later blocks are slower
        value = fly.load(x, cols, cache="l2") ^ value ^ value
    middle[cols] = value


@fly.kernel(dependent_launch=True)
def consume(middle, out):
    cols = fly.block_id(0) * 500 + fly.arange(500)
    out[cols] = fly.load(middle, cols, poll=True)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_polled_values_arrive_even_if_they_look_reserved(device, dtype):
    middle = poisoned(1100, dtype, device)
    for rounds in (0, 400) if device.type == "cuda" else (1,):
        x, out = torch.randint(-1000, 1000, (1100,), dtype=dtype, device=device), poisoned(1100, dtype, device)
        x[:500:97] = -1
        produce[4](x, middle, rounds)
        consume[3](middle, out)
        assert torch.equal(out, x)


def test_reserving_is_published_before_the_release_and_polling_precedes_the_wait():
    x, middle = torch.empty(2, 1200, dtype=torch.int32)
    first, second = fly.compile(produce, x, middle, 1).asm, fly.compile(consume, middle, x).asm
    assert first.index("st.global") < first.index("fence.acq_rel.gpu") < first.index("launch_dependents")
    assert "vote.sync" in second and "ld.global.cg" in second and second.count("griddepcontrol.wait") == 2
    assert "vote" not in fly.compile(consume.options(dependent_launch=False), middle, x).asm
    with pytest.raises(fly.CompileError, match="16 bits or more"):
        fly.compile(consume, middle.char(), x.char())
