"""The expert kernels.

A slot is one (token, choice) pair, numbered token * k + choice. The first GEMM writes one activated
row for each slot, the second one weighted row, and a token's rows are summed in choice order, so results
repeat bit for bit. Rows of idle slots are never written and never read.

gemm      one tile of either GEMM, for any weight format
decode    finds an expert's slots by scanning the ids, and sums inside the second GEMM
prefill   groups slots by expert first, and sums in a launch of its own
"""
