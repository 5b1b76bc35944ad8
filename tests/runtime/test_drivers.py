"""The ctypes bindings, against mock libraries that are compiled with the vendors' own headers."""

import contextlib
import ctypes
import os
import re
import struct
import types

import pytest
import torch
from mock_gpu import STREAMS, build_cuda, build_mock, stand_in_for_the_cpu, use_cuda

import flydsl as fly
from flydsl.runtime.calls.arguments import parameter_value
from flydsl.runtime.drivers import cuda, hip, interface
from flydsl.runtime.launch.devices import Gpu


@pytest.fixture
def current(monkeypatch):
    """Stands in for torch's current device. Each device's current stream is STREAMS plus its index."""
    state = types.SimpleNamespace(device=0)

    def stream(index):
        return STREAMS + index

    @contextlib.contextmanager
    def switch(index):
        before = state.device
        state.device = index
        try:
            yield
        finally:
            state.device = before

    monkeypatch.setattr(interface, "torch_hooks", lambda: (lambda: state.device, stream))
    monkeypatch.setattr(torch.cuda, "device", switch)
    return state


@pytest.fixture
def mock_cuda(tmp_path, monkeypatch):
    library, seen = build_cuda(tmp_path)
    use_cuda(library, monkeypatch)
    return seen


@pytest.fixture
def mock_hip(tmp_path, monkeypatch):
    library, seen = build_mock(
        "hip", "hip/hip_runtime_api.h", [os.environ.get("ROCM_PATH", "/opt/rocm"), "/usr"], tmp_path
    )
    monkeypatch.setattr(hip, "find_library", lambda: library)
    properties = types.SimpleNamespace(gcnArchName="gfx950:sramecc+:xnack-", multi_processor_count=10)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    return seen


@fly.kernel(threads=192, dependent_launch=True)
def mixed(scale: float, x, n: int, out, big: int):
    out[0] = fly.sum(x[fly.arange(500), n]) * scale + big


def launch_on(gpu, seen):
    """Launches on GPU 1 while GPU 0 is current, and returns the compiled kernel."""
    arguments = {"scale": 1.5, "x": torch.zeros(7, 9), "n": -3, "out": torch.zeros(2), "big": 2**40}
    compiled = fly.compile(mixed, **arguments, target=gpu.target().name)
    parameters = compiled._program.parameters
    loaded = gpu.load(compiled)
    values = [parameter_value(parameter, arguments) for parameter in parameters[:5]]
    launch = loaded.bind((5, 6, 7), parameters, arguments)
    launch(*values)
    launch(2.5, *values[1:])
    expected = struct.pack("fPiPqiiii", 2.5, *values[1:], 7, 9, 9, 2)
    assert bytes(seen.parameters)[: seen.size] == expected and seen.symbol == b"fly_mixed"
    assert list(seen.geometry) == [5, 6, 7, 192, 1, 1, compiled.shared_bytes] and seen.stream == STREAMS + 1
    slot = loaded.slots((1, 1, 1), parameters, [0] * len(parameters))()
    slot.resize((5, 6, 7), (7, 9, 9, 2))
    slot.pack(2.5, *values[1:])
    slot.use_stream(STREAMS + 1)
    slot.recover(slot.go())
    assert bytes(seen.parameters)[: seen.size] == expected and list(seen.geometry)[:3] == [5, 6, 7]
    with pytest.raises(fly.ToolchainError, match=r"launching fly_mixed failed.*mock failure"):
        loaded.bind((13131, 1, 1), parameters, arguments)(*values)
    return compiled


def test_cuda_launches_on_the_tensors_gpu_and_its_stream(mock_cuda, current):
    launch_on(Gpu(cuda.CudaDriver(1)), mock_cuda)
    assert mock_cuda.context == 0x3300000001 and mock_cuda.dependent


def test_hip_launches_on_the_tensors_gpu_and_its_stream(mock_hip, current, monkeypatch):
    driver = hip.HipDriver(1)
    launch = driver._hip.hipModuleLaunchKernel
    devices = set()
    monkeypatch.setattr(
        driver._hip, "hipModuleLaunchKernel", lambda *args: devices.add(current.device) or launch(*args)
    )
    compiled = launch_on(Gpu(driver), mock_hip)
    assert (devices, current.device) == ({1}, 0)
    offsets = [int(offset) for offset in re.findall(r"\.offset: +(\d+)", compiled.asm)]
    assert offsets[:9] == [0, 8, 16, 24, 32, 40, 44, 48, 52]


