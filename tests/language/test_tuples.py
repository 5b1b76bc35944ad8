"""A tuple or list of tensors as one argument."""

import pytest
import torch
from harness import poisoned, relative_error

import flydsl as fly


@fly.kernel
def copy_chosen(xs, picks, out, sizes, WIDTH: fly.Constexpr[int]):
    block = fly.block_id(0)
    x = xs[picks[block]]
    rows = fly.arange(8)[:, None]
    cols = fly.arange(WIDTH)
    out[block, rows, cols] = fly.load(x, (rows, cols), other=-1)
    sizes[block] = x.shape[0] * 100 + x.shape[1]


def padded(x, shape, filler=0):
    whole = torch.full(shape, filler, dtype=torch.float64)
    whole[tuple(map(slice, x.shape))] = x.cpu().double()
    return whole


@pytest.mark.parametrize("container", [tuple, list])
def test_members_of_any_types_and_ranks_at_compile_time(device, container):
    @fly.kernel
    def combine(xs: tuple[fly.Tensor, ...], outs: list[fly.Tensor], nothing):
        i = fly.arange(40)
        first, *middle, last = xs
        assert (len(xs), len(middle), len(nothing)) == (4, 2, 0) and last is xs[-1]
        total = first[i].to(fly.f32) + last[1, i]
        for weight, x in enumerate(xs[1:-1], 2):
            total += weight * x[i].to(fly.f32)
        for k in fly.static_range(len(outs)):
            outs[k][i] = (total + k).to(outs[k].dtype)

    xs = [
        torch.randint(9, (n,), device=device).to(t) for n, t in ((40, torch.int8), (7, torch.half), (33, torch.int64))
    ]
    xs.append(torch.randint(9, (40, 2), device=device).float().T)
    outs = [poisoned(40, torch.float32, device), poisoned(21, torch.int32, device)]
    combine[1](container(xs), container(outs), container())
    total = sum(weight * padded(x, (40,)) for weight, x in zip((1, 2, 3, 1), (*xs[:3], xs[3][1])))
    assert outs[0].tolist() == total.tolist() and outs[1].tolist() == (total[:21] + 1).tolist()


def test_each_member_has_its_own_bounds_and_a_bad_index_has_none(device):
    xs = [torch.randn(shape, device=device) for shape in ((8, 16), (3, 5), (0, 4), (12, 6), (4, 40))]
    xs[3] = xs[3].T
    xs[4] = xs[4][1:, 1::3]
    picks = [4, 0, 5, 1, -1, 3, 2, 8, 1 << 32, -(1 << 63)]
    out = poisoned((len(picks), 8, 16), torch.float32, device)
    sizes = poisoned(len(picks), torch.int64, device)
    copy_chosen[len(picks)](xs, torch.tensor(picks, device=device), out, sizes, 16)
    chosen = [xs[pick] if 0 <= pick < len(xs) else torch.empty(0, 0) for pick in picks]
    assert torch.equal(out.cpu().double(), torch.stack([padded(x, (8, 16), -1) for x in chosen]))
    assert sizes.tolist() == [100 * x.shape[0] + x.shape[1] for x in chosen]


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_accesses_are_as_wide_as_every_member_allows(target):
    def report(*xs):
        out = torch.empty(1, 8, 256).half()
        return fly.compile(copy_chosen, xs, torch.zeros(1).int(), out, torch.zeros(1).long(), 256, target=target).report

    aligned = [torch.empty(rows, width).half() for rows, width in ((8, 256), (3, 64), (5, 8))]
    assert "loads 16 bytes of xs[…]" in report(*aligned)
    assert "loads 16 bytes of xs[…]" not in report(*aligned, torch.empty(8, 257).half()[:, 1:])


