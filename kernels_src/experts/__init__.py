"""A layer's routed experts: their weights, their kernels, and `fused_moe`.

An expert is two *projections* with an activation between them:

    gate, up = gate_up(x)
    hidden = activation(gate, up)
    result = down(hidden)

There are two ways to run them: the *direct* kernels for a few tokens, and the *grouped* kernels for many. `moe.py` is
the entry, `dispatch.py` runs either, and `heuristic.py` chooses. The kernels differ between formats only in how they
want their tokens: `formats/matrices.py` reads all the weights.
"""

# Pickles that the first release wrote look for the class here.
from flydsl.kernels.experts.prepared import PreparedExperts

__all__ = ["PreparedExperts"]
