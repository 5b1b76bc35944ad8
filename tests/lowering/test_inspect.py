"""Seeing into the compiler: reports, line tables, and pictures of layouts."""

import inspect
import re
import shlex
import sys
from xml.etree import ElementTree

import pytest
import torch

import flydsl as fly
from flydsl.cli import main
from flydsl.lowering.nvidia import assembler


@fly.kernel
def turn(x, out):
    rows = fly.arange(64)[:, None]
    cols = fly.arange(64)
    tile = x[rows, cols]
    out[rows, cols] = tile.T


def compiled(target):
    return fly.compile(turn, *torch.empty(2, 64, 64).half().clone(), target=target)


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_the_report_gives_resources_widths_and_conversions_by_line(target):
    kernel = compiled(target)
    first = inspect.getsourcelines(turn.__wrapped__)[1]
    assert 16 <= kernel.registers <= 128 and kernel.spilled_bytes == 0
    heading, load, store = re.split(r"\n  (?=test_inspect)", kernel.report)
    assert f"{kernel.registers} registers" in heading and f"{kernel.shared_bytes:,} bytes shared" in heading
    assert load.startswith(f"test_inspect.py:{first + 4} ") and "4 × loads 16 bytes of x" in load
    assert re.search(r"f16\[64, 64\] from '.*' to '.*' through shared memory", store) and "16 bytes of out" in store


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_binaries_have_line_tables(target):
    kernel = compiled(target)
    first = inspect.getsourcelines(turn.__wrapped__)[1]
    assert (
        re.search(rf"\.loc\s+\d+ {first + 4} ", kernel.asm)
        and "debug" not in re.findall(r"\.\w*target.*", kernel.asm)[0]
    )
    assert b".debug_line" in kernel.binary and b"test_inspect.py" in kernel.binary


def test_spills_and_idle_stages_are_reported():
    @fly.kernel(max_registers=24)
    def heavy(x):
        total = fly.zeros(8192)
        for row in fly.range(x.shape[0], stages=3):
            x[row, fly.arange(8192)] = total = total + x[row, fly.arange(8192)]

    kernel = fly.compile(heavy, torch.empty(4, 8192))
    assert kernel.registers <= 24 and kernel.spilled_bytes > 0 and "stages nothing" in kernel.report


def test_the_command_shows_each_stage(capsys):
    for stage, expected in [
        ("report", "stores 4 bytes of topk_ids"),
        ("ir", "kernel route_sort("),
        ("asm", "s_endpgm"),
    ]:
        assert main(["inspect", "kimi_k3_route_sort", "--target", "gfx942", "--stage", stage]) == 0
        assert expected in capsys.readouterr().out
    assert main(["inspect", "kimi_k3_route_sort", "--kernel", "sort"]) == 1
    assert "there are route_sort" in capsys.readouterr().err


def test_a_ptxas_that_lacks_the_target_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setattr(assembler, "processor", lambda target: "sm_10")
    kernel = fly.compile(fly.kernel(lambda x: fly.store(x, 0, 1.0)), torch.zeros(1), target="sm_70")
    with pytest.raises(fly.ToolchainError, match="ptxas does not support sm_70: pip install"):
        _ = kernel.report


def cells(picture):
    return [" ".join(group.itertext()) for group in ElementTree.fromstring(picture).findall("{*}g")]


def test_a_picture_names_the_thread_and_register_of_each_element(tmp_path, capsys):
    picture = fly.draw_layout("r2 t8@4, t4@1 r2")  # the result of mma.m16n8k16
    assert cells(picture._repr_svg_()) == [
        f"t{row % 8 * 4 + column // 2} r{row // 8 * 2 + column % 2}" for row in range(16) for column in range(8)
    ]
    assert cells(fly.draw_layout("t7 r5"))[-1] == "t6 r4" and len(cells(fly.draw_layout("t2, t2, r3"))) == 12
    assert len(cells(fly.draw_layout("r999999999, t1024"))) == 128 * 128
    assert main(["layout", "t4 r2", "-o", str(tmp_path / "a.svg")]) == 0
    assert (tmp_path / "a.svg").read_text() == fly.draw_layout("t4 r2")
    assert main(["layout", "x4"]) == 1 and "cannot read the layout" in capsys.readouterr().err


SCRIPT = """
import sys, torch, flydsl as fly

@fly.kernel
def fill(out):
    out[0] = 1.0

def warm(device, tokens, size):
    fill[1](torch.zeros(size, device=device))

if __name__ == "__main__":
    print("given", sys.argv[1:])
    fill[1](torch.zeros(1))
"""


@pytest.mark.parametrize("name", ["my kernel.py", "it's.py", 'a "b".py', "a:b/c.py", "v1.2.py", "LOUD.PY", "größe.py"])
def test_a_path_needs_no_quotes(tmp_path, monkeypatch, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["inspect", name]) == 0
    assert main(["inspect", f"{name} one 'two words' three.py", "--target", "GFX950"]) == 0
    assert main(["inspect", shlex.join([name, "quoted"])]) == 0
    out = capsys.readouterr().out
    assert all(f"given {words}" in out for words in ([], ["one", "two words", "three.py"], ["quoted"]))
    assert main(["build", f"{name}:warm size=4", "--import", name, "--target", "gfx950", "-o", "my bundle"]) == 0
    assert main(["build", "--rebuild", "my bundle"]) == 0
    assert capsys.readouterr().out.count("1 kernel for gfx950") == 2


def test_an_absent_file_is_named_whole(capsys):
    assert main(["inspect", "no such.py"]) == 1
    assert "there is no file no such.py" in capsys.readouterr().err
