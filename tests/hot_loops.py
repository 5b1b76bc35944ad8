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
    graph = networkx.DiGraph({index: block.successors for index, block in enumerate(blocks)})
    graph = graph.subgraph(networkx.dfs_preorder_nodes(graph, 0))  # a block that nothing reaches is no way into a loop
    return [_counted(blocks, order) for order in _innermost(graph, graph)]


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


def _counted(blocks, order):
    names = [each.name for index in order for each in blocks[index].instructions]
    return Loop(
        instructions=len(names),
        products=sum("mfma" in name for name in names),
        loads=sum(bool(_LOAD.match(name)) for name in names),
        spills=sum(name.startswith("scratch_") for name in names),
        narrow_loads=sum(bool(_NARROW_LOAD.match(name)) for name in names),
        drains=_drains(blocks, order),
    )


def _drains(blocks, order):
    """On any path through an iteration, which may inherit the loads of the one before."""
    exposed = set()  # the blocks that may begin with a load issued, and no matrix instruction since
    drains = set()
    for index in 2 * order:
        is_exposed = index in exposed
        for instruction in blocks[index].instructions:
            if _LOAD.match(instruction.name):
                is_exposed = True
            elif "mfma" in instruction.name:
                is_exposed = False
            elif is_exposed and instruction.leaves_outstanding("vmcnt") == 0:
                drains.add(instruction.line)
                is_exposed = False
        if is_exposed:
            exposed.update(blocks[index].successors)
    return len(drains)
