"""Compare each loaded layer with what its checkpoint said.

written   marks that show whether loading wrote all that an MoE block reads
sampling  which rows of which experts each layer compares
watch     what passes a layer's weight loaders: every tensor's shape, and the sampled rows
compare   those rows, decoded by code that no loader shares, beside the tables that the kernels will read
"""
