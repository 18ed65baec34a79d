"""What a fast path confirms before it runs: whose code it skips, and what is attached to a module."""
