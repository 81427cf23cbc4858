"""All that reads vLLM: a layer's options and weights as typed records, and its result as a rival.

A read has no default. A name that vLLM has moved, or one that we have never seen, leaves the layer to vLLM.
"""
