"""The conformance benchmark classes each case rightly, and hides no miss."""

import json

import numpy as np
import pytest

pytest.importorskip("jax")

from benchmarks.conformance.__main__ import main
from benchmarks.conformance.workloads import Call, check

CASES = """
import os
import jax, jax.numpy as jnp, numpy as np
from absl.testing import parameterized
from jax.experimental import pallas as pl


def launch(function):
    def body(x_ref, out_ref):
        out_ref[...] = function(x_ref[...])

    x = np.ones((8, 128), np.float32)
    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


class Test(parameterized.TestCase):
    def test_a_crash(self):
        os._exit(1)

    @parameterized.parameters(range(20))
    def test_passed(self, n):
        if n > 2:
            self.skipTest("too many")
        launch(jnp.negative)

    def test_refused(self):
        launch(lambda x: jnp.fft.fft(x).real)

    def test_wrong(self):
        np.testing.assert_allclose(launch(jnp.negative), 1)

    def test_not_raised(self):
        with self.assertRaises(ValueError):
            launch(jnp.negative)

    def test_no_kernel(self):
        pass


class InterpretTest(Test):
    INTERPRET = True
"""


@pytest.mark.slow
def test_each_case_gets_its_verdict(tmp_path, capsys):
    (tmp_path / "tests/pallas").mkdir(parents=True)
    (tmp_path / "tests/pallas/mine.py").write_text(CASES)
    log = tmp_path / "log"
    main(["--jax", str(tmp_path), "--files", "mine", "--cases", "2", "--log", str(log)])
    outcomes = map(json.loads, log.read_text().splitlines())
    assert [(x["test"], x["verdict"]) for x in outcomes if x["verdict"] != "skipped"] == [
        ("Test.test_a_crash", "failed"),
        ("Test.test_no_kernel", "no kernel"),
        ("Test.test_not_raised", "failed"),
        *[("Test.test_passed", "passed")] * 2,
        ("Test.test_refused", "refused"),
        ("Test.test_wrong", "wrong"),
    ]
    assert "| All | 6 | 2 (33.3%) | 1 (16.7%) | 1 | 2 | 1 |" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [-1.1, np.nan])
def test_a_kernel_that_differs_from_its_reference_fails(factor):
    def workload(inputs):
        return Call(lambda x: -x, [inputs.normal(8, 128)], lambda x: factor * x, "")

    with pytest.raises(AssertionError, match="off by"):
        check(workload, "v5e")
