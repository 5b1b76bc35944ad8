"""Which digits of a layout's axis come from a lane's number, and which from a wave's."""

from __future__ import annotations

from flydsl.layouts import Factors, split_at_wave


def lane_factors(factors: Factors, wave: int) -> Factors:
    return tuple(factor for factor in split_at_wave(factors, wave) if 0 < factor.stride < wave)


def wave_factors(factors: Factors, wave: int) -> Factors:
    return tuple(factor for factor in split_at_wave(factors, wave) if factor.stride >= wave)


def lane_distances(lanes: Factors) -> list[int]:
    """For each bit of these factors, how far apart two lanes are that differ only in it."""
    return [factor.stride << bit for factor in lanes for bit in range(factor.size.bit_length() - 1)]
