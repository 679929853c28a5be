"""`validate` fails planted bugs, and passes the same programs without them."""

import numpy as np
import pytest

from tests.planted import FAMILIES, SETTINGS, SPOILERS, checker

QUICK = [
    ("sum of 512x512", "f32", "normal", "zeroed"),
    ("sum of 512x512", "bf16", "constant", "1% high"),
    ("sum of 32,768", "f32", "positive", "dropped term"),
    ("mlp", "f32", "normal", "zeroed"),
    ("mlp", "f32", "positive", "negated"),
    ("mlp", "bf16", "normal", "1% low"),
    ("matmul", "bf16", "normal", "bf16 total"),
    ("layer norm", "bf16", "normal", "ddof"),
]


@pytest.mark.parametrize("is_tracked", [True, False])
@pytest.mark.parametrize(("name", "dtype", "inputs", "bug"), QUICK)
def test_a_planted_bug_fails(name, dtype, inputs, bug, is_tracked):
    check = checker(name, dtype, inputs, is_tracked=is_tracked)
    assert check(None).ok
    assert not check(bug).ok


@pytest.mark.slow
def test_98_per_cent_of_several_hundred_bugs_fail_and_no_right_program_does():
    planted, missed = 0, []
    for number, (name, *setting) in enumerate(SETTINGS):
        check = checker(name, *setting, is_tracked=number % 2 == 0)
        right = check(None)
        assert right.ok, (name, setting)
        for bug in [*FAMILIES[name].bugs, *SPOILERS]:
            wrong = check(bug)
            if not np.array_equal(wrong.result.output, right.result.output):  # or it is no bug here
                planted += 1
                missed += [(name, *setting, bug)] * wrong.ok
    print(f"caught {planted - len(missed)} of {planted}; missed {missed}")
    assert planted > 300 and len(missed) <= 0.02 * planted
    assert not [case for case in missed if case[-1] in (*SPOILERS, "dropped term")]
