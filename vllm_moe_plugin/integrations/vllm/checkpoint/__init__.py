"""Compare each loaded layer with what its checkpoint said.

stored   plain decoders of a matrix's tensors as a file holds them; they share nothing with any loader
watch    what passes a layer's weight loaders: every tensor's shape, and some rows of two experts
compare  those rows, and this rank's part of them, beside the tables that the kernels will read
"""
