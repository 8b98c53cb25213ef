"""The version of the format that we write. Each one keeps a checkpoint in tests/checkpoint/fixtures for good."""

VERSION = 1
