"""Threads, streams, forks, interrupts, a full disk and a killed process: right answers, and nothing lost."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import multiprocessing
import resource
import signal
import threading
import time
from unittest import mock

import pytest
import torch

import flydsl as fly
from flydsl import kernels
from flydsl.lowering import pipeline
from flydsl.runtime.bundles import archive
from flydsl.runtime.tuning import tables
from flydsl.runtime.tuning.variants import Key

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def new_kernel():
    @fly.kernel
    def count(out, step: fly.Constexpr[int]):
        total = 0
        for _ in range(out.shape[0]):
            total += step
        out[fly.arange(4)] = total

    return count


def counted(kernel, step):
    kernel[1](out := torch.zeros(4, dtype=torch.int64), step)
    return out.tolist() == [4 * step] * 4


def in_a_child(function):
    """The child's exit code, or None if it hangs."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    code = child.exitcode
    child.kill()
    return code


def test_threads_compile_at_once_and_each_kernel_once(cache, caplog):
    caplog.set_level(logging.INFO, "flydsl")
    shared = new_kernel()
    barrier = threading.Barrier(6)

    def work(index):
        barrier.wait()
        kernel = shared if index % 2 else new_kernel()
        return all(counted(kernel, (index + turn) % 3) for turn in range(6))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))
    assert sum("compiled count" in message for message in caplog.messages) == 3


def test_a_worker_that_is_forked_while_another_thread_compiles(cache, monkeypatch):
    def slowly(*arguments, usual=pipeline.verify):
        started.set()
        time.sleep(0.2)
        usual(*arguments)

    def worker():
        assert all(counted(kernel, step) for step in (1, 2, 3))

    kernel = new_kernel()
    started = threading.Event()
    assert counted(kernel, 1)
    monkeypatch.setattr(pipeline, "verify", slowly)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = pool.submit(counted, kernel, 2)
        started.wait()
        assert in_a_child(worker) == 0 and result.result()


def test_an_interrupt_leaves_no_half_lowered_program_behind(cache, monkeypatch):
    def interrupted(program, target):
        program.body.ops.pop()
        raise KeyboardInterrupt

    kernel = new_kernel()
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "pair_up", interrupted)
        for attempt in (lambda: counted(kernel, 1), lambda: fly.compile(kernel, torch.zeros(4).long(), 2)):
            with pytest.raises(KeyboardInterrupt):
                attempt()
    assert counted(kernel, 1) and counted(kernel, 2)


@contextlib.contextmanager
def room_for(size):
    """Writes fail partway, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # or Python would keep half of a new module's
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_costs_a_launch_only_warnings(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_DUMP_DIR", str(tmp_path / "dump"))
    with pytest.warns(RuntimeWarning) as caught, room_for(50):
        assert counted(new_kernel(), 5)
    assert all(any(name in str(each.message) for each in caught) for name in ("FLYDSL_CACHE_DIR", "FLYDSL_DUMP_DIR"))
    assert [path.name for path in cache.iterdir()] == [".locks"] and counted(new_kernel(), 5)


ROW = tables.Row("test::kept", "gpu", Key("sm_90", (("width", 8),), 1), {"n": "1"})
KEPT_FILES = {
    "table": (
        lambda path, number: tables.write_row(path, dataclasses.replace(ROW, us=number)),
        lambda path: tables.read_table(path)[0].us,
    ),
    "bundle": (
        lambda path, number: archive.write(path, archive.Bundle("", {"number": number}, [])),
        lambda path: archive.read(path).request["number"],
    ),
}


@pytest.mark.parametrize("kind", KEPT_FILES)
def test_a_kept_file_survives_a_full_disk_and_a_writer_that_is_killed(tmp_path, kind):
    def killed():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # so the write that reaches the limit ends the process
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with room_for(50):
            write(path, 3)

    write, read = KEPT_FILES[kind]
    path = tmp_path / "kept"
    write(path, 1)
    with pytest.raises(OSError, match=r"File too large: .*kept"), room_for(50):
        write(path, 2)
    assert read(path) == 1 and not list(tmp_path.glob("*.partial"))
    assert in_a_child(killed) == -signal.SIGXFSZ and read(path) == 1
    write(path, 4)
    assert read(path) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 8192])
def test_two_streams_run_one_layer_at_once(tokens):
    def layer(x, logits):
        routes = kernels.moe_route_sort(logits, topk=4)[:2]
        return kernels.fused_moe(x, experts, *routes, activation="silu", reduction="ordered")

    first, second = (kernels.mxfp4_quantize(torch.randn(64, 512, depth, device="cuda") / 16) for depth in (512, 256))
    experts = kernels.prepare_experts(first[0], second[0], first[1], second[1])
    inputs = [(torch.randn(tokens, 512).bfloat16().cuda(), torch.randn(tokens, 64).cuda()) for _ in range(2)]
    expected = [layer(*each) for each in inputs]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # so that both streams have a queue, and run it together
            return all(torch.equal(out, expected[index]) for out in [layer(*inputs[index]) for _ in range(30)])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, range(2)))
