import concurrent.futures
import ctypes

import numpy as np
import pytest
import torch
from harness import poisoned

import flydsl as fly


@fly.kernel
def axpy(x: fly.Tensor, out: fly.Tensor, a: float = 1.0, *, n: int = 1 << 40, BLOCK: fly.Constexpr[int] = 512):
    i = fly.block_id(0) * BLOCK + fly.arange(BLOCK)
    fly.store(out, i, a * x[i] + 1, mask=i < n)


def test_warm_launches_follow_every_change_of_arguments():
    whole = torch.randn(4096)
    views = [whole[:1024], whole[1024:2048], whole[1:1025], whole[::4], whole[:1000], whole[:1024].half()]
    for x in views * 2:
        for a, n in ((2.0, 1024), (3, 512), (np.float32(0.5), np.int64(7)), (2.0, 2**35), (2.0, -16)):
            out = torch.zeros(len(x))
            axpy[2](x, out, a, n=n)
            assert torch.equal(out, torch.where(torch.arange(len(x)) < n, float(a) * x.float() + 1, 0))


def test_the_authors_keywords_are_all_their_own(device):
    @fly.kernel
    def named(out, threads, grid, target, type, flag: bool):
        out[0] = (threads + grid + target + type) * flag

    out = poisoned(1, torch.int64, device)
    named[1](out, threads=1, grid=2, target=3, type=4, flag=True)
    assert out.item() == 10


def test_grids_of_three_axes(device):
    @fly.kernel
    def number(out):
        x, y, z = (fly.block_id(axis) for axis in range(3))
        out[z, y, x] = (z * fly.num_blocks(1) + y) * fly.num_blocks(0) + x

    out = poisoned((2, 3, 5), torch.int64, device)
    number[5, 3, 2](out)
    assert out.flatten().tolist() == list(range(30))


@pytest.mark.parametrize("holder", [torch.tensor, np.array])
def test_a_size_of_the_grid_that_can_change_in_place_is_read_at_each_launch(holder):
    x = torch.zeros(2048)
    blocks = holder(0)
    for expected in (512, 1024, 1536):
        blocks += 1
        out = torch.zeros(2048)
        axpy[blocks, 1](x, out)
        assert out.sum() == expected


def test_an_empty_grid_does_nothing():
    out = torch.zeros(4)
    axpy[0](out, out)
    axpy[3, 0](out, out)
    assert not out.any()


X = torch.zeros(8)


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        (lambda: axpy[2**31](X, X), ValueError, "past the limit"),
        (lambda: axpy[1, 65536](X, X), ValueError, "past the limit"),
        (lambda: axpy[-1](X, X), ValueError, "none negative"),
        (lambda: axpy[1, 1, 1, 1](X, X), ValueError, "one to three"),
        (lambda: axpy[1.5](X, X), TypeError, "the grid must be an int"),
        (lambda: axpy(X, X), TypeError, r"axpy\[blocks\]"),
        (lambda: axpy[1](X), TypeError, "axpy.*'out'"),
        (lambda: axpy[1](X, X, size=3), TypeError, "'size'"),
        (lambda: axpy[1]([1.0], X), TypeError, "x must be a torch.Tensor, got list"),
        (lambda: axpy[1](X, X, "2"), TypeError, "a must be a float, got str"),
        (lambda: axpy[1](X, X, n=2.5), TypeError, "n must be an int, got float"),
        (lambda: axpy[1](X, X, n=2**63), ValueError, "n must fit in 64 bits"),
        (lambda: axpy[1](X, X, BLOCK=X), TypeError, "BLOCK is a fly.Constexpr"),
        (lambda: axpy[1](X.cfloat(), X), TypeError, "x must have one of the types.*got torch.complex64"),
        (lambda: axpy[1](X.to_sparse(), X), TypeError, "x must be a plain strided tensor"),
        (lambda: axpy[1](X.to("meta"), X), ValueError, "out is on cpu, but x is on meta"),
        (lambda: axpy[1](X.to("meta"), X.to("meta")), ValueError, "not on meta"),
        (
            lambda: axpy[1](X, X[:1].expand(8)),
            ValueError,
            "out is written to, but several of its elements share memory",
        ),
        (lambda: axpy.options(threads=100), ValueError, "multiple of 32"),
        (lambda: axpy[1](X, X, num_warps=4), TypeError, r"'num_warps': .*kernel.options\(threads=N\)"),
        (lambda: axpy[1](X, X, threads=64), TypeError, r"write kernel.options\(threads="),
        (lambda: fly.kernel(num_stages=3), TypeError, r"no option 'num_stages': .*fly.range"),
        (lambda: axpy[lambda meta: (1,)](X, X), TypeError, "not a function"),
        (lambda: axpy[1](torch._neg_view(X), X.clone()), TypeError, "lazily negated"),
        (lambda: axpy.options(warps=4), TypeError, "no option 'warps'"),
        (lambda: fly.compile(axpy, X, X, target="sm_35"), ValueError, "target must be one of sm_70, sm_80"),
    ],
)
def test_bad_arguments_are_named(launch, error, message):
    axpy[1](X.clone(), X.clone())  # so that they meet the warm path first
    with pytest.raises(error, match=message):
        launch()
    assert not X.any()


