import math
import re

import pytest
import torch
from harness import check, huge, poisoned, to_device

import flydsl as fly
from flydsl import dtypes


@fly.kernel
def copy(x, out, R: fly.Constexpr[int], C: fly.Constexpr[int]):
    rows, columns = fly.block_id(0) * R + fly.arange(R)[:, None], fly.block_id(1) * C + fly.arange(C)
    out[rows, columns] = x[rows, columns]


@pytest.mark.parametrize("dtype", [each for each in dtypes.ALL if each not in (fly.bool, fly.i4, fly.u4)], ids=str)
def test_every_type_is_copied_bit_for_bit(device, dtype):
    raw = torch.randint(0, 256, (5, 208), dtype=torch.uint8)
    x = to_device(raw, device).view(getattr(torch, dtype.torch_name))
    out = poisoned(x.shape, x.dtype, device)
    copy[2, 7](x, out, 4, 64)
    assert torch.equal(out.view(torch.uint8).cpu(), raw)


VIEWS = {
    "contiguous": lambda x: x,
    "odd size": lambda x: x[:37, :61],
    "odd offset": lambda x: x[1:, 3:],
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, ::3],
    "empty": lambda x: x[:0],
}


@pytest.mark.sampled
@pytest.mark.parametrize("source", [*VIEWS, "expanded"])
@pytest.mark.parametrize("destination", ["contiguous", "odd offset", "transposed"])
def test_any_strides_and_no_byte_outside(device, source, destination):
    x = torch.randn(80, 80).half().to(device)
    x = VIEWS[source](x) if source in VIEWS else x[:1].expand(50, 80)
    whole = torch.full((90, 96), -7.0, dtype=torch.float16, device=device)
    expected = whole.clone()
    VIEWS[destination](expected)[: x.shape[0], : x.shape[1]] = x
    copy[3, 2](x, VIEWS[destination](whole)[: x.shape[0], : x.shape[1]], 32, 64)
    assert torch.equal(whole, expected)


def test_an_index_outside_its_axis_loads_zero_and_stores_nothing(device):
    @fly.kernel
    def gather_and_scatter(x, picks, gathered, scattered):
        i, columns = fly.arange(6)[:, None], fly.arange(-2, 10)
        gathered[i, columns + 2] = fly.load(x, (picks[i], columns), mask=columns != 4, other=-1.0) + x[picks[i], 0]
        scattered[picks[i], columns] = x[i, columns]

    x, picks = torch.randn(6, 8).to(device), torch.tensor([3, -1, 6, 2**40, 0, -(2**62)], device=device)
    gathered, scattered = poisoned((6, 12), torch.float32, device), torch.ones(6, 8, device=device)
    gather_and_scatter[1](x, picks, gathered, scattered)
    expected = torch.full((6, 12), -1.0, device=device)
    for row, pick in ((0, 3), (4, 0)):
        expected[row, 2:10], expected[row, 6] = x[pick], -1
        expected[row] += x[pick, 0]
    assert torch.equal(gathered, expected)
    assert torch.equal(scattered, torch.ones_like(x).index_copy(0, picks[[0, 4]], x[[0, 4]]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint32, torch.uint64])
def test_indices_of_every_width_and_sign(device, dtype):
    @fly.kernel
    def gather(x, picks, out):
        out[fly.arange(4)] = x[picks[fly.arange(4)]]

    x, out = torch.randn(200).to(device), poisoned(4, torch.float32, device)
    gather[1](x, torch.tensor([150, 0, -1, 200]).to(dtype).to(device), out)
    assert out.tolist() == [x[150], x[0], 0, 0]


def test_duplicate_indices_keep_one_of_the_values(device):
    @fly.kernel
    def collide(out):
        out[fly.arange(1009) % 3] = fly.arange(1009)

    out = poisoned(3, torch.int32, device)
    collide[1](out)
    assert (out % 3).tolist() == [0, 1, 2] and out.min() >= 0 and out.max() < 1009


