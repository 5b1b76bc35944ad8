"""Random kernels, each compared with NumPy. `docs/testing.md` says how to run them.

    draft, expressions, accesses, products, statements   write a program's text from a seed
    functions, tuples                                    and more of its statements
    blocks, turns                                        write blocks that wait for each other, and run them in turn
    formats, model, memory, functions_model, philox      run that text with NumPy standing in for `fly`
    data, check, shrink                                  run it both ways, compare, and cut a failure down
    amd_assembly                                         check what LLVM makes of it for AMD, as of every test's kernel

The NumPy side imports nothing from flydsl, and follows `docs/language.md`.
"""
