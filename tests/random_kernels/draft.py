"""A program as far as it is written. NumPy runs each line as it is added, which gives each variable's type."""

import contextlib
import itertools
import math
import random

from . import formats, memory
from .data import for_numpy

_SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 13, 16, 16, 17, 24, 31, 32, 32, 33, 48, 64, 65, 96, 100, 128, 256, 515)
_COMMON_TYPES = ("f32", "f32", "f32", "i32", "i32", "i32", "bf16", "bf16", "f16", "i64", "u32")
_FOOTER = """
if __name__ == "__main__":
    from tests.random_kernels.check import check_file

    check_file(__file__)
"""


class Draft:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.threads = self.pick((32, 64, 64, 96, 128, 128, 128, 192, 256, 256, 384, 512, 1024))
        self.options = self.weighted({"": 6, ", dependent_launch=True": 3, ", blocks_per_sm=2": 1})
        self.blocks = self.pick((1, 2, 3))
        self.room = min(self.threads * self.pick((1, 2, 4, 8)), 2048)  # the most elements in a tile
        self.names = memory.namespace()
        self.lines = []
        self.arguments = {}
        self.tiles = []  # the variables in scope
        self.unread = set()
        self.counters = []  # small scalars, which nothing assigns to
        self.scratch = []  # tensors that a block both reads and writes: a name, leading indices, and a shape
        self.enclosing = []  # the kinds of the statements that are open
        self._numbers = itertools.count()
        self.write("block = fly.block_id(0)")
        self.counters.append("block")

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def fresh(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def value(self, text):
        return eval(text, self.names)

    def write(self, line, run=True):
        self.lines.append("    " * (len(self.enclosing) + 1) + line)
        if run:
            exec(line, self.names)

    def let(self, text):
        name = self.fresh("v")
        self.write(f"{name} = {text}")
        self.tiles.append(name)
        self.unread.add(name)
        return name

    def read(self, accept=lambda tile: True):
        """A variable whose value is acceptable, if there is one. Results that nothing has used yet come first."""
        found = [name for name in self.tiles if accept(self.names[name])]
        unread = [name for name in found if name in self.unread]
        if not found:
            return None
        name = self.pick(unread if unread and self.chance(0.7) else found)
        self.unread.discard(name)
        return name

    @contextlib.contextmanager
    def inside(self, header, kind):
        self.write(f"{header}:", run=False)
        lists = (self.tiles, self.counters, self.scratch, self.enclosing)
        lengths = [len(each) for each in lists]
        self.enclosing.append(kind)
        yield
        for each, length in zip(lists, lengths):
            del each[length:]

    def dtype(self, among=formats.ALL):
        return self.pick([*among, *(name for name in _COMMON_TYPES * 2 if name in among)])

    def shape(self, rank=None):
        sizes = []
        for _ in range(self.pick((1, 1, 2, 2, 2, 2, 3, 3, 4)) if rank is None else rank):
            sizes.append(self.pick([size for size in _SIZES if size * math.prod(sizes) <= self.room]))
        return tuple(self.random.sample(sizes, len(sizes)))

    def stages(self):
        return f"stages={self.pick((1, 2, 2, 3, 3, 4, 6))}" + f", ahead={self.between(1, 3)}" * self.chance(0.25)

    def scalar(self, value):
        name = self.fresh("n")
        self.arguments[name] = value
        self.names[name] = for_numpy(value)
        return name

    def tensor(self, dtype, shape, fill, tidy=0.5, order=None):
        """A new argument. One that is `tidy` has rows that start at multiples of 16 bytes."""
        is_tidy = self.chance(tidy)
        pairs = dtype == "f4e2m1"
        if order is None or pairs:
            order = (
                range(len(shape)) if pairs or self.chance(0.7) else self.random.sample(range(len(shape)), len(shape))
            )
        unit = 128 // formats.bits(dtype) if is_tidy else 1 + pairs
        shape = (*shape[:-1], shape[-1] + shape[-1] % 2) if pairs else tuple(shape)
        strides = [0] * len(shape)
        stride = 1 if is_tidy or pairs else self.pick((1, 1, 1, 2, 3))
        for axis in reversed(order):
            strides[axis] = stride
            stride = -(-stride * shape[axis] // unit) * unit + unit * self.pick((0, 0, 1))
        name = self.fresh("out" if fill == "poison" else "x")
        self.arguments[name] = (
            dtype,
            shape,
            tuple(strides),
            unit * self.pick((0, 0, 1, 3)),
            fill,
            self.between(0, 999),
        )
        self.names[name] = for_numpy(self.arguments[name])
        return name

    def text(self):
        return "\n".join(
            [
                "import flydsl as fly\n\n",
                f"@fly.kernel(threads={self.threads}{self.options})",
                f"def kernel({', '.join(self.arguments)}):",
                *self.lines,
                f"\n\nBLOCKS = {self.blocks}",
                "ARGUMENTS = {  # a tensor's type, shape, strides, offset, contents and their seed",
                *(f"    {name!r}: {value!r}," for name, value in self.arguments.items()),
                "}",
                _FOOTER,
            ]
        )
