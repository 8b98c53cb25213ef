"""Runs test bodies on real ranks."""
