"""Counts what the innermost loops of AMDGPU assembly do, whichever compiler wrote it."""

import re
from typing import NamedTuple

import networkx
from random_kernels.amd_assembly import blocks_of

_LOAD = re.compile(r"(global|buffer|flat)_load")
_NARROW_LOAD = re.compile(r"(global|buffer|flat)_load_[us]?short|ds_read_[ui]16")


class Loop(NamedTuple):
    instructions: int  # on all of its paths together
    products: int  # matrix instructions
    loads: int  # from global memory
    spills: int  # accesses to scratch memory
    narrow_loads: int  # of two bytes, from either memory
    drains: int  # waits for every load, with no matrix instruction since the last was issued


def loops_in(assembly):
    blocks = blocks_of(assembly)
    graph = networkx.DiGraph((index, after) for index, block in enumerate(blocks) for after in block.successors)
    bodies = ([each for index in order for each in blocks[index].instructions] for order in _innermost(graph, graph))
    return list(map(_counted, bodies))


def main_loop(assembly):
    """The one with the most matrix instructions, or else loads. None if no loop has either."""
    busy = (loop for loop in loops_in(assembly) if loop.products or loop.loads)
    return max(busy, key=lambda loop: (loop.products, loop.loads), default=None)


def _innermost(part, graph):
    """Each loop's blocks, in an order that an iteration could take."""
    for members in networkx.strongly_connected_components(part):
        body = part.subgraph(members).copy()
        if not body.edges:
            continue
        heads = [block for block in members if not members.issuperset(graph.predecessors(block))]
        body.remove_edges_from(list(body.in_edges(heads)))
        yield from list(_innermost(body, graph)) or [list(networkx.lexicographical_topological_sort(body))]


def _counted(body):
    names = [each.name for each in body]
    return Loop(
        instructions=len(body),
        products=sum("mfma" in name for name in names),
        loads=sum(bool(_LOAD.match(name)) for name in names),
        spills=sum(name.startswith("scratch_") for name in names),
        narrow_loads=sum(bool(_NARROW_LOAD.match(name)) for name in names),
        drains=_drains(body),
    )


def _drains(body):
    """In the second of two iterations, which so inherits the first's loads."""
    found = 0
    is_exposed = False
    for position, instruction in enumerate(2 * body):
        if _LOAD.match(instruction.name):
            is_exposed = True
        elif "mfma" in instruction.name:
            is_exposed = False
        elif instruction.leaves_outstanding("vmcnt") == 0:
            found += is_exposed and position >= len(body)
            is_exposed = False
    return found
