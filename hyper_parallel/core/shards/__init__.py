"""Keeps a shard from passing for the whole: what an operation on one means, and which tools may take one."""
