"""The loader of GGUF files, as llama.cpp writes them. It needs the `gguf` extra.

- `file/` finds the file that a name stands for, and reads its header and its tensors.
- `model/` says what a header means: the config, the tokenizer, the parsers and each tensor's original name.
- `loader/` joins those to vLLM. Only it imports vLLM.
"""
