"""The fault behind [autograd.views-unrecorded] gives MindSpore's own error, which the contract suite then blames."""

import pytest

from tests.contract import broken, test_memory, test_sharding
from tests.contract.support import Violation


@pytest.mark.ranks(1, backends=("mindspore",), fresh=True)
@pytest.mark.parametrize(
    "test",
    [
        test_memory.test_a_view_made_on_the_first_pass_only_does_not_upset_recompute,
        test_sharding.test_a_norm_sharded_on_its_own_inside_a_recomputed_layer,
    ],
)
def test_a_view_recorded_on_the_first_pass_only_fails_to_unpack(platform, test):
    broken.records_a_view(platform)
    with pytest.raises(Violation, match=r"views-unrecorded.*Unpack is being triggered for a tensor"):
        test(platform, "cpu")
