"""Who computes a layer, and with what: its record, its plan, and the guard that tries it. Never vLLM."""
