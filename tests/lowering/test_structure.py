"""What the declarations of ops and primitives enforce, and that planning and emitting keep to their own jobs."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from mlir import ir

import flydsl as fly
from flydsl.errors import Location
from flydsl.ir import Block, Options, Program, ops
from flydsl.ir.graph import Malformed
from flydsl.ir.verifier import verify
from flydsl.lowering import emit, pipeline
from flydsl.lowering.binary.expansion import by_name
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.build_time import BuildTime
from flydsl.lowering.thread.builder import Builder, Signature
from flydsl.lowering.thread.dialects import context_for
from flydsl.lowering.vendors import target_named, targets, vendor_of
from flydsl.runtime import emulator
from flydsl.runtime.emulator.machine import MODELS, WAVE_MODELS

HERE = Location("here.py", 1)


def empty_program():
    return Program("kernel", HERE, Options(), [], Block())


def filled(block, dtype, *shape):
    zero = block.add(ops.Constant(0, dtype), HERE)
    return block.add(ops.Broadcast(zero, shape), HERE) if shape else zero


MALFORMED = {
    "one type": lambda tile: ops.Binary("add", tile(fly.f32, 4), tile(fly.i32, 4)),
    "defined for the operands' type": lambda tile: ops.Binary("xor", tile(fly.f32), tile(fly.f32)),
    "broadcast together": lambda tile: ops.Binary("add", tile(fly.f32, 4), tile(fly.f32, 5)),
    "by way of f32": lambda tile: ops.Cast(tile(fly.f16), fly.bf16),
    "number of elements": lambda tile: ops.Reshape(tile(fly.f32, 4), (5,)),
    "has that axis": lambda tile: ops.Reduce(tile(fly.f32, 4), 1, "add"),
    "one depth": lambda tile: ops.Dot(
        tile(fly.f16, 4, 8), tile(fly.f16, 4, 9), tile(fly.f32, 4, 4), None, None, fly.f16
    ),
    "is a view": lambda tile: ops.Load(tile(fly.f32), tile(fly.bool), [], (), True, "default", False),
    "scalar bool": lambda tile: ops.If(tile(fly.bool, 4), Block(), Block()),
}


@pytest.mark.parametrize("rule", MALFORMED)
def test_an_op_that_breaks_its_declaration_cannot_be_placed(rule):
    block = Block()
    op = MALFORMED[rule](lambda *kind: filled(block, *kind))
    with pytest.raises(Malformed, match=rule):
        op.place(block, HERE)


def test_an_op_needs_its_operands():
    with pytest.raises(TypeError, match="'a', 'b', 'start'"):
        ops.Dot()


def test_the_verifier_sees_what_a_pass_has_broken():
    program = empty_program()
    body = program.body
    total = body.add(ops.Binary("add", filled(body, fly.f32, 4), filled(body, fly.f32, 4)), HERE)
    verify(program)
    total.shape = (8,)
    with pytest.raises(Malformed, match=r"the add at here\.py:1 .* types that it declares"):
        verify(program)
    body.ops.reverse()
    with pytest.raises(Malformed, match="made earlier"):
        verify(program)


@pytest.mark.parametrize(
    ("operand", "attributes", "complaint"),
    [("f32", {"dtype": "i32"}, "expected 'i1'|does not satisfy"), ("i1", {}, "dtype"), ("i1", {"dtype": 3}, "string")],
)
def test_mlir_checks_each_primitive(operand, attributes, complaint):
    with context_for(primitives.PORTABLE) as context:
        builder = Builder(
            context, Signature("kernel", [operand], HERE), BuildTime(empty_program(), target_named("sm_90"))
        )
        builder.create(primitives.CHECK_OVERFLOW, builder.parameters, **attributes)
        with pytest.raises(ir.MLIRError, match=complaint):
            builder.finish()


@pytest.mark.parametrize("target", targets().values(), ids=targets())
def test_every_primitive_has_an_expansion_and_a_model(target):
    backend = vendor_of(target).backend(target)
    declared = {each.name for each in (*primitives.PORTABLE, *backend.primitives)}
    if "dependent_launch" not in target.features:
        declared -= {primitives.WAIT_FOR_PRODUCER.name, primitives.RELEASE_DEPENDENTS.name}
    assert declared <= by_name(backend.llvm.expansions).keys()
    sources = "".join(path.read_text() for path in Path(emulator.__file__).parent.rglob("*.py"))
    with_state = set(re.findall(r'"([\w.]+)": (?:self\.|lambda)', sources))
    assert declared <= MODELS.keys() | WAVE_MODELS.keys() | with_state


def test_the_emitter_names_no_vendor():
    for path in Path(emit.__file__).parent.rglob("*.py"):
        assert not re.search(r"\b(nv|amd|nvvm|rocdl)\.|nvidia|wgmma|ptx", path.read_text(), re.IGNORECASE), path.name


@fly.kernel
def gram(a, out, ROWS: fly.Constexpr[int]):
    rows = fly.arange(ROWS)
    total = fly.zeros((ROWS, ROWS))
    for start in fly.range(0, a.shape[1], 64, stages=8):
        tile = a[rows[:, None], start + fly.arange(64)]
        total = fly.dot(tile, tile.T, total + total.T)
    out[rows[:, None], rows] = total


def planned(rows, target_name):
    tensors = torch.empty(rows, 1024, dtype=torch.bfloat16, device="meta"), torch.empty(rows, rows, device="meta")
    compiled = fly.compile(gram, *tensors, ROWS=rows, target=target_name)
    program = compiled._program
    target = compiled._target
    backend = vendor_of(target).backend(target)
    return compiled, backend, pipeline.plan(program, target, backend.units, BuildTime(program, target))


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_planning_leaves_the_traced_program_alone_and_emitting_leaves_the_schedule(target):
    compiled, backend, schedule = planned(64, target)
    assert str(compiled._program) == compiled.ir
    before = str(schedule), str(schedule.program)
    first, second = (pipeline.emit(schedule, backend, BuildTime(schedule.program, schedule.target)) for _ in range(2))
    assert (str(schedule), str(schedule.program)) == before
    assert first.mlir == second.mlir == compiled.mlir
    assert compiled.schedule == str(schedule) and len(compiled.schedule.splitlines()) < 30
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.threads = 64
    with pytest.raises(TypeError):
        schedule.dots[None] = None


def test_a_ring_gives_up_the_stages_that_a_move_needs():
    _, _, schedule = planned(128, "sm_80")
    (ring,) = schedule.rings.values()
    stage_bytes = 128 * 64 * 2
    assert 1 < ring.stages < 8
    assert 0 <= schedule.target.shared_bytes - schedule.shared_memory.size < stage_bytes
