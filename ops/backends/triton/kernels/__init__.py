"""The expert kernels.

A slot is one (token, choice) pair, numbered token * k + choice. The first GEMM writes one activated row for
each slot. Sums have a fixed order and no program waits for another, so results repeat bit for bit. Rows of
idle slots are never written and never used.

vector    while tokens rarely share an expert: a program takes one slot, or sums one token's slots itself
grouped   slots are scheduled by expert once, multiplied in matrix tiles, and summed in a launch of their own
gemm      one matrix tile, and what both forms do with a product
"""
