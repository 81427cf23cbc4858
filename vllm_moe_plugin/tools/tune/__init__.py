"""`vllm-moe tune`: search for faster tiles on this card."""
