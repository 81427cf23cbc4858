"""The expert kernels.

A slot is one (token, choice) pair, numbered token * k + choice. The first GEMM writes one activated row for
each slot. Sums have a fixed order and no program waits for another, so results repeat bit for bit. Rows of
idle slots are never written and never used.

gate         the gate's GEMM, with the router and the schedule in the same launch
router       scores, groups and chooses, with the networks of `sorting`
schedule     lists the slots by expert, and the row tiles that cover them
grouped      a program finds its row tile, and `gemm` multiplies it
vector       a program takes one slot, or sums one token's slots itself; 4-bit codes go to `packed_dots`
rows         quantising, and the sum over a token's slots
"""
