"""The kernels' variants for steps with images spill no registers either."""

import pytest

from headrace_kernels.attention.attend import hopper_constants
from headrace_kernels.runtime.compiler import Variant
from headrace_kernels.runtime.resources import resources_of
from tests.kernels.test_registers import ATTENTION, ROTARY, TARGETS, paged


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("heads", ATTENTION[1:], ids=str)
def test_no_variant_uses_local_memory(heads, target):
    variants = {
        "attend_prefill": {"LOOKS_AHEAD": 1},
        "rotate_and_store": ROTARY | {"AXIS_1_PAIRS": 11, "AXIS_2_PAIRS": 10},
    }
    if target == "sm_90a":
        variants["attend_prefill_hopper"] = hopper_constants(heads) | {"LOOKS_AHEAD": 1}
    for name, own in variants.items():
        constants = {"BF16": TARGETS[target] >= 80} | paged(heads) | own
        assert resources_of(Variant(name, tuple(constants.items())), target).stack_bytes == 0, name
