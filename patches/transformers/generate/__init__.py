"""The one-token steps of `generate`: a cache that is written in place, and their replay from a graph."""
