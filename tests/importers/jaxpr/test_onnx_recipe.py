"""The manual's way from ONNX works for a real export."""

import numpy as np
import pytest

import tpusim

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Explicitly requested dtype")]


def test_minilm_matches_onnxs_reference():
    onnx, hub = map(pytest.importorskip, ("onnx", "huggingface_hub"))
    reference, runtime = map(pytest.importorskip, ("onnx.reference", "jaxonnxruntime"))
    call_onnx = pytest.importorskip("jaxonnxruntime.call_onnx")
    model = onnx.load(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    ids = np.int64([[101, 7592, 2088, 102]])
    inputs = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=0 * ids)

    runtime.config.update("jaxort_only_allow_initializers_as_static_args", False)
    upgraded = onnx.version_converter.convert_version(model, 13)
    function, parameters = call_onnx.call_onnx_model(upgraded, inputs)
    result = tpusim.run(tpusim.from_jax(function), parameters, inputs, precision="highest")
    expected = reference.ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_allclose(result.output[0], expected[0], atol=1e-5)
