"""What a block of the direct kernels computes: some rows of a matrix times one vector, for one route or several.

Vectors are read and written unchecked, within masks that are known at compile time. A check would have a block wait
for a size or a stride, and at one token every such wait counts.
"""

from __future__ import annotations

from typing import NamedTuple

import flydsl as fly
from flydsl.kernels.activations import Activation
from flydsl.kernels.experts.projections import gates_and_ups
from flydsl.kernels.formats import fp8
from flydsl.kernels.formats.matrices import Matrices, Operand, Projection, Window, load_correction, load_window, product
from flydsl.kernels.formats.preshuffled import BAND, PATCH_DEPTH

STRETCH = PATCH_DEPTH  # of the depth, for each 32 threads of a block that streams


class Quantizing(NamedTuple):
    """How a vector becomes FP8 before it is multiplied."""

    dtype: fly.DType
    mx_rule: fp8.MxRule | None = None  # with none, it gets an f32 scale for each 128 values


class Vectors(NamedTuple):
    """A row of a matrix, or several. The matrix may be laid flat."""

    values: fly.Tensor
    scales: fly.Tensor | None  # if it is FP8 already
    rows: fly.Tile | int  # a scalar, or [N, 1]
    length: int
    quantizing: Quantizing | None = None
    loaded: Operand | None = None  # all of it, if that has been done ahead of time

    def elements(self, columns: fly.Tile) -> fly.Tile:
        where = (self.rows, columns) if self.values.ndim == 2 else self.rows * self.length + columns
        return fly.load(self.values, where, mask=columns < self.length, check=False)

    def load(self, start: fly.Tile | int, length: int) -> Operand:
        """A stretch of each, as a column [..., length, 1]."""
        if self.loaded:
            return self.loaded
        values = self.elements(start + fly.arange(length))
        scales = None
        if self.scales is not None:
            scales = self.scales[self.rows, start // fp8.BLOCK + fly.arange(length // fp8.BLOCK)]
        elif self.quantizing and self.quantizing.mx_rule:
            values, scales = fp8.quantize_mx(values, self.quantizing.dtype, self.quantizing.mx_rule)
        elif self.quantizing:
            *leading, _ = values.shape
            blocks, scales = fp8.quantize_blocks(values.reshape(*leading, -1, fp8.BLOCK), self.quantizing.dtype)
            values = blocks.reshape(values.shape)
            scales = scales[..., 0]
        return Operand(values[..., None], None if scales is None else scales[..., None])

    def room_to_quantize(self) -> Vectors | None:
        """Shared memory for a single vector that needs f32 scales. Else its waves would wait for them at each turn."""
        is_single = isinstance(self.rows, int) or not self.rows.shape
        if not is_single or self.scales is not None or not self.quantizing or self.quantizing.mx_rule:
            return None
        scales = fly.shared((1, fly.cdiv(self.length, fp8.BLOCK)))
        return Vectors(fly.shared((1, self.length), self.quantizing.dtype), scales, 0, self.length)

    def quantize_into(self, room: Vectors) -> None:
        assert room.scales is not None
        blocks = fly.arange(fly.cdiv(self.length, fp8.BLOCK))[:, None]
        columns = blocks * fp8.BLOCK + fly.arange(fp8.BLOCK)
        room.values[0, columns], room.scales[0, blocks] = fp8.quantize_blocks(self.elements(columns), room.values.dtype)


class Turns(NamedTuple):
    """How a block goes through the depth."""

    depth: int  # of each
    stages: int  # with none there is a single turn, whose weights go straight to registers


@fly.func
def multiply(projection: Projection[fly.Tensor], window: Window, vectors: Vectors, stages: int) -> fly.Tile:
    """[..., rows, 1], for the rows of the window, which moves through the whole depth."""
    correction = load_correction(projection, window.expert, window.part, window.every_row(), window.early)
    dtype = vectors.values.dtype
    if not stages:
        weights = load_window(projection, window._replace(is_staged=False), dtype)
        return correction.apply(product(weights, vectors.load(0, window.depth)))

    room = vectors.room_to_quantize()
    total = fly.zeros((*window.batch, window.rows, 1))
    for start in fly.range(0, projection.matrices.depth, window.depth, stages=stages):
        if room is not None and start == 0:  # and no sooner, so that the first weights are on their way
            vectors.quantize_into(room)
        weights = load_window(projection, window._replace(start=start), dtype)
        total = product(weights, (room or vectors).load(start, window.depth), total)
    return correction.apply(total)


class Share(NamedTuple):
    """What one block of gate_up computes."""

    expert: fly.Tile
    piece: fly.Tile  # of the route's activations, each `GateUp.height` long
    route: fly.Tile  # among those of all the tokens


class GateUp(NamedTuple):
    """What a block of gate_up is compiled for, and what it does.

    With no `bands`, it takes a band of gates and one of ups through the depth. Otherwise it streams that many of each
    through shared memory, a whole band at a time, and so keeps the token in registers.
    """

    matrices: Matrices
    activation: Activation
    quantizing: Quantizing | None
    turns: Turns
    bands: int = 0

    @property
    def height(self) -> int:
        """How many activations a block makes."""
        return BAND * max(self.bands, 1)

    @property
    def blocks(self) -> int:
        """For each route."""
        return fly.cdiv(self.matrices.outputs, self.height)

    def token(self, x: fly.Tensor, x_scales: fly.Tensor | None, row: fly.Tile | int) -> Vectors:
        """A block that holds the whole token loads it now, so that it arrives while the expert is being found."""
        width = self.matrices.depth
        token = Vectors(x, x_scales, row, width, self.quantizing)
        if self.bands:
            return token._replace(loaded=token.load(STRETCH * fly.arange(width // STRETCH)[:, None], STRETCH))
        return token if self.turns.stages else token._replace(loaded=token.load(0, self.turns.depth))

    def run(self, token: Vectors, w1: Projection[fly.Tensor], share: Share, hidden: fly.Tensor) -> None:
        """Writes the share to `hidden`, which is [routes, inner] laid flat.

        This releases `down`, which reads the routing early: so that must be complete, or published.
        """
        matrices = self.matrices
        first = share.piece * self.height
        if self.bands:
            parts = self._streamed(token, w1, share.expert, first)
        else:
            fly.release_dependents()
            rows = matrices.rows_per_output
            every_part = fly.arange(matrices.parts)[:, None, None]
            window = Window(share.expert, every_part, rows * first, 0, rows * BAND, self.turns.depth, cache="stream")
            parts = list(multiply(w1, window, token, self.turns.stages)[..., 0])
        result = self.activation(*gates_and_ups(matrices, parts)).to(hidden.dtype)
        outputs = first + fly.arange(self.height)
        inner = matrices.outputs
        fly.store(hidden, share.route * inner + outputs, result, mask=outputs < inner, check=False)

    @fly.func
    def _streamed(
        self, token: Vectors, w1: Projection[fly.Tensor], expert: fly.Tile, first_row: fly.Tile
    ) -> list[fly.Tile]:
        """A wave keeps its stretch of the token for every band, and waits for no other until all are done."""
        assert token.loaded is not None
        parts = self.matrices.parts
        stretches = self.matrices.depth // STRETCH
        stretch = fly.arange(stretches)[:, None, None]
        turns = parts * self.bands  # a band of gates, then one of ups, and so on
        sums = fly.shared((turns, BAND, stretches))
        # With more under way, the multiprocessors that memory serves last fall too far behind to catch up.
        for turn in fly.range(turns, stages=max(turns, 2), ahead=min(turns, 2)):
            if turn == self.bands - 1:  # any sooner, and the weights of `down` would hold these up
                fly.release_dependents()
            band_start = first_row + turn // parts * BAND
            window = Window(expert, turn % parts, band_start, STRETCH * stretch, BAND, STRETCH, cache="stream")
            weights = load_window(w1, window, token.values.dtype)
            sums[turn, fly.arange(BAND)[:, None], stretch] = product(weights, token.loaded)

        rows = fly.arange(self.height)
        totals = []
        for part in fly.static_range(parts):
            terms = sums[rows[:, None] // BAND * parts + part, rows[:, None] % BAND, fly.arange(stretches)]
            totals.append(load_correction(w1, expert, part, first_row + rows).apply(fly.sum(terms, axis=1)))
        return totals