@fly.kernel(cooperative=True, dependent_launch=True)
def meet(x, n: int, out):
    x[fly.block_id(0)] = n.to(fly.f32)
    fly.grid_barrier()
    out[fly.block_id(0)] = x[0]


@pytest.mark.parametrize(("mock", "driver"), [("mock_cuda", cuda.CudaDriver), ("mock_hip", hip.HipDriver)])
def test_a_cooperative_launch_asks_the_driver_what_fits(mock, driver, request, current):
    seen = request.getfixturevalue(mock)
    gpu = Gpu(driver(1))
    arguments = {"x": torch.zeros(70), "n": -3, "out": torch.zeros(9)}
    compiled = fly.compile(meet, **arguments, target=gpu.target().name)
    parameters = compiled._program.parameters
    loaded = gpu.load(compiled)
    launch = loaded.bind((7, 5, 2), parameters, arguments)
    for values in ((16, 5, 32), (48, -3, 64)):
        launch(*values)
        kinds = ctypes.c_uint64, ctypes.c_int, ctypes.c_uint64, ctypes.c_int, ctypes.c_int
        assert [kind.from_address(seen.listing[n]).value for n, kind in enumerate(kinds)] == [*values, 70, 9]
    assert (seen.cooperative, seen.dependent, seen.launches, seen.stream) == (1, 0, 2, STREAMS + 1)
    assert list(seen.geometry) == [7, 5, 2, 128, 1, 1, 0]
    with pytest.raises(ValueError, match=r"meet is cooperative.* 72 blocks.* only 70 fit: 7 on each of 10 multi"):
        loaded.bind((6, 6, 2), parameters, arguments)


def test_a_kernel_that_is_compiled_for_a_gpu_has_the_drivers_occupancy(library, monkeypatch):
    def large(x, SIZE: fly.Constexpr[int]):
        buffer = fly.shared(SIZE)
        buffer[0] = 1
        x[0] = buffer[0]

    stand_in_for_the_cpu(library, monkeypatch)
    kernel = fly.kernel(threads=64)(large)
    assert [fly.compile(kernel, torch.zeros(1), size).blocks_per_sm for size in (4, 13_000)] == [14, 1]


def test_a_cooperative_kernel_stays_so_on_the_fast_path_and_in_a_replay(library, monkeypatch):
    seen = stand_in_for_the_cpu(library, monkeypatch)
    kernel = fly.kernel(meet.__wrapped__).options(cooperative=True)

    @fly.replayed
    def gathered(x):
        out = torch.empty_like(x)
        kernel[x.shape[0]](x, 1, out)
        return out

    x, out = torch.zeros(2, 64)
    for call in [lambda: kernel[64](x, 1, out)] * 3 + [lambda: gathered(x)] * 3:
        seen.cooperative = 0
        call()
        assert seen.cooperative
    launches = seen.launches
    for call in [lambda: kernel[71](x, 1, out), lambda: gathered(torch.zeros(80))] * 2:
        with pytest.raises(ValueError, match="only 70 fit"):
            call()
    assert seen.launches == launches


def test_each_gpu_gets_the_newest_target_that_it_runs(mock_cuda, monkeypatch):
    assert [Gpu(cuda.CudaDriver(index)).target().name for index in (1, 2, 3, 4)] == [
        "sm_90",
        "sm_89",
        "sm_120",
        "sm_70",
    ]
    assert ["wgmma" in Gpu(cuda.CudaDriver(index)).target().features for index in (1, 3)] == [True, False]
    with pytest.raises(fly.ToolchainError, match="this GPU is a sm_61"):
        Gpu(cuda.CudaDriver(0)).target()
    monkeypatch.setenv("FLYDSL_TARGET", "sm_80")
    assert Gpu(cuda.CudaDriver(1)).target().name == "sm_80"
    monkeypatch.setenv("FLYDSL_TARGET", "gfx950")
    with pytest.raises(ValueError, match="which this sm_90 GPU cannot run"):
        Gpu(cuda.CudaDriver(1)).target()