def test_a_tensor_whose_storage_was_freed():
    x = torch.zeros(8)
    axpy[1](x, torch.zeros(8))
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x has no memory behind it"):
        axpy[1](x, torch.zeros(8))


def test_a_view_of_fixed_shape_needs_a_contiguous_tensor_that_is_large_enough():
    @fly.kernel
    def fill(x):
        x.reshape(4, 8)[...] = 1.0

    for x in (torch.zeros(31), torch.zeros(8, 4).T):
        with pytest.raises(ValueError, match="x must be contiguous and hold at least 128 bytes"):
            fill[1](x)


def test_an_unknown_target_in_the_environment(monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", "gfx1")
    with pytest.raises(ValueError, match="FLYDSL_TARGET must be one of"):
        axpy[1](X, X)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_threads_launch_at_once(place):
    def work(seed):
        x = torch.full((700,), float(seed), device=place)
        out = poisoned(700, torch.float32, place)
        for a in range(40):
            axpy[2](x, out, float(a), BLOCK=384)
            assert (out == a * seed + 1).all()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.gpu
def test_a_graph_replays_with_changed_inputs_even_if_captured_on_the_first_call():
    x = torch.zeros(1000, device="cuda")
    out = poisoned(1000, torch.float32, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        axpy[4](x, out, 3.0, BLOCK=250)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(out, 3 * x + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
def test_a_launch_comes_after_everything_before_it_in_its_stream(captured):
    @fly.kernel
    def slowly(x):
        fly.release_dependents()
        for _ in range(2000):
            x[0] = fly.load(x, 0, cache="l2") + 1

    @fly.kernel
    def note(x, seen, place: int):
        seen[place] = fly.load(x, x.shape[0] - 1, early=True)

    source = torch.full((1 << 22,), 7.0).pin_memory()
    side = torch.cuda.Stream()
    x = torch.zeros(1 << 22, device="cuda")
    seen = torch.zeros(4, device="cuda")

    def steps():
        x.copy_(source, non_blocking=True)
        note[1](x, seen, 0)
        slowly[1](x[-1:])
        note[1](x, seen, 1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            slowly[1](x[-1:])
        torch.cuda.current_stream().wait_stream(side)
        note[1](x, seen, 2)
        x.add_(1)
        note[1](x, seen, 3)

    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            steps()
    for _ in range(20):
        graph.replay() if captured else steps()
        assert seen.tolist() == [7, 2007, 4007, 4008]


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="needs NVIDIA's driver")
def test_a_launch_finds_its_own_context_while_another_is_current():
    """The other context stands in for another GPU's."""
    x = torch.ones(8, device="cuda")
    out = torch.zeros(8, device="cuda")
    driver = ctypes.CDLL("libcuda.so.1")
    other = ctypes.c_void_p()
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    axpy[1](x, out)
    assert not driver.cuCtxCreate_v2(ctypes.byref(other), 0, 0) and not driver.cuCtxPopCurrent_v2(None)
    for a, stream in enumerate(streams, 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            driver.cuCtxPushCurrent_v2(other)
            try:
                axpy[1](x, out, float(a))
            finally:
                driver.cuCtxPopCurrent_v2(None)
            assert out.tolist() == [a + 1] * 8
    driver.cuCtxDestroy_v2(other)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_gpu():
    x = torch.ones(8, device="cuda:1")
    out = torch.zeros(8, device="cuda:1")
    axpy[1](x, out)
    assert out.tolist() == [2] * 8 and torch.cuda.current_device() == 0


def test_compile_tells_its_target_from_a_kernels_own():
    with pytest.raises(TypeError, match="pass <lambda>'s own by position"):
        fly.compile(fly.kernel(lambda target: None), target=X)
