"""Moves plain host buffers between ranks, and watches that the ranks stay in step."""
