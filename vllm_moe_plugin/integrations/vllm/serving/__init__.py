"""What runs at every step: the runner's subclass, the fast path, the gate, dispatch and LoRA."""