def test_stores_and_atomics_reach_only_the_chosen_member(device):
    @fly.kernel
    def scatter(outs, counts, scalars):
        k = fly.block_id(0) - 1
        i = fly.arange(64)
        outs[k][i] = i + 100 * k.to(fly.i32)
        fly.atomic_add(counts[k], i % 8, 1)
        fly.store(counts[k].reshape(2, 2), (1, 1), 77, check=False)
        scalars[k][()] = k

    arena = torch.full((200,), -5, dtype=torch.int32, device=device)
    expected = arena.clone()

    def parts(memory):
        return [memory[3:13], memory[20:100:2]], [memory[110:114], memory[120:126]]

    scalars = [poisoned((), torch.int64, device) for _ in range(2)]
    scatter[5](*parts(arena), scalars)
    for k, (out, count) in enumerate(zip(*parts(expected))):
        out.copy_(torch.arange(len(out)) + 100 * k)
        count += 8
        count[3] = 77
    assert torch.equal(arena, expected) and [each.item() for each in scalars] == [0, 1]


def test_a_run_time_loop_over_slices_and_joined_tuples(device):
    @fly.kernel
    def total(xs, extra, out):
        i = fly.arange(300)
        some = xs[::2] + (extra,)  # noqa: RUF005
        value = fly.zeros(300)
        for k in range(len(some)):
            value += some[k].view(fly.i32).view(fly.f32)[i] * k
        out[i] = value

    xs = [torch.randint(9, (size,), device=device).float() for size in (300, 1, 17, 2, 256, 123)]
    out = poisoned(300, torch.float32, device)
    total[1](xs[:5], xs[5], out)
    assert out.tolist() == sum(k * padded(xs[at], (300,)) for k, at in enumerate((0, 2, 4, 5))).tolist()


@pytest.mark.parametrize("alias", [False, True])
def test_a_chosen_member_is_ordered_against_the_same_memory_by_another_name(device, alias):
    @fly.kernel
    def reverse(xs, other, out, k: int):
        i = fly.arange(512)
        xs[k][i] = i
        out[i] = (other if alias else xs[1])[511 - i]

    xs = [poisoned(512, torch.int32, device) for _ in range(2)]
    out = poisoned(512, torch.int32, device)
    reverse[1](xs, xs[1] if alias else None, out, 1)
    assert out.tolist() == list(range(511, -1, -1))


@fly.kernel
def grouped_product(lefts, rights, outs):
    group = fly.block_id(0)
    a, b, out = lefts[group], rights[group], outs[group]
    i = fly.arange(64)
    total = fly.zeros((64, 64))
    for start in fly.range(0, a.shape[1], 32, stages=3):
        k = start + fly.arange(32)
        total = fly.dot(a[i[:, None], k], b[k[:, None], i], total)
    out[i[:, None], i] = total


def test_staged_loads_of_a_chosen_member(most_devices):
    shapes = (64, 128, 64), (19, 40, 24), (50, 72, 8)
    lefts = [torch.randn(m, k, device=most_devices).half() for m, k, _ in shapes]
    rights = [torch.randn(k, n, device=most_devices).half() for _, k, n in shapes]
    outs = [poisoned((m, n), torch.float32, most_devices) for m, _, n in shapes]
    grouped_product[4](lefts, rights, outs)
    for a, b, out in zip(lefts, rights, outs):
        assert relative_error(out, a.double() @ b.double()) < 1e-6
    report = fly.compile(grouped_product, lefts, rights, outs, target="sm_90").report
    assert "of lefts[…] by cp.async, 16" in report and "wgmma" in report


def test_a_staged_loop_may_go_from_member_to_member(most_devices):
    @fly.kernel
    def total(xs, out):
        i = fly.arange(32)
        value = fly.zeros((32, 32))
        for k in fly.range(len(xs) + 1, stages=3):
            value += xs[k].reshape(32, 32)[i[:, None], i] + xs[0][i[:, None], i]
        out[i[:, None], i] = value

    xs = [torch.randint(9, (32, 32), device=most_devices).float() for _ in range(5)]
    out = poisoned((32, 32), torch.float32, most_devices)
    total[1](xs, out)
    assert torch.equal(out, sum(xs) + 6 * xs[0])
    report = fly.compile(total, xs, out, target="sm_90").report
    assert "of xs[…] by cp.async" in report and "of xs[0] by TMA" in report
    with pytest.raises(ValueError, match=r"xs\[4\] must be contiguous and hold at least 4096 bytes"):
        total[1]([*xs[:4], xs[4][1:]], out)


