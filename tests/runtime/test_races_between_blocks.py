"""The emulator reports a read that nothing orders with another block's write, or with another kernel's."""

import linecache

import pytest
import torch

import flydsl as fly


@pytest.fixture(params=["sm_90", "gfx950"])
def emulated(request, monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", request.param)


def launch(function, blocks, **options):
    """On a tensor of ones, one of flags and an output, with a row for each block."""
    x, flags, out = torch.zeros(3, blocks, dtype=torch.int32)
    fly.kernel(**options)(function)[blocks](x.fill_(1), flags, out)
    return x, out


def assert_names_both_lines(error):
    assert linecache.getline(*error.location[:2]).endswith("# reads\n")
    assert "# writes" in str(error)


def reads_after(x, flags, out):
    x[fly.block_id(0)] = 2  # writes
    out[fly.block_id(0)] = x[fly.block_id(0) - 1]  # reads


def reads_before(x, flags, out):
    value = x[0]  # reads
    if fly.block_id(0) == fly.num_blocks(0) - 1:
        x[0] = value + x[0]  # writes
    out[fly.block_id(0)] = value


def adds_without_a_lock(x, flags, out):
    total = x[0]  # reads
    x[0] = total + 1  # writes


def reads_a_sum_too_soon(x, flags, out):
    fly.atomic_add(x, 0, 1, order="acq_rel")  # writes
    out[fly.block_id(0)] = x[0]  # reads


def adds_to_what_another_block_clears(x, flags, out):
    if fly.block_id(0) == 0:
        x[0] = 0  # writes
    fly.atomic_add(x, 0, 1)  # reads


def writes_after_releasing(x, flags, out):
    if fly.block_id(0) == 0:
        fly.atomic_store(flags, 0, 1, order="release")
        x[0] = 2  # writes
    else:
        while fly.atomic_load(flags, 0, order="acquire") == 0:
            pass
        out[fly.block_id(0)] = x[0]  # reads


def the_first_to_count_reads(x, flags, out):
    x[fly.block_id(0)] = 2  # writes
    if fly.atomic_add(flags, 0, 1, order="acq_rel") == 0:
        out[0] = fly.sum(x[0:600])  # reads


def lacks_its_second_barrier(x, flags, out):
    fly.grid_barrier()
    if fly.block_id(0) == fly.num_blocks(0) - 1:
        x[0] = 2  # writes
    if fly.block_id(0) == 0:
        out[0] = x[0]  # reads
    fly.grid_barrier()


@pytest.mark.parametrize("blocks", [2, 300])
@pytest.mark.parametrize(
    "function",
    [
        reads_after,
        reads_before,
        adds_without_a_lock,
        reads_a_sum_too_soon,
        adds_to_what_another_block_clears,
        writes_after_releasing,
        the_first_to_count_reads,
        lacks_its_second_barrier,
    ],
)
def test_a_race_between_blocks(emulated, function, blocks):
    with pytest.raises(fly.KernelError, match=r"a race between blocks: block \(\d+, 0, 0\) reads x") as caught:
        launch(function, blocks, cooperative=True)
    assert_names_both_lines(caught.value)


def passing_on(release, acquire, scope="device"):
    """Only the first block writes, and each of the others hears of that from the one before it."""

    def relay(x, flags, out):
        block = fly.block_id(0)
        if block == 0:
            x[0] = 7  # writes
        else:
            while fly.atomic_load(flags, block - 1, order=acquire, scope=scope) == 0:
                pass
        out[block] = x[0]  # reads
        fly.atomic_store(flags, block, 1, order=release, scope=scope)

    return relay


@pytest.mark.parametrize("orders", ["relaxed acquire", "release relaxed", "release acquire block"])
def test_a_flag_orders_nothing_without_a_release_and_an_acquire_of_the_device(emulated, orders):
    with pytest.raises(fly.KernelError, match="a race between blocks") as caught:
        launch(passing_on(*orders.split()), 3)
    assert_names_both_lines(caught.value)


def test_order_passes_along_a_chain_of_blocks(emulated):
    _, out = launch(passing_on("release", "acquire"), 50)
    assert out.tolist() == [7] * 50


def test_the_last_block_to_count_reads_everything_and_resets_the_counter(emulated):
    def total(x, flags, out):
        x[fly.block_id(0)] = 2
        if fly.atomic_add(flags, 0, 1, order="acq_rel") == fly.num_blocks(0) - 1:
            out[0] = fly.sum(x[0:600])
            flags[0] = 0

    assert launch(total, 600)[1][0] == 1200


def test_a_load_that_an_atomic_checks_may_be_stale(emulated):
    def multiply(x, flags, out):
        guess = x[0]
        found = fly.atomic_cas(x, 0, guess, guess * 3)
        while found != guess:
            guess = found
            found = fly.atomic_cas(x, 0, guess, guess * 3)
        block = fly.block_id(0).to(fly.i32)
        if out[0] < block:
            fly.atomic_max(out, 0, block)

    x, out = launch(multiply, 12)
    assert (x[0], out[0]) == (3**12, 11)


def test_blocks_may_all_store_one_value_and_read_it_back(emulated):
    def same(x, flags, out):
        x[0] = 5
        x[1] = 1  # as it was
        out[fly.block_id(0)] = x[0] + x[1]

    assert launch(same, 300)[1].tolist() == [6] * 300


def test_blocks_may_update_neighbouring_bytes_in_place(emulated):
    @fly.kernel
    def bump(x):
        x[fly.block_id(0), 0:3] = x[fly.block_id(0), 0:3] + 1

    bump[50](x := torch.ones(50, 3, dtype=torch.uint8))
    assert torch.all(x == 2)


@fly.kernel(dependent_launch=True)
def write(w, before: fly.Constexpr = False, publish: fly.Constexpr = False, before_wait: fly.Constexpr = False):
    rows = fly.arange(64)[:, None]
    if before:
        w[rows, 0:64] = 1  # writes
    fly.release_dependents(publish=publish, before_wait=before_wait)
    if not before:
        w[rows, 0:64] = 1  # writes


@fly.kernel(dependent_launch=True)
def read(w, out, stages: fly.Constexpr = 1, waits_first: fly.Constexpr = False):
    i = fly.arange(64)
    total = out[0:64, 0:64] if waits_first else fly.zeros((64, 64))
    for start in fly.range(0, w.shape[1], 64, stages=stages):
        total += fly.load(w, (i[:, None], start + i), early=True)  # reads
    out[0:64, 0:64] = total


@fly.kernel
def plain(w):
    w[0:64, 0:64] = 1


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", "sm_90")
    return torch.zeros(64, 192), torch.zeros(64, 64), torch.zeros(64, 64)


def assert_too_early(w, out, **how):
    with pytest.raises(fly.KernelError, match="early load reads a part of w that write, which may still be") as caught:
        read[1](w, out, **how)
    assert_names_both_lines(caught.value)


@pytest.mark.parametrize(("stages", "disabled"), [(1, ""), (3, ""), (3, "tma")])
def test_an_early_load_of_what_the_previous_kernel_writes(tensors, stages, disabled, monkeypatch):
    monkeypatch.setenv("FLYDSL_DISABLE", disabled)
    w, out, _ = tensors
    for _ in range(2):
        write[1](w[:, 64:])
        assert_too_early(w, out, stages=stages)
    write[1](w[:, 128:])
    read[1](w[:, :128], out, stages)
    assert torch.all(out == 1)


def test_only_what_is_stored_before_a_publishing_release_may_be_read_early(tensors):
    w, out, _ = tensors
    for how in ({"before": True}, {"publish": True}):
        write[1](w, **how)
        assert_too_early(w, out)
    write[1](w, before=True, publish=True)
    read[1](w, out)
    assert torch.all(out == 1)


def test_an_early_load_that_only_addresses_a_prefetch_may_read_anything(tensors):
    @fly.kernel(dependent_launch=True)
    def guess(w, out, is_used: fly.Constexpr[bool]):
        row = fly.load(w, (0, 0), early=True).to(fly.i32)
        fly.prefetch(w, (row, 0), 64)
        out[0, 0] = w[row if is_used else 1, 0]

    w, out, _ = tensors
    write[1](w)
    guess[1](w, out, False)
    assert out[0, 0] == 1
    write[1](w)
    with pytest.raises(fly.KernelError, match="early load reads a part of w"):
        guess[1](w, out, True)


def test_a_release_before_the_wait_keeps_the_kernel_before_in_flight(tensors):
    w, out, other = tensors
    write[1](w)
    write[1](other, before_wait=True)
    assert_too_early(w, out)


@pytest.mark.parametrize(
    "then",
    [
        lambda w, out, other: (write[1](other), read[1](w, out)),
        lambda w, out, other: (plain[1](w), read[1](w, out)),
        lambda w, out, other: (w.mul_(1), read[1](w, out)),
        lambda w, out, other: read[1](w, out, waits_first=True),
        lambda w, out, other: read.options(dependent_launch=False)[1](w, out),
        lambda w, out, other: read.options(cooperative=True)[1](w, out),
    ],
    ids=["a kernel between", "no release", "torch wrote", "after the wait", "not dependent", "cooperative"],
)
def test_an_early_load_of_what_has_been_written_in_time(tensors, then):
    w, out, _ = tensors
    write[1](w)
    then(*tensors)
    assert torch.all(out == 1)


def test_an_early_load_of_a_new_tensor_at_the_same_address(tensors):
    memory = torch.zeros(64, 64).numpy()
    write[1](torch.from_numpy(memory))
    read[1](torch.from_numpy(memory), out := torch.zeros(64, 64))
    assert torch.all(out == 1)
