"""Blocks that work together: atomic loads and stores, cooperative kernels and their barrier."""

import linecache
import re

import pytest
import torch
from harness import poisoned

import flydsl as fly

PATIENCE = 1 << 22  # tries, after which a wait gives up, so that no test can hang a GPU


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint64, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("scope", "orders"), [("device", "relaxed relaxed"), ("system", "acquire release")])
def test_atomic_loads_and_stores_move_every_bit_under_a_mask(device, dtype, scope, orders):
    load_order, store_order = orders.split()

    @fly.kernel
    def reverse(x, out):
        i = fly.arange(300)
        found = fly.atomic_load(x, i, mask=i % 3 != 0, order=load_order, scope=scope)
        assert fly.atomic_store(out, 299 - i, found, mask=i % 5 != 0, order=store_order, scope=scope) is None

    raw = {4: torch.int32, 8: torch.int64}[dtype.itemsize]
    bits = torch.randint(256, (290 * dtype.itemsize,), dtype=torch.uint8).view(raw)
    out = poisoned(300, raw, device)
    i = torch.arange(300)
    loaded = torch.where(i % 3 != 0, torch.nn.functional.pad(bits, (0, 10)), 0)
    expected = torch.where(i % 5 != 0, loaded, out.cpu()).flip(0)
    reverse[1](bits.to(device).view(dtype), out.view(dtype))
    assert torch.equal(out.cpu(), expected)


def test_atomic_loads_and_stores_keep_program_order_in_shared_memory(device):
    @fly.kernel
    def shuffle(x, out):
        i = fly.arange(200)
        buffer = fly.shared(200, fly.i64)
        fly.atomic_store(buffer, i, x[i], scope="block")
        first = fly.atomic_load(buffer, 199 - i, scope="block")
        buffer[i] = first * 2
        fly.atomic_load(buffer, 0)
        out[i] = first + fly.atomic_load(buffer, (i + 7) % 200)

    x = torch.randint(1 << 40, (200,))
    shuffle[1](x.to(device), out := poisoned(200, torch.int64, device))
    assert torch.equal(out.cpu(), x.flip(0) + 2 * x.flip(0).roll(-7))


def test_a_tensor_that_is_only_loaded_atomically_is_not_written(device):
    @fly.kernel
    def copy(x, out):
        out[0:4] = fly.atomic_load(x, fly.arange(4))

    copy[1](torch.full((1,), 3.0, device=device).expand(4), out := poisoned(4, torch.float32, device))
    assert out.tolist() == [3] * 4


def test_each_block_hands_a_tile_to_the_one_before(device):
    @fly.kernel(cooperative=True)
    def suffix_sums(ready, x, out):
        block = fly.block_id(0)
        i = fly.arange(500)
        for _ in range(PATIENCE):
            if block + 1 == fly.num_blocks(0) or fly.atomic_load(ready, block + 1, order="acquire") != 0:
                break
        out[block, i] = x[block, i] + out[block + 1, i]
        fly.atomic_store(ready, block, 1, order="release")

    x = torch.randint(1000, (40, 500))
    out = poisoned(x.shape, x.dtype, device)
    suffix_sums[40](torch.zeros(40, dtype=torch.int32, device=device), x.to(device), out)
    assert torch.equal(out.cpu(), x.flip(0).cumsum(0).flip(0))


@fly.kernel(cooperative=True)
def stir(x, steps):
    """In place, each row becomes another block's row, reversed, plus its own number."""
    block = (fly.block_id(2) * fly.num_blocks(1) + fly.block_id(1)) * fly.num_blocks(0) + fly.block_id(0)
    i = fly.arange(160)
    for step in range(steps):
        row = x[(block + 7 * step + 1) % x.shape[0], 159 - i]
        fly.grid_barrier()
        x[block, i] = row + block
        fly.grid_barrier()


def stirred(x, steps):
    x = x.cpu()
    for step in range(steps):
        x = x.roll(-7 * step - 1, 0).flip(1) + torch.arange(len(x))[:, None]
    return x


@pytest.mark.parametrize(("grid", "blocks", "threads"), [(1, 1, 128), ((5, 3, 2), 30, 32), (75, 75, 256)])
def test_a_grid_barrier_serves_many_times_and_many_launches(any_device, grid, blocks, threads):
    start = torch.randint(1000, (blocks, 160))
    x = start.to(any_device, copy=True)
    for _ in range(2):
        stir.options(threads=threads)[grid](x, 3)
    assert torch.equal(x.cpu(), stirred(stirred(start, 3), 3))


def test_the_largest_grid_that_fits_runs_and_one_more_block_is_refused(device):
    kernel = stir.options(threads=1024)
    x = torch.randint(1000, (601, 160), device=device)
    fits = fly.compile(kernel, x, 1).blocks_per_sm * fly.properties(device).multiprocessors
    x = torch.randint(1000, (fits, 160), device=device)
    expected = stirred(x, 1)
    with pytest.raises(ValueError, match=f"stir is cooperative, so its {fits + 1} blocks .* only {fits} fit"):
        kernel[fits + 1](x, 1)
    kernel[fits](x, 1)
    assert torch.equal(x.cpu(), expected)


