"""The same tests for every backend, and the broken platforms that they must catch."""
