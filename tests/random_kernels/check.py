"""Runs a program with NumPy and with flydsl, and compares every byte that its tensors' allocations hold."""

import os
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import flydsl as fly

from . import amd_assembly, formats, memory
from .data import Data, flattened, for_numpy
from .turns import take_turns


class Mismatch(Exception):
    pass


@np.errstate(all="ignore")
def evaluate(text):
    """The codes in each tensor's allocation after NumPy has run the blocks in turn."""
    names = memory.namespace()
    exec(text.replace("import flydsl as fly", ""), names)
    arguments = {name: for_numpy(value) for name, value in names["ARGUMENTS"].items()}
    take_turns(lambda: names["kernel"](**arguments), names["BLOCKS"], names["fly"])
    return {name: value.codes for name, value in flattened(arguments).items() if isinstance(value, memory.Tensor)}


@np.errstate(all="ignore")
def _launch(program, device):
    arguments = dict(program["ARGUMENTS"])
    allocations = {}
    for name, value in program["ARGUMENTS"].items():
        if isinstance(value, tuple):
            allocations[name], arguments[name] = Data(*value).on(device)
        elif isinstance(value, list):
            memories, arguments[name] = zip(*(Data(*member).on(device) for member in value))
            allocations |= flattened({name: list(memories)})
    if not allocations:
        return {}
    program["kernel"][program["BLOCKS"]](**arguments)
    if device == "cpu":
        compiled = fly.compile(program["kernel"], **arguments)
        assert compiled.asm
        if compiled.target.startswith("gfx"):
            amd_assembly.check(compiled.asm)
    return {name: allocation.cpu().numpy() for name, allocation in allocations.items()}


def _differences(program, expected, actual):
    for name, wanted in expected.items():
        dtype = Data(*flattened(program["ARGUMENTS"])[name]).dtype
        found = formats.regroup(actual[name], "u8", dtype)
        a = formats.decode(found, dtype)
        b = formats.decode(wanted, dtype)
        if (wrong := np.flatnonzero((found != wanted) & ((a == a) | (b == b)))).size:
            some = wrong[:6]
            yield f"{wrong.size} in {name}: at {some.tolist()} are {a[some].tolist()}, not {b[some].tolist()}"


def check(text, target, devices=("cpu",)):
    """On "cpu" the program is emulated, and also compiled to assembly."""
    expected = evaluate(text)
    faults = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, FLYDSL_TARGET=target, FLYDSL_CACHE_DIR=folder),
    ):
        (path := Path(folder, "program.py")).write_text(text)
        program = runpy.run_path(str(path))
        for device in devices:
            faults += [f"on {device}, {each}" for each in _differences(program, expected, _launch(program, device))]
    if faults:
        raise Mismatch("\n".join(faults))


def check_file(path):
    check(Path(path).read_text(), fly.target_of())
