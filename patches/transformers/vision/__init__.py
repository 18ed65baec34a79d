"""The vision tower, and how its features and positions reach the text model."""
