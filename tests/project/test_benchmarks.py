"""The benchmark of experts, on the emulator and with nothing timed."""

import argparse
import importlib
from pathlib import Path

import pytest
import torch

OPTIONS = [
    "--format mxfp4 --activation swiglu",
    "--format fp8 --skewed",
    "--format int4 --group 64",
    pytest.param("--format nvfp4 --activation gelu", marks=pytest.mark.sweep),
    pytest.param("--format f16 --ungated --activation relu2", marks=pytest.mark.sweep),
]


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("experts")


def parsed(models, words):
    parser = argparse.ArgumentParser()
    models.add_options(parser)
    return parser, parser.parse_args(words)


@pytest.mark.parametrize("options", OPTIONS)
def test_any_shape_is_checked_against_its_reference(benchmark, options, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "microseconds", lambda call, calls, **_: (1.0, call(calls - 1)))
    monkeypatch.setattr(benchmark, "read_floor", lambda size, calls: size)
    monkeypatch.setattr(benchmark, "COLD_BYTES", 1)
    parser, given = parsed(benchmark.models, f"--shape 2 2 128 128 {options}".split())
    ((name, model),) = benchmark.models.chosen(parser, given).items()
    comparison = benchmark.Comparison(name, model, has_baseline=False)
    comparison.measure(2, given.skewed)
    size = sum(tensor.nbytes for each in comparison.layers[0] for tensor in each if isinstance(tensor, torch.Tensor))
    assert f"Reading the weights | 2: {size:,}" in capsys.readouterr().out

    comparison.layers = [benchmark.checkpoints.random_layer(model)]
    with pytest.raises(AssertionError, match="flydsl has an error"):
        comparison.measure(2, given.skewed)


def test_options_are_handed_on_whole(benchmark):
    models = benchmark.models
    _, given = parsed(models, ["--models", "by experts", "glm", "--tokens", "1", "7", "--no-baseline", "--group", "64"])
    assert parsed(models, models.arguments(given))[1] == given


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--shape 2 4 64 64", "only 2 experts"),
        ("--shape 4 2 64 48 --format mxfp4", "multiples of 32"),
        ("--models llama", "no model has 'llama'"),
        ("--models gpt --ungated", "needs a gate"),
        ("--models glm --group 64", "is for --format int4"),
    ],
)
def test_options_that_describe_no_model(benchmark, options, complaint, capsys):
    with pytest.raises(SystemExit):
        benchmark.models.chosen(*parsed(benchmark.models, options.split()))
    assert complaint in capsys.readouterr().err
