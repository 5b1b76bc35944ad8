"""The language's functions. Each checks its arguments and appends ops to the trace.

Elementwise   arithmetic, bits, casts, powers, maths, randomness, assembly
              (made from approximations, doubles and remainders)
Whole tiles   shapes, indexing, reductions, combining, matmul
Memory        tensor, tensor_tuples, tensor_like, addressing, memory
Control       grid, ranges, messages
For the rest  operands, functions, methods
"""
