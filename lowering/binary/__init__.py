"""From one thread's MLIR to LLVM IR, and the tools that take that further."""
