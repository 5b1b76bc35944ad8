"""Runs the benchmarks on the GPU at hand, and writes their tables and a plot."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import figures
import models

HERE = Path(__file__).parent
BENCHMARKS = (
    "kimi_k3_batch1", "experts", "routing", "latent_projection", "decode_step", "deepseek",
    "attention", "decoder", "examples", "inference", "dense", "host", "eager",
)  # fmt: skip
_DESCRIBE = "import torch; print(f'{torch.cuda.get_device_name()}, torch {torch.__version__}')"


def measure(name: str, folder: Path, arguments: list[str]) -> bool:
    """Each has a process of its own, and so all of the GPU's memory. One that fails leaves no table."""
    log = folder / f"{name}.jsonl"
    partial = folder / f"{name}.partial"
    log.unlink(missing_ok=True)
    partial.write_text("")
    command = [sys.executable, HERE / f"{name}.py", *(arguments if name == "experts" else [])]
    if subprocess.run(command, env=os.environ | {figures.LOG: str(partial)}).returncode:
        return False
    partial.replace(log)
    return True


def claim(folder: Path, machine: str) -> None:
    """A folder has the figures of one machine."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (label := folder / "machine.txt").exists() or label.read_text() != machine:
        for name in BENCHMARKS:
            (folder / f"{name}.jsonl").unlink(missing_ok=True)
    label.write_text(machine)


def report(folder: Path, into_docs: bool) -> None:
    machine = (folder / "machine.txt").read_text().strip()
    logs = [folder / f"{name}.jsonl" for name in BENCHMARKS]
    results = {log.stem: figures.read(log) for log in logs if log.exists()}
    tables = {name: figures.markdown(found) for name, found in results.items()}
    sections = (f"## {name}\n\n{text}\n" for name, text in tables.items())
    (folder / "results.md").write_text("\n".join([f"# {machine}\n", *sections]))
    import plot  # only now, so that the tables do not depend on matplotlib

    plot.draw([figure for found in results.values() for figure in found], machine, folder / "speed.svg")
    if "decoder" in results:
        plot.draw_layers(results["decoder"], machine, folder / "layer.svg")
    print(f"wrote results.md and its pictures in {folder}")
    if into_docs:
        page = HERE.parent / "docs" / "performance.md"
        marked = re.compile(r"<!-- (\w+) -->\n(.*?)\n<!-- end -->", re.DOTALL)
        page.write_text(
            marked.sub(lambda m: f"<!-- {m[1]} -->\n{tables.get(m[1], m[2])}\n<!-- end -->", page.read_text())
        )
        if results.keys() >= plot.BENCHMARKS:
            shutil.copy(folder / "speed.svg", page.parent)
        if "decoder" in results:
            shutil.copy(folder / "layer.svg", page.parent)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(BENCHMARKS)}")
    parser.add_argument("--output", type=Path, default=HERE.parent / "build" / "bench", metavar="FOLDER")
    parser.add_argument("--report-only", action="store_true", help="use the figures that the folder has")
    parser.add_argument("--docs", action="store_true", help="also put the tables and the plot in docs/")
    models.add_options(parser)
    options = parser.parse_args()
    models.chosen(parser, options)
    for_experts = models.arguments(options)
    if for_experts and options.docs:
        parser.error("--docs needs the whole table of experts, so it takes none of that benchmark's options")
    names = options.names or (["experts"] if for_experts else BENCHMARKS)
    failed = []
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark called {min(unknown)}: there are {', '.join(BENCHMARKS)}")
    if not options.report_only:
        machine = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True)
        if machine.returncode:
            parser.error(f"the benchmarks need torch and a GPU: {machine.stderr.strip().splitlines()[-1]}")
        claim(options.output, machine.stdout)
        failed = [name for name in names if not measure(name, options.output, for_experts)]
    elif not (options.output / "machine.txt").exists():
        parser.error(f"{options.output} has no figures")
    report(options.output, options.docs)
    if failed:
        print(f"these failed, so their tables are missing: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
