"""Ceilings on what AMD's main loops do. They are counts of instructions, and not times."""

import amd_subjects
import pytest
from hot_loops import Loop, loops_in, main_loop

# Triton 3.9's instructions for each of `amd_subjects.TILES`, as `benchmarks/amd_loops.py` prints them.
TRITON = {"gfx942": (130, 306, 566, 676), "gfx950": (112, 156, 404, 506)}
# What some kernels are allowed, by their subject and name.
EXCEPTIONS = {
    ("int4_matmul.py", "product"): {"narrow_loads": 4},  # a lane's scales and zero points are single numbers
    ("kimi_k3", "project"): {"drains": 1},  # one iteration also loads the addends, under an `if`
    ("deepseek_v4", "attend"): {"drains": 1},  # between the arms of an `if`, which load from one cache or the other
}


def assert_is_lean(kernel, narrow_loads=0, drains=0):
    loop = main_loop(kernel.asm)
    assert (loop.spills, kernel.spilled_bytes) == (0, 0), kernel.name
    assert loop.narrow_loads <= narrow_loads and loop.drains <= drains, (kernel.name, loop)
    assert amd_subjects.conflicts(kernel) == 1, kernel.name


@pytest.mark.parametrize("index", range(len(amd_subjects.TILES)))
@pytest.mark.parametrize("target", amd_subjects.TARGETS)
def test_the_examples_have_no_more_instructions_than_triton(target, index):
    kernel = amd_subjects.with_tile(*amd_subjects.TILES[index], target)
    assert 0 < main_loop(kernel.asm).instructions <= TRITON[target][index]
    assert_is_lean(kernel)


@pytest.mark.sweep
@pytest.mark.parametrize("subject", amd_subjects.SUBJECTS)
@pytest.mark.parametrize("target", amd_subjects.TARGETS)
def test_no_loop_of_products_spills_or_stalls(target, subject):
    kernels = amd_subjects.with_looped_products(subject, target, tokens=(16, 2048))
    looped = [kernel for kernel in kernels if (loop := main_loop(kernel.asm)) and loop.products]
    assert looped
    for kernel in looped:
        assert_is_lean(kernel, **EXCEPTIONS.get((subject, kernel.name), {}))


LOAD = "buffer_load_dwordx4 v[0:3], v4, s[0:3], 0 offen"
MFMA = "v_mfma_f32_16x16x4_f32 v[0:3], v4, v5, 0"
WAIT = "s_waitcnt vmcnt(0)"
SKIP = "s_cbranch_scc0 .LBB0_2"


def counted(listing):
    return loops_in("\n".join(f"s_nop 0; {listing}; s_endpgm".split("; ")))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{LOAD}; {MFMA}; {WAIT}", Loop(4, 1, 1, 0, 0, 0)),
        (f"{LOAD}; {WAIT}; {MFMA}", Loop(4, 1, 1, 0, 0, 1)),
        (f"{WAIT}; {MFMA}; {LOAD}", Loop(4, 1, 1, 0, 0, 1)),
        (f"{LOAD}; s_waitcnt vmcnt(1); {MFMA}", Loop(4, 1, 1, 0, 0, 0)),
        (f"{SKIP}; {LOAD}; s_branch .LBB0_3; .LBB0_2:; {WAIT}; .LBB0_3:; {MFMA}", Loop(6, 1, 1, 0, 0, 0)),
        (f"{LOAD}; {SKIP}; {MFMA}; .LBB0_2:; {WAIT}", Loop(5, 1, 1, 0, 0, 1)),
        ("s_cbranch_scc0 .LBB0_2; ds_read_u16 v0, v1; .LBB0_2:; scratch_load_dword v0, off", Loop(4, 0, 0, 1, 1, 0)),
    ],
)
def test_the_counter_sees_each_fault(body, expected):
    assert counted(f".LBB0_1:; {body}; s_cbranch_scc1 .LBB0_1") == [expected]


def test_the_counter_takes_the_inner_of_two_loops():
    listing = f".LBB0_1:; {LOAD}; .LBB0_2:; {MFMA}; s_cbranch_scc1 .LBB0_2; s_cbranch_scc1 .LBB0_1"
    assert counted(listing) == [Loop(2, 1, 0, 0, 0, 0)]