@pytest.mark.parametrize("hint", ["stream", "l2"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_cache_hints_change_no_result(device, hint, dtype):
    @fly.kernel
    def hinted(x, out):
        i = fly.arange(4096)
        out[i] = fly.load(x, i, cache=hint)

    for size in (1009, 2048):
        x, out = torch.randint(1, 99, (size,)).to(dtype).to(device), poisoned(4096, dtype, device)
        hinted[1](x, out)
        assert torch.equal(out, torch.nn.functional.pad(x, (0, 4096 - size)))


@pytest.mark.parametrize("experts", [2100, 4200], ids=["over 2^31 elements", "over 4 GiB"])
def test_the_last_expert_of_a_huge_tensor(device, experts):
    @fly.kernel
    def move_expert(weights, ids, out):
        columns, expert = fly.arange(1024), ids[0]
        viewed = weights.as_strided((experts, 1024, 1024), (1 << 20, 1024, 1))
        out[0, columns], out[1, columns] = weights[expert, 1023, columns], viewed[expert, 1023, columns]
        weights[expert, 1022, columns] = weights[expert, 1023, columns]

    weights = huge(experts << 20, device).view(experts, 1024, 1024)
    weights[-1, -1] = row = torch.randint(1, 256, (1024,), dtype=torch.uint8, device=device)
    out = poisoned((2, 1024), torch.uint8, device)
    move_expert[1](weights, torch.tensor([experts - 1], dtype=torch.int32, device=device), out)
    assert torch.equal(out, row.expand(2, -1)) and torch.equal(weights[-1, -2], row)


def test_views_with_nested_and_run_time_strides(device):
    @fly.kernel
    def through_views(x, tiled, words, tail):
        rows, columns = fly.arange(32)[:, None], fly.arange(48)
        tiled.as_strided(((2, 16), (3, 16)), ((768, 16), (256, 1)))[rows, columns] = x[rows, columns]
        words[rows, fly.arange(12)] = x.view(fly.i32)[rows, fly.arange(13)][:, :12]
        tail[rows, fly.arange(16)] = x.as_strided((x.shape[0], 16), (x.stride(0), 1), offset=40)[rows, fly.arange(16)]

    x = torch.randint(0, 256, (32, 48), dtype=torch.uint8, device=device)
    outs = (
        poisoned((32, 48), torch.uint8, device),
        poisoned((32, 12), torch.int32, device),
        poisoned((32, 16), torch.uint8, device),
    )
    through_views[1](x, *outs)
    assert torch.equal(outs[0].flatten(), x.view(2, 16, 3, 16).transpose(1, 2).flatten())
    assert torch.equal(outs[1], x.view(torch.int32))
    assert torch.equal(outs[2], torch.nn.functional.pad(x.flatten(), (0, 48))[40:-8].view(32, 48)[:, :16])


def test_the_later_write_to_shared_memory_wins(device):
    def overwrite(x):
        buffer = fly.shared((8, 100), fly.f32)
        buffer[...] = x
        buffer[2:5, 10:90:2] = -1.0
        buffer[fly.arange(8)[:, None], 99 - fly.arange(3)] = buffer[:, :3]
        return buffer[...]

    x = torch.randn(8, 100)
    expected = x.clone()
    expected[2:5, 10:90:2], expected[:, 97:] = -1, x[:, :3].flip(1)
    check(overwrite, x, expected=expected, device=device)


def test_a_blocks_accesses_to_one_tensor_keep_program_order(device):
    @fly.kernel(threads=256)
    def rotate(x, same, turns: int):
        i = fly.arange(1009)
        for _ in range(turns):
            same[(i + 300) % 1009] = x[i] + 1

    x = torch.arange(1009, device=device)
    rotate[1](x, x, 5)
    assert torch.equal(x.cpu(), torch.arange(1009).roll(1500) + 5)


def test_shared_memory_is_reused_safely(device):
    @fly.func
    def transposes(x):
        for _ in range(3):
            for _ in fly.static_range(6):
                staged = fly.shared((96, 96), fly.f32)
                staged[...] = x + 1
                x = staged[fly.arange(96), fly.arange(96)[:, None]]
        return x

    x = torch.randint(0, 99, (96, 96)).float()
    check(transposes, x, expected=x + 18, device=device, threads=512)


ATOMICS = {
    "add": lambda values: values.sum(),
    "min": lambda values: values.min(),
    "max": lambda values: values.max(),
    "and": lambda values: sum(bool((values >> bit & 1).all()) << bit for bit in range(4)),
    "or": lambda values: sum(bool((values >> bit & 1).any()) << bit for bit in range(4)),
    "xor": lambda values: sum(int((values >> bit & 1).sum()) % 2 << bit for bit in range(4)),
}


@fly.kernel
def scatter_update(bins, values, out, kind: fly.Constexpr[str], N: fly.Constexpr[int]):
    i = fly.block_id(0) * N + fly.arange(N)
    getattr(fly, f"atomic_{kind}")(out, bins[i], values[i], mask=i < bins.shape[0])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, dtype) for kind in ATOMICS for dtype in (torch.int32, torch.uint64)),
        *((kind, dtype) for kind in ("add", "min", "max") for dtype in (torch.float32, torch.int64, torch.uint32)),
        *(("add", dtype) for dtype in (torch.float16, torch.bfloat16)),
    ],
    ids=str,
)
def test_atomics_apply_each_element_once(any_device, kind, dtype):
    signed = dtype.is_signed and kind in ("add", "min", "max")
    bins, values = torch.randint(-1, 41, (100,)), torch.randint(-8 if signed else 0, 16, (100,))
    out = torch.full((40,), 5).to(dtype).to(any_device)
    scatter_update[15](bins.to(any_device), values.to(dtype).to(any_device), out, kind, 7)  # 7 on 128 threads: replicas
    expected = [int(ATOMICS[kind](torch.cat([values[bins == bin], torch.tensor([5])]))) for bin in range(40)]
    assert out.cpu().tolist() == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_atomic_sums_of_neighbouring_halves(any_device, dtype):
    @fly.kernel
    def accumulate(x, out):
        fly.atomic_add(out, fly.arange(1024), x[fly.block_id(0), fly.arange(1024)])

    x, out = torch.randint(-9, 9, (6, 1024)).to(dtype).to(any_device), torch.ones(1024, dtype=dtype, device=any_device)
    accumulate[6](x, out)
    assert torch.equal(out, x.sum(0) + 1)


