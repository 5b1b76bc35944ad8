"""Starts the `flydsl` command. It stands outside the package, to tell if AMD's FlyDSL has taken that one's place."""

import sys


def main() -> int:
    import flydsl as fly

    if not hasattr(fly, "Tile"):
        sys.exit(
            f"PROBLEM: `import flydsl` finds AMD's FlyDSL, in {fly.__path__[0]}, as both projects claim that name. "
            "To keep both: pip uninstall flydsl-tiles; reinstall AMD's version of flydsl with --force-reinstall "
            "--no-deps; and pip install this project's folder beside_aiter, which imports as flydsl_tiles"
        )
    from flydsl.cli import main as run

    return run()
