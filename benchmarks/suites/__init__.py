"""One module or package for each suite. The runner finds the `Suite` that it defines."""
