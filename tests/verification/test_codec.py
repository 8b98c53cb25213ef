"""What ranks send each other is never unpickled."""

import ast
import collections
import dataclasses
import enum
import json
import sys
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.core.codec import decode, encode
from tests.harness.pool import ROOT
from tests.pipeline import toy
from tests.verification.test_verify import llama, shard


class Pair(NamedTuple):
    ids: object
    more: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Target:
    labels: object
    options: object


class Mode(enum.Enum):
    MEAN = "mean"


class Touchy:
    def __init__(self):
        self.value = 3

    def __setattr__(self, name, value):
        vars(self)[name] = value + 1


@pytest.mark.ranks(1)
def test_values_come_back_as_they_were(platform):
    arrays = [
        np.ones((2, 0, 3)),
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.array(["ab", "c"]),
        np.array([None, ()], object),
    ]
    arrays += [np.array(1.5, ml_dtypes.bfloat16), np.float32(2), np.array([True]), np.array([3], "uint16")]
    for array, found in zip(arrays, decode(encode(arrays))):
        assert type(found) is type(array) and found.dtype.name == array.dtype.name and np.array_equal(found, array)
    tensor = platform.ops.cast(toy.tensor([1.5, 2]), "bfloat16")
    found = decode(encode(tensor))
    assert found.dtype == tensor.dtype and platform.memory.to_numpy(found).tolist() == [1.5, 2]
    plain = {
        (1, "a"): [{2.5}, frozenset(), b"\n\0", None, True, 2**70, float("inf"), "\ud800", slice(1, None), range(3)]
    }
    assert decode(encode(plain), like=lambda: 1 / 0) == plain
    objects = [Pair(1, Target(Mode.MEAN, len)), collections.OrderedDict(b=1, a=2), collections.UserDict(a=[1])]
    objects += [collections.Counter("aab"), tensor.dtype, tensor.shape, Touchy]
    found = decode(encode(objects), like=lambda: objects)
    assert found == objects and list(map(type, found)) == list(map(type, objects))
    assert decode(encode(Touchy()), like=lambda: Touchy).value == 4  # and not 5: none of its code has run


@pytest.mark.ranks(1)
def test_only_what_the_receiver_expects_is_made():
    for node in ["named", "os.system"], ["object", ["subprocess.Popen", None, ["dict", []]]]:
        with pytest.raises(TypeError, match="does not expect"):
            decode(json.dumps(node).encode() + b"\n", like=lambda: Pair)
    with pytest.raises(ValueError, match="OBJECT"):
        decode(json.dumps(["array", ["object", [1], None]]).encode() + b"\n" + bytes(8))
    (loop := []).append(loop)
    with pytest.raises(TypeError, match="contains itself"):
        encode(loop)


def unseeded_batch(step):
    ids, labels = toy.tokens(int(np.random.default_rng().integers(1000)), 4, 6, "cpu")
    return (ids,), Target(labels, Mode.MEAN)


@pytest.mark.ranks(2)
def test_verify_takes_batches_of_the_users_classes_and_unpickles_nothing():
    watching, loaded = [True], []
    sys.addaudithook(lambda event, args: watching and event == "pickle.find_class" and loaded.append(args))
    try:
        report = hp.verify(llama, shard, unseeded_batch, lambda out, target: toy.mean_loss(out, target.labels), steps=1)
    finally:
        watching.clear()
    assert report.passed and report.checks and not loaded


def test_no_call_in_the_package_unpickles_what_a_peer_sends():
    unpicklers = {"pickle.loads", "pickle.load", "pickle.Unpickler", "marshal.loads", "self.broadcast"}
    found = set()
    for path in (ROOT / "hyper_parallel").rglob("*.py"):
        if any(
            word in (text := path.read_text()) for word in ("pickle", "marshal", "_object", "broadcast", "torch.load")
        ):
            for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
                name, options = ast.unparse(call.func), {keyword.arg for keyword in call.keywords}
                is_collective = name.endswith(("gather_object", "_object_list"))
                if name in unpicklers or is_collective or (name == "torch.load" and "weights_only" not in options):
                    found.add((path.name, name))
    assert found == {("spawning.py", "pickle.loads")}  # the results of its own children, from a private pipe
