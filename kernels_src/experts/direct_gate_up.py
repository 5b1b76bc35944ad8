"""The gate_up projection of the direct experts: a block's share of one route's activations."""

from __future__ import annotations

from typing import NamedTuple

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts.projections import Projection
from flydsl.kernels.formats.fp8 import quantize_mx
from flydsl.kernels.formats.mxfp4 import GROUP
from flydsl.kernels.formats.preshuffled import BAND, HALF_GROUPS, PATCH_DEPTH, Matrices, axes, scale_in_word

STRETCH = PATCH_DEPTH  # of the depth, for each 32 threads of a block that streams


class Share(NamedTuple):
    """What one block computes."""

    expert: fly.Tile
    piece: fly.Tile  # of the route's activations, each `GateUp.height` long
    route: fly.Tile  # among those of all the tokens


class GateUp(NamedTuple):
    """What a block is compiled for, and what it does.

    With no `bands`, it asks for a band of gates and one of ups at once, and holds them in registers. Otherwise it
    streams that many of each through shared memory, and decodes one while the next ones arrive.
    """

    matrices: Matrices
    activation: Activation
    quantized: fly.DType | None  # the type of MXFP8 that the token is converted to
    bands: int

    @property
    def height(self) -> int:
        """How many activations a block makes."""
        return BAND * max(self.bands, 1)

    @property
    def blocks(self) -> int:
        """For each route."""
        return self.matrices.rows // self.height

    def load_inputs(self, x: fly.Tensor, token: fly.Tile | int) -> fly.Tile:
        return fly.load(x, (token, fly.arange(self.matrices.depth)), check=False)

    def run(self, inputs: fly.Tile, projection: Projection[fly.Tensor], share: Share, hidden: fly.Tensor) -> None:
        """Writes the share to `hidden`, which is [routes, inner] laid flat.

        This releases `down`, which reads the routing early: so that must be complete, or published.
        """
        inner = self.matrices.rows
        first_row = share.piece * self.height
        rows = first_row + fly.arange(self.height)
        if self.bands:
            gate, up = self._streamed(inputs, projection, share.expert, first_row)
        else:
            gate, up = self._at_once(inputs, projection, share.expert, first_row)
        if projection.bias is not None:
            gate = gate + projection.bias[share.expert, rows]
            up = up + projection.bias[share.expert, inner + rows]
        places = share.route * inner + rows
        fly.store(hidden, places, self.activation(gate, up).to(hidden.dtype), check=False)

    def _as_multiplied(self, inputs: fly.Tile) -> tuple[fly.Tile, fly.Tile | None]:
        """The token, and its scales if it is quantised."""
        if self.quantized is None:
            return inputs, None
        return quantize_mx(inputs, self.quantized, "fit")

    def _at_once(
        self, inputs: fly.Tile, projection: Projection[fly.Tensor], expert: fly.Tile, first_row: fly.Tile
    ) -> list[fly.Tile]:
        assert projection.scales is not None
        fly.release_dependents()
        parts = fly.arange(2)[:, None]
        rows = self.matrices.stored_row(parts, first_row + fly.arange(BAND))
        weights, scales = self.matrices.mx_rows(projection.weights, projection.scales, expert, rows[:, :, None])
        inputs, input_scales = self._as_multiplied(inputs)
        return list(fly.dot(weights, inputs, a_scale=scales, b_scale=input_scales))

    @fly.func
    def _streamed(
        self, inputs: fly.Tile, projection: Projection[fly.Tensor], expert: fly.Tile, first_row: fly.Tile
    ) -> list[fly.Tile]:
        """A wave keeps its stretch of the token for every band, and waits for no other until all are done."""
        assert projection.scales is not None
        matrices = self.matrices
        stretches = matrices.depth // STRETCH
        inputs, input_scales = self._as_multiplied(inputs)
        inputs = inputs.reshape(stretches, -1, 1)
        if input_scales is not None:
            input_scales = input_scales.reshape(stretches, -1, 1)
        stretch, row, column = axes(stretches, BAND, STRETCH)
        all_words = matrices.scale_words(projection.scales)

        turns = 2 * self.bands  # a band of gates, then one of ups, and so on
        sums = fly.shared((turns, BAND, stretches))
        # With more under way, the multiprocessors that memory serves last fall too far behind to catch up.
        for turn in fly.range(turns, stages=turns, ahead=2):
            if turn == self.bands - 1:  # any sooner, and the weights of `down` would hold these up
                fly.release_dependents()
            part = turn % 2
            band_start = first_row + turn // 2 * BAND
            where = expert, part, band_start + row, stretch * STRETCH + column
            weights = fly.load(matrices.view(projection.weights), where, cache="stream")
            stored_band = matrices.stored_row(part, band_start) // BAND
            half, group = axes(2, HALF_GROUPS)
            words = all_words[expert, stored_band // 2, stretch[..., None], group, row[..., None]]
            scales = scale_in_word(words, stored_band % 2, half).reshape(stretches, BAND, STRETCH // GROUP)
            sums[turn, row, stretch] = fly.dot(weights, inputs, a_scale=scales, b_scale=input_scales)
        return self._add_stretches(sums)

    def _add_stretches(self, sums: fly.Tensor) -> list[fly.Tile]:
        """The gates and the ups, from their sums [turns, 16 rows, stretches]."""
        stretches = self.matrices.depth // STRETCH
        # A row goes to 8 neighbouring lanes, so that it is summed within a wave.
        layout = f"r{fly.cdiv(self.height, 4 * stretches)} t{stretches} t4, r{fly.cdiv(stretches, 8)} t8"
        rows = fly.arange(self.height)[:, None]
        totals = []
        for part in (0, 1):
            terms = sums[rows // BAND * 2 + part, rows % BAND, fly.arange(stretches)]
            totals.append(fly.sum(fly.with_layout(terms, layout), axis=1))
        return totals
