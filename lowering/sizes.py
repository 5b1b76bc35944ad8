"""Rounding sizes up, at compile time."""

from __future__ import annotations


def cdiv(size: int, unit: int) -> int:
    return -(-size // unit)


def next_multiple(size: int, unit: int) -> int:
    return cdiv(size, unit) * unit


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
