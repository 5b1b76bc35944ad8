import pytest
from random_kernels import check, model
from random_kernels.command import TARGETS
from random_kernels.statements import generate


@pytest.mark.parametrize("seed", range(45))
def test_a_random_kernel_agrees_with_numpy(seed):
    check.check(generate(seed), TARGETS[seed % len(TARGETS)])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_a_random_kernel_agrees_with_numpy_on_the_gpu(seed):
    check.check(generate(seed), check.fly.target_of("cuda"), ["cuda"])


def test_a_disagreement_is_noticed(monkeypatch):
    monkeypatch.setattr(model, "arange", lambda *bounds, usual=model.arange: usual(*bounds) + 1)
    with pytest.raises(check.Mismatch, match=r"on cpu, \d+ in out"):
        check.check(generate(3), "sm_80")
