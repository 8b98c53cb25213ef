"""The parts of a backend that are the same for every framework."""
