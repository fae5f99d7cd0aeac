"""Compiles a traced update to machine code, through the LLVM that comes with numba.

    lowering, products   turn torch's operators into loops
    fusion               merges loops, which removes temporaries
    trimming             cuts loops to the part that is read, and to whole SIMD vectors
    blocks               splits a large product into blocks that fit the L1 cache
    schedule             chooses each loop's vector dimension, register tile and order
    codegen, skipping    write a loop in LLVM IR, with the help of `ir`
    forks, stretch       assign the loops to threads
    arena                lays out the temporaries in one buffer
    plan                 runs the passes that decide the loops and the arena
    linking, cache       turn a plan into object code and plain data, and keep it on disk
    program              loads the object code and runs it

An operator that `lowering` does not know stays a call to torch, so any traced update compiles.
"""
