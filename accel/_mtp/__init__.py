"""Training Qwen3.5's head for multi-token prediction."""
