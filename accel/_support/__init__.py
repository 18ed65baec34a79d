"""What every other part needs: messages, imports and text."""
