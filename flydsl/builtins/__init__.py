"""The language's functions. Each checks its arguments and appends ops to the trace."""

import flydsl.tile  # noqa: F401  (Tile and the builtins refer to each other, and Tile must come first)
