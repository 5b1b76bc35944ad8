import gc
import logging
import os

import pytest
import torch
from harness import python

import flydsl as fly

SCRIPT = """
    import sys, torch, flydsl as fly
    FACTOR = {factor}

    @fly.func
    def helper(value):
        return value * FACTOR if value > 0 else value

    @fly.kernel
    def scale(x):
        x[0] = helper(x[0])

    x = torch.ones(1)
    assert fly.compile(scale, x).binary
    loaded = sorted({{"mlir", "llvm", "ziglang", "ml_dtypes", "filelock"}} & set(sys.modules))
    scale[1](x)
    print(x.item(), *loaded)
"""


def new_kernel():
    @fly.kernel
    def double(x):
        i = fly.block_id(0) * 64 + fly.arange(64)
        x[i] = 2 * x[i]

    return double


@pytest.fixture
def compilations(caplog, cache):
    caplog.set_level(logging.INFO, "flydsl")
    return lambda: [message for message in caplog.messages if "(mlir)" in message]


def test_a_second_process_compiles_nothing_until_a_constant_is_edited(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_LOG", "1")
    first, second, edited = (python(SCRIPT.format(factor=factor), tmp_path) for factor in (2, 2, 3))
    assert "compiled scale for sm_90" in first.stderr and "not in the cache" in first.stderr
    assert (second.stdout, second.stderr) == ("2.0\n", "")  # and it imported none of the toolchain
    assert edited.stdout.startswith("3.0")


def test_eight_ranks_share_an_empty_folder_and_one_dies_mid_write(cache, tmp_path):
    script = """
        import os, pathlib, signal, time, torch, flydsl as fly

        @fly.kernel
        def fill(x):
            x[0] = 7

        def die_halfway(path, data):
            with open(path, "wb") as file:
                file.write(data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        ranks = []
        for rank in range(8):
            if not (child := os.fork()):
                if rank == 0:
                    pathlib.Path.write_bytes = die_halfway
                x = torch.zeros(1)
                fill[1](x)
                os._exit(int(x.item()))
            ranks.append(child)
            while not list(pathlib.Path(os.environ["FLYDSL_CACHE_DIR"]).glob(".locks/*")):
                time.sleep(0.01)  # the doomed rank takes the lock first
        print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in ranks])
    """
    done = python(script, tmp_path, env=os.environ | {"FLYDSL_LOG": "1"}, timeout=120)
    assert done.stdout == f"{[-9, *[7] * 7]}\n"
    assert done.stderr.count("compiled fill") == 2 and "damaged" not in done.stderr


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"arith", b"Arith")]
)
def test_a_damaged_entry_is_rebuilt(cache, compilations, damage):
    x = torch.ones(3)
    new_kernel()[1](x)
    (entry,) = cache.glob("*.mlir")
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    new_kernel()[1](x)
    assert x.tolist() == [4] * 3 and entry.read_bytes() == intact and "damaged" in compilations()[-1]


def test_an_unwritable_folder_costs_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLYDSL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    x = torch.ones(3)
    with pytest.warns(RuntimeWarning, match="set FLYDSL_CACHE_DIR"):
        new_kernel()[1](x)
    assert x.tolist() == [2] * 3


def test_run_only_refuses_to_compile(cache, monkeypatch):
    x = torch.ones(3)
    new_kernel()[1](x)
    monkeypatch.setenv("FLYDSL_RUN_ONLY", "1")
    new_kernel()[1](x)
    assert x.tolist() == [4] * 3
    with pytest.raises(fly.ToolchainError, match=r"FLYDSL_RUN_ONLY.*double for sm_90"):
        new_kernel()[1](x.half())


def test_dumps_one_numbered_file_for_each_stage(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_DUMP_DIR", str(tmp_path / "dump"))
    compiled = fly.compile(new_kernel(), torch.ones(3), target="gfx950")
    binary = compiled.binary
    files = sorted((tmp_path / "dump").glob("double-gfx950-*/*"))
    assert [file.name[0] for file in files] == list("001234")
    texts = [compiled.ir, compiled.schedule, compiled.mlir, compiled.llvm, compiled.asm]
    assert [file.read_text() for file in files[:5]] == texts
    assert files[5].read_bytes() == binary


def test_a_sweep_of_token_counts_compiles_once_or_twice(compilations):
    @fly.kernel
    def first_column(x, counts, tokens: int):
        x[tokens - 1, 0] = counts[tokens - 1]

    x = torch.zeros(4096, 64)
    counts = torch.arange(4096.0)
    for tokens in [*range(1, 70), *range(70, 4097, 61), 4096]:
        first_column[1](x[:tokens], counts, tokens)
        assert x[tokens - 1, 0] == tokens - 1
    assert len(compilations()) == 2 and "a new specialisation of tokens" in compilations()[1]


def test_a_launch_survives_garbage_collection(device):
    launch = new_kernel()[1]
    x = torch.ones(3, device=device)
    launch(x)
    gc.collect()
    launch(x)
    assert x.tolist() == [4] * 3


def test_the_same_program_gives_the_same_code_in_every_process(tmp_path):
    script = """
        import torch
        from flydsl import kernels
        kernels.kimi_k3_b1_route_sort(torch.zeros(1, 896), torch.zeros(896).bfloat16(), model_dim=8)
    """
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "FLYDSL_CACHE_DIR": str(tmp_path / seed)}
        python(script, tmp_path, env=environment)
    first, second = ({path.name: path.read_bytes() for path in (tmp_path / seed).glob("*.mlir")} for seed in "12")
    assert first and first == second


def test_an_assert_that_pytest_rewrote_does_not_make_a_kernel_retrace():
    @fly.kernel
    def checked(out, n: fly.Constexpr[int]):
        assert n == 8
        out[:n] = 1.0

    assert fly.compile(checked, torch.zeros(8), 8) is fly.compile(checked, torch.zeros(8), 8)