def test_the_emulator_names_the_member_that_is_overrun():
    @fly.kernel
    def unchecked(xs):
        fly.store(xs[fly.block_id(0)], fly.arange(8), 1.0, check=False)

    with pytest.raises(fly.KernelError, match=r"of xs\[1\], which is outside its 16 bytes"):
        unchecked[2]([torch.zeros(8), torch.zeros(4)])


@pytest.mark.parametrize(
    ("xs", "choose", "message"),
    [
        (
            [torch.zeros(4), torch.zeros(4).half()],
            lambda xs, k: xs[k],
            r"xs\[0\] is f32 with 1 axis and xs\[1\] is f16",
        ),
        ([torch.zeros(4), torch.zeros(4, 4)], lambda xs, k: xs[k], r"one type and rank.* xs\[1\] is f32 with 2 axes"),
        ([torch.zeros(4)], lambda xs, k: xs[1], "index 1 is out of range for a tuple of 1 tensors"),
        ([torch.zeros(4)], lambda xs, k: xs[1:][k], "no tensors for a run-time index"),
        ([torch.zeros(4)], lambda xs, k: xs[fly.arange(2)], "one integer scalar as its index"),
        ([torch.zeros(4)], lambda xs, k: xs[k * 0.5], "one integer scalar as its index"),
        ([torch.zeros(4)], lambda xs, k: xs[k, 0], "choose the tensor first"),
        ([torch.zeros(4)], lambda xs, k: xs[k:], "compile-time integer is needed"),
        ([torch.zeros(4)], lambda xs, k: (xs + (fly.shared(4),))[k], "not views or shared tiles"),  # noqa: RUF005
        ([torch.zeros(4)] * 400, lambda xs, k: xs[0], "a launch can pass 4,096"),
    ],
)
def test_mistakes_in_the_kernel(xs, choose, message):
    @fly.kernel
    def kernel(xs):
        choose(xs, fly.block_id(0))[0] = 1.0

    with pytest.raises(fly.CompileError, match=message):
        kernel[1](xs)


def test_mistakes_in_the_launch():
    @fly.kernel
    def kernel(xs, ys: list[fly.Tensor] | None = None, z: fly.Tensor = None, sizes: fly.Constexpr = (1, 2)):
        xs[fly.block_id(0)][0] = sum(sizes)

    x = torch.zeros(4)
    kernel[1]([x], [x], sizes=[3, 4])
    assert x[0] == 7
    for error, message, arguments in (
        (TypeError, r"xs\[1\] must be a torch.Tensor, got int", [(x, 1)]),
        (TypeError, r"xs\[1\] must be a torch.Tensor, got list", [(x, [x])]),
        (TypeError, "xs must be a tensor, .* unless it is annotated as fly.Constexpr, got tuple", [(1, 2), [x]]),
        (TypeError, "ys must be a tuple or list of tensors, got Tensor", [[x], x]),
        (TypeError, "z must be a torch.Tensor, got list", [[x], None, [x]]),
        (TypeError, "sizes is a fly.Constexpr", [[x], None, None, (x,)]),
        (ValueError, r"xs\[1\] is on meta, but xs\[0\] is on cpu", [(x, x.to("meta"))]),
        (ValueError, r"xs\[1\] is written to, but several of its elements share", [(x, torch.zeros(1).expand(4))]),
        (ValueError, "needs at least one tensor", [()]),
    ):
        with pytest.raises(error, match=message):
            kernel[1](*arguments)
