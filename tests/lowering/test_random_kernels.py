import pytest
from random_kernels import check, model
from random_kernels.command import TARGETS, Worker
from random_kernels.shrink import shrink
from random_kernels.statements import generate


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(15, 30))])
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


def test_shrinking_keeps_a_valid_program_that_still_fails():
    text = next(each for each in map(generate, range(99)) if "fly.sum" in each and each.count("\n") > 50)
    smaller = shrink(text, lambda each: "fly.sum" in each)
    assert "fly.sum" in smaller and len(smaller) < len(text) / 3
    check.check(smaller, "sm_80")


def test_a_worker_that_dies_is_reported_and_replaced():
    worker = Worker()
    text = generate(3)
    dying = text + "else:\n    __name__ == 'model' or __import__('os')._exit(1)"
    assert worker.attempt(dying, "sm_80", ["cpu"]).startswith("Abort")
    assert worker.attempt(text, "sm_80", ["cpu"]) is None
    worker.pool.shutdown()