def test_a_loop_with_stages_fetches_nothing_across_a_barrier(device):
    @fly.kernel(cooperative=True)
    def power(x, out, steps):
        block = fly.block_id(0)
        i = fly.arange(256)
        x[0, block, i] = block.to(fly.f32) + i.to(fly.f32)
        total = fly.zeros(256)
        for step in fly.range(steps, stages=3):
            fly.grid_barrier()
            total += x[0, (block + step) % 5, i]
        out[block, i] = total

    out = poisoned((5, 256), torch.float32, device)
    power[5](poisoned((1, 5, 256), torch.float32, device), out, 5)
    assert torch.equal(out.cpu(), (10 + 5 * torch.arange(256.0)).expand(5, 256))


def test_blocks_may_leave_a_loop_on_what_they_all_load(device):
    @fly.kernel(cooperative=True)
    def halve(x, largest, rounds):
        block = fly.block_id(0)
        step = 0
        while True:
            fly.atomic_max(largest, step, x[block])
            fly.grid_barrier()
            if largest[step] < 10 or step == 30:
                break
            x[block] = x[block] // 2
            step += 1
        rounds[block] = step

    x = torch.tensor([3, 1000, 77], device=device)
    rounds = poisoned(3, torch.int64, device)
    halve[3](x, torch.zeros(32, dtype=torch.int64, device=device), rounds)
    assert (x.tolist(), rounds.tolist()) == ([0, 7, 0], [7] * 3)


@pytest.mark.gpu
def test_barriers_in_graphs_and_on_two_streams_at_once():
    blocks = fly.properties("cuda").multiprocessors
    starts = torch.randint(1000, (2, blocks, 160))
    xs = starts.cuda()
    stir[blocks](xs[0].clone(), 1)
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    for graph, x in zip(graphs, xs):
        with torch.cuda.graph(graph):
            stir[blocks](x, 50)
            add_one[blocks](x)
            stir[blocks](x, 1)
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for _ in range(4):
        for stream, graph, x in zip(streams, graphs, xs):
            with torch.cuda.stream(stream):
                graph.replay()
                stir[blocks](x, 51)
    torch.cuda.synchronize()
    for x, expected in zip(xs, starts):
        for _ in range(4):
            expected = stirred(stirred(stirred(expected, 50) + 1, 1), 51)
        assert torch.equal(x.cpu(), expected)


@fly.kernel
def add_one(x):
    x[fly.block_id(0), 0:160] = x[fly.block_id(0), 0:160] + 1


def holds_much(x, SHARED: fly.Constexpr[int], HELD: fly.Constexpr[int]):
    buffer = fly.shared(SHARED, fly.u8)
    buffer[x.shape[0]] = 1
    tile = x[fly.arange(HELD)]
    for _ in range(x.shape[0]):
        tile = tile * tile + buffer[0].to(fly.f32)
    x[fly.arange(HELD)] = tile


@pytest.mark.parametrize(
    ("target", "threads", "shared", "registers", "expected"),
    [
        ("sm_90", 32, 16, 1, 32),
        ("sm_90", 384, 16, 1, 5),
        ("sm_90", 128, 76_800, 1, 3),  # with the driver's KiB, just a third of 228 KiB
        ("sm_90", 128, 76_816, 1, 2),
        ("sm_90", 160, 16, 100, 3),  # four waves on each scheduler
        ("sm_80", 128, 40_960, 1, 4),
        ("sm_70", 128, 48 << 10, 1, 2),
        ("gfx942", 256, 16, 1, 8),
        ("gfx942", 256, 20_000, 1, 3),
        ("gfx950", 256, 20_000, 1, 8),
        ("gfx950", 256, 16, 150, 2),
    ],
)
def test_how_many_blocks_fit(target, threads, shared, registers, expected):
    kernel = fly.kernel(threads=threads)(holds_much)
    assert fly.compile(kernel, torch.zeros(64), shared, registers * threads, target=target).blocks_per_sm == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("threads", "shared"), [(32, 16), (384, 16), (128, 30_000), (128, 76_800), (128, 76_816)])
def test_the_driver_agrees_on_how_many_blocks_fit(threads, shared):
    x = torch.zeros(64, device="cuda")
    asked = fly.compile(fly.kernel(threads=threads)(holds_much), x, shared, threads)
    computed = fly.compile(fly.kernel(threads=threads)(holds_much), x, shared, threads, target=asked.target)
    assert asked._ask_driver and asked.blocks_per_sm == computed.blocks_per_sm


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_on_amd_no_load_after_an_acquire_goes_through_the_scalar_cache(target):
    """Which no fence invalidates. Only the kernel's arguments may be read so."""

    @fly.kernel(cooperative=True)
    def receive(flag, data, out):
        while fly.atomic_load(flag, 0, order="acquire") == 0:
            pass
        first = data[0]
        fly.grid_barrier()
        out[fly.block_id(0)] = first + data[1]

    assembly = fly.compile(receive, *torch.zeros(3, 4, dtype=torch.int32), target=target).asm
    assert len(set(re.findall(r"s_load_\w+ \S+ (s\[\d+:\d+\])", assembly))) == 1
    assert "hidden_multigrid_sync_arg" in assembly


