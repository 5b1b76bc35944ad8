"""The manual's code runs, its commands parse, and its links lead somewhere.

A Python block that cannot run here stands directly under `<!-- not run: why -->`, and is only compiled.
"""

import argparse
import itertools
import re
import runpy
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from markdown_it import MarkdownIt

import flydsl as fly
from flydsl.cli import main
from flydsl.runtime.torch_ops.ops import DEFINITIONS
from flydsl.runtime.tuning.dispatch import OPERATORS

ROOT = Path(__file__).parents[2]
PAGES = {
    path: MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
}


def blocks(page, *languages):
    """Each with whether it is meant to run."""
    pairs = zip([None, *PAGES[page]], PAGES[page])
    return [
        (token, not (before and before.content.startswith("<!-- not run: ")))
        for before, token in pairs
        if token.type == "fence" and token.info in languages
    ]


def spans(page):
    return [child for token in PAGES[page] for child in token.children or ()]


def anchors(page):
    """As GitHub makes them."""
    titles = [title for before, title in zip(PAGES[page], PAGES[page][1:]) if before.type == "heading_open"]
    texts = ("".join(child.content for child in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def each_page(wanted=lambda page: True):
    return pytest.mark.parametrize("page", [page for page in PAGES if wanted(page)], ids=lambda page: page.stem)


@each_page(lambda page: any(runs for _, runs in blocks(page, "python")))
def test_python_blocks_run(page, tmp_path, monkeypatch, capsys):
    import flydsl.kernels  # noqa: F401  (so that the shipped operators outlast the patches below)

    source = ""
    for block, runs in blocks(page, "python"):
        if runs:  # at the page's own line numbers, for the sake of a traceback
            source += "\n" * (block.map[0] + 1 - source.count("\n")) + block.content
    (script := tmp_path / f"{page.stem}.py").write_text(source, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with mock.patch.dict(DEFINITIONS), mock.patch.dict(OPERATORS):
        runpy.run_path(str(script), run_name="__main__")

    def without_numbers(text):  # which depend on the file's length, on ptxas and on tuning
        return re.sub(r"\S*\.py:\d+| *\d[\d,]*", "", text)

    printed = without_numbers(capsys.readouterr().out)
    for (before, _), (block, _) in itertools.pairwise(blocks(page, "python", "text")):
        if block.info == "text" and block.map[0] == before.map[1] + 1:  # what the block above it prints
            assert without_numbers(block.content) in printed


def test_blocks_that_do_not_run_are_few_and_well_formed():
    left_out = [(page, block) for page in PAGES for block, runs in blocks(page, "python") if not runs]
    assert len(left_out) <= 3
    for page, block in left_out:
        compile(block.content, page, "exec")


@each_page()
def test_links_resolve(page):
    for link in (span.attrs.get("href") or span.attrs.get("src") for span in spans(page)):
        if link and "://" not in link:
            name, _, anchor = link.partition("#")
            path = (page.parent / name).resolve() if name else page
            assert path.exists(), link
            assert not anchor or anchor in anchors(path), link


@each_page()
def test_names_of_the_language_exist(page):
    code = " ".join(span.content for span in spans(page) if span.type == "code_inline")
    assert set(re.findall(r"\bfly\.(\w+)", code)) <= set(fly.__all__)


def test_commands_parse(monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def only_parse(parser, arguments):
        parse(parser, arguments)
        return argparse.Namespace(run=lambda options: 0)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", only_parse)
    scripts = [block.content for page in PAGES for block, _ in blocks(page, "sh", "bash", "shell")]
    lines = [shlex.split(line, comments=True) for script in scripts for line in script.replace("\\\n", "").splitlines()]
    commands = [words[1:] for words in lines if words[:1] == ["flydsl"]]
    assert len(commands) > 10
    for command in commands:
        assert main(command) == 0
        assert all((ROOT / word).exists() for word in command if word.startswith("examples/")), command


def test_the_architecture_page_quotes_what_the_compiler_makes(tmp_path):
    page = ROOT / "docs" / "architecture.md"
    (tmp_path / "centre.py").write_text(blocks(page, "python")[0][0].content)
    compiled = runpy.run_path(str(tmp_path / "centre.py"))["compiled"]
    for (block, _), stage in zip(blocks(page, "text"), ("ir", "schedule", "mlir", "asm"), strict=True):
        for line in block.content.splitlines():
            assert line.partition("…")[0].strip() in getattr(compiled, stage)