@pytest.mark.parametrize(
    ("generation", "kib", "target"), [(86, 99, "sm_86"), (87, 163, "sm_80"), (103, 227, "sm_100"), (121, 99, "sm_120")]
)
def test_a_gpu_gets_a_target_that_uses_all_its_shared_memory(mock_cuda, generation, kib, target):
    driver = cuda.CudaDriver(1)
    vars(driver).update(generation=generation, architecture=f"sm_{generation}", shared_bytes=kib << 10)
    chosen = Gpu(driver).target()
    assert (chosen.name, chosen.shared_bytes, chosen.features & chosen.exclusive) == (target, kib << 10, set())


def test_a_driver_too_old_for_a_cards_own_target_runs_an_earlier_one(mock_cuda, monkeypatch):
    monkeypatch.setattr(cuda.CudaDriver, "_version", lambda driver: (12, 2))
    assert Gpu(cuda.CudaDriver(2)).target().name == "sm_80"


def test_a_radeon_is_refused():
    driver = types.SimpleNamespace(vendor="amd", architecture="gfx1100", generation=0, shared_bytes=0)
    with pytest.raises(fly.ToolchainError, match=r"this GPU is a gfx1100.*no Radeon"):
        Gpu(driver).target()


def test_a_driver_that_cannot_read_the_ptx_is_named_with_the_remedy(tmp_path, monkeypatch):
    library, _ = build_cuda(tmp_path)
    ctypes.c_int.in_dll(ctypes.CDLL(library), "driver_version").value = 12000
    monkeypatch.setattr(cuda, "LIBRARY", library)
    gpu = Gpu(cuda.CudaDriver(1))
    compiled = fly.compile(mixed, 1.5, torch.zeros(7, 9), -3, torch.zeros(2), 2**40, target="sm_90")
    with pytest.raises(fly.ToolchainError, match=r"CUDA 12.0, which is too old.*install that of CUDA 12.1 or later"):
        gpu.load(compiled)


def test_the_drivers_linker_assembles_and_says_what_it_refuses(library, monkeypatch):
    monkeypatch.setattr(cuda, "LIBRARY", library)
    driver = cuda.CudaDriver(1)
    target = Gpu(driver).target()
    assert driver.assemble(".entry kernel", target) == b"\x7fELF\0linked"
    with pytest.raises(fly.ToolchainError, match="assembling PTX failed with CUDA error 218: mock failure\nno kernel"):
        driver.assemble("nothing", target)
    assert ctypes.c_int.in_dll(ctypes.CDLL(library), "open_linkers").value == 0


def test_a_gpu_with_less_shared_memory_than_its_target(mock_cuda):
    @fly.kernel
    def large(x):
        buffer = fly.shared(30_000)
        buffer[0] = 1
        x[0] = buffer[0]

    with pytest.raises(fly.CompileError, match="needs 120,000 bytes of shared memory, and this sm_89 GPU has 101,376"):
        Gpu(cuda.CudaDriver(2)).load(fly.compile(large, torch.zeros(1), target="sm_80"))


def test_layers_that_share_a_plan_each_encode_their_tensor_maps_once(tmp_path, monkeypatch):
    @fly.kernel
    def product(a, b, out):
        rows = fly.arange(64)[:, None]
        total = fly.zeros((64, 64))
        for start in fly.range(0, a.shape[1], 64, stages=2):
            total = fly.dot(a[rows, start + fly.arange(64)], b[rows, start + fly.arange(64)].T, total)
        out[:64, :64] = total

    seen = stand_in_for_the_cpu(build_cuda(tmp_path)[0], monkeypatch)
    a, *layers = torch.zeros(4, 64, 256).half()
    out = torch.zeros(64, 64)
    parameters = len(fly.compile(product, a, layers[0], out)._program.parameters)
    for b in layers * 3:
        product[1](a, b, out)
        first_words = [ctypes.c_uint64.from_address(seen.listing[n]).value for n in (1, parameters, parameters + 1)]
        assert first_words[0] == b.data_ptr() and set(first_words[1:]) == {a.data_ptr(), b.data_ptr()}
    assert seen.encodings == 4
    _, rank, *sizes_and_stride, box_bytes, box_rows, is_swizzled = (ctypes.c_uint64 * 8).from_address(
        seen.listing[parameters]
    )
    assert (rank, sizes_and_stride, box_bytes, box_rows, is_swizzled) == (2, [512, 64, 512], 128, 64, True)
