"""Smaller sizes that divide among ranks as the real ones do."""


def near(size: int, wanted: int, divisor: int) -> int:
    """A size of about `wanted` that leaves the same remainder, unless `size` is smaller."""
    return min(size, -(-wanted // divisor) * divisor + size % divisor)
