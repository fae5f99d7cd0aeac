"""Compiles a traced update to machine code, through the LLVM that comes with numba.

    lowering, products   torch's operators -> loops
    fusion               fewer loops, and fewer temporaries
    blocks               a large product as small loops that stay in the cache
    schedule             each loop's vector dimension, register tile and order
    codegen, skipping    a loop in LLVM IR, which `ir` writes
    program              memory, the cache, and running it

An operator that `lowering` does not know stays a call to torch, so any traced update compiles.
"""
