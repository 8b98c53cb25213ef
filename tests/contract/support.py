"""How a test declares the members and contracts that it checks, and says which contract it found broken."""

import contextlib
import re

import numpy as np
import pytest

from hyper_parallel.platform.api.contracts import CONTRACTS

from .members import MEMBERS

NOT_CONTIGUOUS = "contiguous"
LINKS = ("default", "gloo", "stand-in")

on_every_link = pytest.mark.ranks(1, 2, 3, links=LINKS)
on_one_rank = pytest.mark.ranks(1)
on_two_ranks = pytest.mark.ranks(2)


class Violation(AssertionError):
    def __init__(self, contract, evidence):
        super().__init__(f"[{contract}] {CONTRACTS[contract].statement}, but: {evidence}")
        self.contract = contract


def verifies(*contracts):
    def declare(test):
        test.contracts = [CONTRACTS[contract].id for contract in contracts]
        return test

    return declare


def covers(*members):
    """The members, as `role.member`, whose results a test checks. The mutant runner holds it to that."""

    def declare(test):
        test.members = [MEMBERS[member].id for member in members]
        return test

    return declare


def require(condition, contract, evidence):
    if not condition:
        raise Violation(contract, evidence)


@contextlib.contextmanager
def blaming(contract, symptom):
    """An error whose text matches `symptom` is this contract's failure. Any other stays what it is."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Violation) and re.search(symptom, str(error)):
            raise Violation(contract, error) from error
        raise


def assert_equal(platform, tensor, expected, contract, tolerance=0.0):
    require(tensor is not None, contract, "there is no tensor")
    actual, expected = platform.memory.to_numpy(tensor), np.asarray(expected)
    require(actual.shape == expected.shape, contract, f"the shape is {actual.shape}, not {expected.shape}")
    same = np.allclose(actual, expected, tolerance, tolerance) if tolerance else np.array_equal(actual, expected)
    require(same, contract, f"got\n{actual}\nin place of\n{expected}" if not same else "")


def noise(*seed, shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def leaf(platform, array, device, requires_grad=True):
    return platform.modules.new_parameter(platform.memory.from_numpy(array, device), requires_grad)


def module_of(platform, forward, **members):
    """A plain module of the framework's own."""
    module = type("Custom", (platform.modules.base,), {platform.modules.forward_name: forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module
