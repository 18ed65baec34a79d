"""The layers of the text model, some of which the vision tower shares."""