def refused(function, message, **options):
    with pytest.raises(fly.CompileError, match=message) as caught:
        fly.compile(fly.kernel(**options)(function), *torch.zeros(2, 8, dtype=torch.int32), target="sm_90")
    assert linecache.getline(*caught.value.location[:2]).endswith("# here\n")


def test_a_barrier_needs_a_cooperative_kernel():
    def meet(x, out):
        fly.grid_barrier()  # here

    refused(meet, r"declare @fly.kernel\(cooperative=True\)")
    with pytest.raises(TypeError, match="cooperative must be True or False, got 1"):
        stir.options(cooperative=1)


def test_orders_and_types_that_atomic_loads_and_stores_lack():
    def releasing_load(x, out):
        fly.atomic_load(x, 0, order="release")  # here

    def acquiring_store(x, out):
        fly.atomic_store(x, 0, 1, order="acq_rel")  # here

    def narrow(x, out):
        fly.atomic_load(x.view(fly.i8), 0)  # here

    refused(releasing_load, "the order of a load must be one of 'relaxed', 'acquire', not 'release'")
    refused(acquiring_store, "the order of a store must be one of 'relaxed', 'release', not 'acq_rel'")
    refused(narrow, "fly.atomic_load works on i32, .*not i8")


def in_one_block(x, out):
    if fly.block_id(1) == 0:
        fly.grid_barrier()  # here


def after_a_return(x, out):
    if x[fly.block_id(0)] == 0:
        return
    fly.grid_barrier()  # here


def in_a_strided_loop(x, out):
    for _ in range(fly.block_id(0), x.shape[0], fly.num_blocks(0)):
        fly.grid_barrier()  # here


def before_a_break(x, out):
    for _ in range(10):
        fly.grid_barrier()  # here
        if fly.atomic_add(x, 0, 1) > 5:
            break


def by_way_of_shared_memory(x, out):
    buffer = fly.shared(1, fly.i32)
    buffer[0] = 0
    if fly.block_id(0) == 1:
        buffer[0] = 1
    for _ in range(buffer[0]):
        fly.grid_barrier()  # here


@pytest.mark.parametrize(
    "function", [in_one_block, after_a_return, in_a_strided_loop, before_a_break, by_way_of_shared_memory]
)
def test_a_barrier_that_some_blocks_may_skip_is_refused(function):
    refused(function, "every block must reach fly.grid_barrier.* on line .* depends on", cooperative=True)


def bare(x, out):
    while x[0] == 0:  # here
        pass


def counting(x, out):
    spins = 0
    while fly.load(x, fly.block_id(0), cache="l2") < 3:  # here
        spins += 1
        fly.atomic_add(out, 1, 1)
    out[0] = spins.to(fly.i32)


def breaking(x, out):
    while True:
        if x[0] != 0:  # here
            break
        out[0] = out[0] + 1


def keeping_the_value(x, out):
    value = x[0]
    while value == 0:
        value = x[0]  # here
    out[0] = value


def over_a_tile(x, out):
    while not fly.all(x[0:8] > 0):  # here
        pass


def over_an_inner_loop(x, out):
    while True:
        arrived = 0
        for block in range(fly.num_blocks(0)):
            arrived += x[block]  # here
        if arrived == fly.num_blocks(0):
            return


def giving_up(x, out):
    tries = 0
    while x[0] == 0 and tries < 1000:  # here
        tries += 1
    out[0] = tries.to(fly.i32)


def giving_up_by_range(x, out):
    for _ in range(1000):
        if x[0] != 0:  # here
            break


def giving_up_after_many_choices(x, out):
    tries = 0
    found = 0
    while x[0] == 0 and tries < 1000:  # here
        tries += 1
        for k in fly.static_range(40):  # each doubles the paths to the first
            found = fly.where(out[k] > 0, found, fly.where(out[k + 1] > 0, found, k))
    out[0] = found


@pytest.mark.parametrize(
    "function",
    [
        bare,
        counting,
        breaking,
        keeping_the_value,
        over_a_tile,
        over_an_inner_loop,
        giving_up,
        giving_up_by_range,
        giving_up_after_many_choices,
    ],
)
def test_polling_with_a_plain_load_is_refused(function):
    refused(function, r"this loop waits for x to change.*fly\.atomic_load")


def test_loops_that_end_on_plain_loads_and_do_not_poll(device):
    @fly.kernel
    def walk(x, out):
        count = 0
        while count < x[0]:
            count += 1
        at = 0
        while x[at] != 0:
            at = x[at].to(fly.i64)
        while out[2] < 5:
            out[2] = out[2] + 2
        total = 0
        for i in range(4):
            if x[1] != 0:
                break
            total += i
        out[0] = count
        out[1] = at
        out[3] = total

    out = torch.zeros(4, dtype=torch.int64, device=device)
    walk[1](torch.tensor([3, 0, 1, 2], device=device), out)
    assert out.tolist() == [3, 1, 6, 6]
