"""The launches that `make test` emulated, and left for `make sweep` to assemble."""

import binaries
import pytest
import torch

import flydsl as fly
from flydsl.runtime.compiling.stages import Stages

PARTS = 64  # enough to keep every worker busy to the end


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_every_program_in_the_backlog_assembles(backlog, part):
    if backlog is None:
        pytest.skip("with no --backlog, each launch is assembled at once")
    for deferred in backlog.part(part, PARTS):
        deferred.check()


@pytest.mark.parametrize(("target", "disabled"), [("sm_90", "wgmma"), ("gfx942", "")])
def test_a_deferred_program_becomes_the_binary_that_it_would_have_been(target, disabled, tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_DISABLE", disabled)
    compiled = fly.compile(fly.kernel(lambda x: fly.store(x, 0, 1.0)), torch.zeros(1), target=target)
    backlog = binaries.Backlog(tmp_path)
    for test in ("the first", "another"):
        backlog.add(test, compiled)
    (deferred,) = backlog.part(0, 1)
    made = []
    monkeypatch.setattr(binaries, "check_binary", made.append)
    deferred.check()
    assert made == [compiled.binary]

    monkeypatch.setattr(Stages, "binary", None)
    with pytest.raises(TypeError, match=f"for {target} was launched by the first"):
        deferred.check()
