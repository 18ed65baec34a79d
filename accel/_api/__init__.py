"""`patch_all`, `unpatch_all` and `status`, and what the commands ask about the machine."""
