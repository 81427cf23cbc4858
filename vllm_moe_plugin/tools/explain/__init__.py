"""`vllm-moe explain`: whether a model fits a card, the command that serves it, and what runs its layers."""
