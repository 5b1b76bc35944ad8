"""The language's functions. Each checks its arguments and appends ops to the trace."""

from flydsl.tile import Tile  # noqa: F401  (it and the builtins refer to each other, and it must come first)
