"""`fused_moe` from top-k ids, beside Triton and the time to read the weights."""

import argparse
from collections.abc import Callable, Sequence

import checkpoints
import models
import torch
from figures import optional, record
from models import Model
from timing import microseconds, read_floor, relative_error

import flydsl as fly
from flydsl import kernels

Inputs = Sequence[torch.Tensor]  # tokens, their routes' weights, and their ids

ACTIVATIONS = {"limited_silu": kernels.SiLU(10), "swiglu": kernels.SwiGLU()}  # the others have these names there too
COLD_BYTES = 1 << 30  # of weights, among which the calls take turns
CHECKED = 4  # tokens
MOST_CALLS = 64


def random_inputs(model: Model, tokens: int, skewed: bool) -> Inputs:
    scores = torch.rand(tokens, model.experts)
    if skewed:
        scores[::2] = scores[0].clone()
    x = torch.randn(tokens, model.width).to(getattr(torch, model.dtype))
    return x, torch.rand(tokens, model.routes), scores.topk(model.routes).indices.int()


def prepared(model: Model, layer: checkpoints.Layer) -> kernels.PreparedExperts:
    tensors = layer.gate_up.weights, layer.down.weights, layer.gate_up.scales, layer.down.scales
    return kernels.prepare_experts(*tensors, format=model.format, gated=model.gated)


class Comparison:
    """One model's table. A small model has several layers, so that no call finds its weights in a cache."""

    def __init__(self, name: str, model: Model, has_baseline: bool) -> None:
        self.table = f"{name}: tokens"
        self.model = model
        self._other_reductions = ("ordered", "atomic") if model.shows_reductions else ()
        self.layers = [checkpoints.random_layer(model)]
        count = min(fly.cdiv(COLD_BYTES, model.experts * self.layers[0].expert_bytes), MOST_CALLS)
        self.layers += [checkpoints.random_layer(model) for _ in range(count - 1)]
        self.ours = [prepared(model, layer) for layer in self.layers]
        self.theirs = []
        if has_baseline:
            with optional("Triton"):
                from baselines import experts as baseline

                self.theirs = [baseline.prepare(*layer, model.activation) for layer in self.layers]

    def precompile(self, counts: Sequence[int]) -> None:
        """On all cores, which the calls themselves would not use."""
        inputs = [random_inputs(self.model, tokens, skewed=False) for tokens in counts]

        def rehearse(number: int) -> None:
            for reduction in ("auto", *self._other_reductions):
                self._fused_moe(self.ours[0], inputs[number - 1], reduction)

        fly.precompile(rehearse, len(inputs), progress=False)
        if self.theirs:
            with optional("Triton"):
                from baselines import experts as baseline

                baseline.precompile(self.theirs[0], [self._for_triton(each) for each in inputs])

    def measure(self, tokens: int, skewed: bool) -> None:
        calls = MOST_CALLS if tokens == 1 else 32 if tokens <= 64 else 4
        torch.manual_seed(tokens)  # so that the routes, and with them the bytes, are the same in every run
        inputs = [random_inputs(self.model, tokens, skewed) for _ in range(calls)]
        self._ours("flydsl", inputs, "auto")
        touched = sum(len(ids.unique()) for *_, ids in inputs) * self.layers[0].expert_bytes // calls
        record(self.table, "Reading the weights", tokens, read_floor(touched, 4 if touched > 1 << 27 else 32))
        for reduction in self._other_reductions:
            self._ours(f'`reduction="{reduction}"`', inputs, reduction)
        if self.theirs:
            with optional("Triton"):
                self._triton(inputs)

    def _fused_moe(self, experts: kernels.PreparedExperts, inputs: Inputs, reduction: str) -> torch.Tensor:
        x, weights, ids = inputs
        activation = ACTIVATIONS.get(self.model.activation, self.model.activation)
        return kernels.fused_moe(x, experts, weights, ids, activation=activation, reduction=reduction)

    def _ours(self, row: str, inputs: list[Inputs], reduction: str) -> None:
        def call(index: int) -> torch.Tensor:
            return self._fused_moe(self.ours[index % len(self.ours)], inputs[index], reduction)

        self._time(row, call, inputs, self.ours[0].w1.dtype)

    def _for_triton(self, inputs: Inputs) -> Inputs:
        x, *routes = inputs
        return x.bfloat16() if self.model.format in models.FOUR_BITS else x, *routes

    def _triton(self, inputs: list[Inputs]) -> None:
        from baselines import experts as baseline

        inputs = [self._for_triton(each) for each in inputs]
        calls = [(self.theirs[index % len(self.theirs)], given) for index, given in enumerate(inputs)]
        setting = baseline.best_setting(calls)
        self._time("Triton", lambda i: baseline.experts(calls[i][0], setting, calls[i][1]), inputs, checkpoints.FP8)

    def _time(self, row: str, call: Callable[[int], torch.Tensor], inputs: list[Inputs], fp8: torch.dtype) -> None:
        time, out = microseconds(call, len(inputs), replays=9, cold=len(self.layers) > 1)
        layer = self.layers[(len(inputs) - 1) % len(self.layers)]
        expected = checkpoints.expected(self.model, layer, [part[-CHECKED:] for part in inputs[-1]], fp8)
        error = relative_error(out[-CHECKED:], expected)
        assert error < (0.03 if self.model.format == "fp8" else 0.01), f"{row} has an error of {error}"
        record(self.table, row, len(inputs[0][0]), time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=models.positive, metavar="COUNT", help="the same as --tokens")
    models.add_options(parser)
    options = parser.parse_args()
    chosen = models.chosen(parser, options)
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    for name, model in chosen.items():
        comparison = Comparison(name, model, has_baseline=not options.no_baseline)
        counts = options.counts or model.tokens
        comparison.precompile(counts)
        for tokens in counts:
            comparison.measure(tokens, options.skewed)
        del comparison  # so that the next has its memory


if __name__ == "__main__":
    main()
