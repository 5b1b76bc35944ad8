"""An edit recompiles every stage that it can reach, and no other."""

import dataclasses
import functools
import importlib.util
import logging
import re
from pathlib import Path

import pytest
import torch

import flydsl as fly
from flydsl.lowering import pipeline
from flydsl.runtime.compiling import keys

ROOT = Path(__file__).parents[2]


def new_kernel(**options):
    @fly.kernel(**options)
    def double(x):
        x[0:64] = 2 * x[0:64]

    return double


@pytest.fixture
def compiled_stages(cache, caplog):
    """Takes a kernel to a binary as a new process would, and returns the stages that were not in the cache."""
    caplog.set_level(logging.INFO, "flydsl")

    def compile_afresh(**options):
        caplog.clear()
        assert fly.compile(new_kernel(**options), torch.empty(64), target="sm_90").binary
        return re.findall(r"compiled double for sm_90 \((\w+)\)", caplog.text)

    assert compile_afresh() == ["mlir", "asm", "binary"]
    return compile_afresh


@pytest.fixture
def edit(monkeypatch):
    """Has the keys see a comment at the end of a file."""

    def add_comment(name):
        edited = (ROOT / name).resolve(strict=True)
        usual = keys._file_digest
        monkeypatch.setattr(keys, "_file_digest", lambda path: "edited" if path.resolve() == edited else usual(path))
        monkeypatch.setattr(keys, "source_digest", functools.cache(keys.source_digest.__wrapped__))

    return add_comment


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("runtime/emulator/__init__.py", []),
        ("kernels_src/__init__.py", []),
        ("flydsl/builtins/__init__.py", []),
        ("lowering/plan/__init__.py", ["mlir"]),
        ("lowering/emit/__init__.py", ["mlir"]),
        ("flydsl/ir/__init__.py", ["mlir", "asm"]),
        ("lowering/binary/codegen.py", ["mlir", "asm"]),
        ("lowering/nvidia/assembler.py", ["mlir", "asm", "binary"]),
    ],
)
def test_an_edit_that_changes_no_result_recompiles_only_its_own_stages(compiled_stages, edit, name, stages):
    edit(name)
    assert compiled_stages() == stages


@pytest.mark.parametrize("changes", [{"max_registers": 32}, {"threads": 256}], ids=str)
def test_the_same_text_with_other_launch_attributes_is_other_assembly(compiled_stages, edit, monkeypatch, changes):
    usual = pipeline.lower
    monkeypatch.setattr(pipeline, "lower", lambda *arguments: dataclasses.replace(usual(*arguments), **changes))
    edit("lowering/plan/__init__.py")
    assert compiled_stages() == ["mlir", "asm", "binary"]


def test_each_pattern_names_some_source():
    for pattern in (*keys.LOWERING, *keys.EXPANDING, *keys.ASSEMBLING):
        assert keys.source_files([pattern]), pattern


@pytest.fixture(scope="module")
def imports():
    return pytest.importorskip("grimp").build_graph("flydsl", cache_dir=None)


@pytest.mark.parametrize(
    ("patterns", "starts"),
    [
        (keys.LOWERING, ["flydsl.lowering.**"]),
        (keys.EXPANDING, ["flydsl.lowering.binary.*", "flydsl.lowering.*.expansions", "flydsl.lowering.*.compiler"]),
    ],
    ids=["lowering", "expanding"],
)
def test_a_stage_imports_only_source_that_its_key_covers(imports, patterns, starts):
    reached = set()
    for start in starts:
        modules = imports.find_matching_modules(start)
        assert modules, start
        reached = reached.union(modules, *map(imports.find_upstream_modules, modules))
    files = {Path(importlib.util.find_spec(module).origin).resolve() for module in reached}
    assert not files - {path.resolve() for path in keys.source_files(patterns)}
