"""Rounding sizes up, on the host."""


def next_power_of_two(size: int) -> int:
    """A kernel that is compiled for such a bound, and not for the size itself, is compiled seldom."""
    return 1 << (size - 1).bit_length()
