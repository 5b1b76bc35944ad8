"""The first stage of the direct experts: a block's share of one route's activations."""

from __future__ import annotations

from typing import NamedTuple

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.formats.fp8 import quantize_mx
from flydsl.kernels.formats.mxfp4 import GROUP
from flydsl.kernels.formats.preshuffled import BAND, Matrices, axes

STRETCH = 256  # of the depth, for each 32 threads of a block that streams

Inputs = tuple[fly.Tile, fly.Tile | None]  # a token, and its scales if it is quantised


class GateUp(NamedTuple):
    """With no `bands`, a block asks for a band of gates and one of ups at once, and holds them in registers.

    Otherwise it streams that many of each through shared memory, and decodes one while the next ones arrive.
    """

    matrices: Matrices
    activation: Activation
    quantized: fly.DType | None
    bands: int

    @property
    def height(self) -> int:
        return BAND * max(self.bands, 1)

    @property
    def blocks(self) -> int:
        """For each route."""
        return self.matrices.rows // self.height

    def load_inputs(self, x: fly.Tensor, token: fly.Tile | int) -> fly.Tile:
        return fly.load(x, (token, fly.arange(self.matrices.depth)), check=False)

    def run(
        self,
        token: fly.Tile,
        w1: fly.Tensor,
        w1_scale: fly.Tensor,
        bias: fly.Tensor | None,
        expert: fly.Tile,
        part: fly.Tile,
        hidden: fly.Tensor,
        route: fly.Tile,
    ) -> None:
        """`hidden` is flat, and `route` counts every token's.

        This releases `down`, which reads the routing early: so that must be complete, or published.
        """
        first = part * self.height
        rows = part * self.height + fly.arange(self.height)
        gate, up = (self._streamed if self.bands else self._at_once)(token, w1, w1_scale, expert, first)
        if bias is not None:
            gate = gate + bias[expert, rows]
            up = up + bias[expert, self.matrices.rows + rows]
        fly.store(hidden, route * self.matrices.rows + rows, self.activation(gate, up).to(hidden.dtype), check=False)

    def _prepared(self, token: fly.Tile) -> Inputs:
        return (token, None) if self.quantized is None else quantize_mx(token, self.quantized, "R")

    def _at_once(
        self, token: fly.Tile, w1: fly.Tensor, w1_scale: fly.Tensor, expert: fly.Tile, first: fly.Tile
    ) -> list[fly.Tile]:
        fly.release_dependents()
        rows = self.matrices.stored_row(fly.arange(2)[:, None], first + fly.arange(BAND))
        weights, scales = self.matrices.mx_rows(w1, w1_scale, expert, rows[:, :, None])
        inputs, factors = self._prepared(token)
        return list(fly.dot(weights, inputs, a_scale=scales, b_scale=factors))

    @fly.func
    def _streamed(
        self, token: fly.Tile, w1: fly.Tensor, w1_scale: fly.Tensor, expert: fly.Tile, first: fly.Tile
    ) -> list[fly.Tile]:
        """A wave keeps its stretch of the token for every band, and waits for no other until all are done."""
        matrices = self.matrices
        stretches = self.matrices.depth // STRETCH
        turns = 2 * self.bands
        inputs, factors = (t if t is None else t.reshape(stretches, -1, 1) for t in self._prepared(token))
        assert inputs is not None
        stretch, row, column = axes(stretches, BAND, STRETCH)
        words = matrices.scale_words(w1_scale)
        sums = fly.shared((turns, BAND, stretches))
        # With more under way, the multiprocessors that memory serves last fall too far behind to catch up.
        for turn in fly.range(turns, stages=turns, ahead=2):
            if turn == self.bands - 1:  # any sooner, and the next stage's weights would hold these up
                fly.release_dependents()
            part = turn % 2
            start = turn // 2 * BAND
            at = expert, part, first + start + row, stretch * STRETCH + column
            weights = fly.load(matrices.view(w1), at, cache="stream")
            band = matrices.stored_row(part, first + start) // BAND
            half, group = axes(2, 4)
            loaded = words[expert, band // 2, stretch[..., None], group, row[..., None]]
            scales = matrices.scale_in(loaded, band % 2, half).reshape(stretches, BAND, STRETCH // GROUP)
            sums[turn, row, stretch] = fly.dot(weights, inputs, a_scale=scales, b_scale=factors)
        # Each row is summed within a wave.
        layout = f"r{fly.cdiv(self.height, 4 * stretches)} t{stretches} t4, r{fly.cdiv(stretches, 8)} t8"
        rows = fly.arange(self.height)[:, None]
        parts = (sums[rows // BAND * 2 + part, rows % BAND, fly.arange(stretches)] for part in (0, 1))
        return [fly.sum(fly.with_layout(each, layout), axis=1) for each in parts]
