"""The loss and token log-probs without the full logits."""
