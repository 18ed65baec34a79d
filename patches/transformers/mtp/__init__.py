"""Qwen3.5's head for multi-token prediction: saving it with the model, and its loss."""
