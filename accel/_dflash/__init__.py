"""DFlash drafts in their published format. The patch `speculation` runs them."""
