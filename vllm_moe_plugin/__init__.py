"""Mixture-of-experts layers for vLLM on ROCm and Gaudi. The Python interface is `vllm_moe_plugin.ops`."""
