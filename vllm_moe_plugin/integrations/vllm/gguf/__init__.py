"""Loading a GGUF file through vllm-gguf-plugin."""
