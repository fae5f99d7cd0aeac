"""Compiles a traced update to machine code, through the LLVM that comes with numba.

    lowering, products   torch's operators -> loops
    fusion               fewer loops, and fewer temporaries
    trimming             only what is read, and in whole vectors
    blocks               a large product as small loops that stay in the cache
    schedule             each loop's vector dimension, register tile and order
    codegen, skipping    a loop in LLVM IR, which `ir` writes
    forks, stretch       which thread runs which loops
    arena                where the temporaries lie
    plan                 all of those in turn, down to the loops and the arena
    linking, cache       a plan as object code and plain data, kept on disk
    program              loading that, and running it

An operator that `lowering` does not know stays a call to torch, so any traced update compiles.
"""
