"""Gives `Tile` the builtins that its methods and operators stand for."""

from flydsl.builtins import arithmetic, casts, indexing, matmul, powers, shapes
from flydsl.tile import Methods, Tile


def install() -> None:
    Tile._methods = Methods(
        unary=arithmetic.unary,
        binary=arithmetic.binary,
        compare=arithmetic.compare,
        invert=arithmetic.invert,
        round=arithmetic.round,
        power=powers.power,
        dot=matmul.dot,
        convert=casts.convert,
        reinterpret=casts.reinterpret,
        reshape=shapes.reshape,
        permute=shapes.permute,
        subscript=indexing.subscript,
    )