def test_atomics_return_what_they_found(device):
    @fly.kernel
    def tickets(counter, owner, slot, out):
        ticket = fly.atomic_add(counter, 0, 1, order="acq_rel")
        inner = fly.shared(1, fly.i32)
        inner[0] = 0
        out[ticket, fly.atomic_add(inner, fly.zeros(5, fly.i32), 1, scope="block")] = ticket
        won = fly.atomic_cas(owner, 0, -1, ticket) == -1
        fly.atomic_add(counter, 1, 1, mask=won, scope="system")
        fly.atomic_add(counter, 2, fly.atomic_exchange(slot, 0, ticket + 1))

    counter, owner, slot = (torch.full((n,), v, dtype=torch.int32, device=device) for n, v in ((3, 0), (1, -1), (1, 0)))
    out = poisoned((20, 5), torch.int32, device)
    tickets[20](counter, owner, slot, out)
    assert out.tolist() == [[ticket] * 5 for ticket in range(20)]
    assert counter.tolist() == [20, 1, sum(range(21)) - slot.item()] and 0 <= owner.item() < 20


def test_the_last_block_sees_what_the_others_released(device):
    @fly.kernel
    def total(x, partial, arrived, out):
        partial[fly.block_id(0)] = fly.sum(x[fly.block_id(0), fly.arange(300)])
        if fly.atomic_add(arrived, 0, 1, order="acq_rel") == fly.num_blocks(0) - 1:
            out[0] = fly.sum(partial[fly.arange(512)])

    x = torch.randint(0, 9, (500, 300), device=device).float()
    out, arrived = torch.full((1,), math.nan, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    total[500](x, poisoned(500, torch.float32, device), arrived, out)
    assert out.item() == x.sum().item()


@pytest.mark.parametrize("stride", [1, "at run time"])
def test_accesses_to_a_view_that_overlaps_itself_keep_their_order(device, stride):
    @fly.kernel
    def shift(x, out, one):
        windows = x.as_strided((64, 128), (1 if stride == 1 else one, 1))
        i = fly.arange(128)
        windows[0, i] = i.to(fly.f32)
        out[i] = windows[33, i]

    out = poisoned((128,), torch.float32, device)
    shift[1](torch.zeros(256, device=device), out, 1)
    assert out.tolist() == [*range(33, 128), *[0] * 33]


@fly.kernel
def hinted_copy(x, out, cache: fly.Constexpr[str], check: fly.Constexpr[bool]):
    i = fly.arange(1024)
    through = fly.shared(1024, x.dtype)
    fly.store(through, i, x[i], cache=cache)
    fly.store(out, i, through[1023 - i], cache=cache, check=check)


@pytest.mark.parametrize("cache", ["stream", "l2"])
@pytest.mark.parametrize(("size", "dtype"), [(1024, torch.float32), (1001, torch.int8)])
def test_a_stores_hint_changes_no_result(device, cache, size, dtype):
    x = torch.randint(-99, 99, (1024,)).to(dtype)
    out = poisoned(size, dtype, device)
    hinted_copy[1](x.to(device), out, cache, check=size < 1024)
    assert torch.equal(out.cpu(), x.flip(0)[:size])


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    ("target", "cache", "store"),
    [
        ("sm_70", "stream", r"st\.global\.cs\.v4"),
        ("sm_90", "l2", r"st\.global\.cg\.v4"),
        ("gfx942", "stream", r"global_store_dwordx4 .* nt"),
        ("gfx950", "stream", r"global_store_dwordx4 .* nt"),
    ],
)
def test_a_stores_hint_reaches_the_instruction(target, cache, store, check):
    def assembly(cache):
        return fly.compile(hinted_copy, torch.empty(1024), torch.empty(1024), cache, check, target=target).asm

    assert re.search(store, assembly(cache))
    assert not re.search(store, assembly("default"))


def test_a_prefetch_stays_within_its_row_and_changes_nothing(device):
    @fly.kernel
    def hinted(x, strided, out):
        row = fly.block_id(0) - 1
        fly.prefetch(x, (row, 37 * row), 1 << 40)
        fly.prefetch(x, (row, 0), -5)
        fly.prefetch(strided, (row, 0), 50)
        out[row] = x[row, 3]

    x = torch.randn(4, 100, device=device)
    out = poisoned(4, torch.float32, device)
    hinted[6](x, x[:, ::2], out)
    assert torch.equal(out, x[:, 3])
    compiled = fly.compile(hinted, x, x[:, ::2], out, target="sm_90")
    assert compiled.asm.count("cp.async.bulk.prefetch.L2") == 1


def test_a_prefetch_takes_scalars():
    @fly.kernel
    def hinted(x):
        fly.prefetch(x, fly.arange(4), 4)

    with pytest.raises(fly.CompileError, match="a scalar index for each"):
        fly.compile(hinted, torch.empty(16))
