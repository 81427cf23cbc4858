"""GGUF files as llama.cpp writes them. Needs the `gguf` library; never vLLM."""
