"""Public models, with their downloaded weights, give what PyTorch gives."""

import numpy as np
import pytest
import torch
import transformers as hf

import tpusim
from tpusim.importers.pytorch.trees import flatten_tree

pytestmark = pytest.mark.slow

torch.manual_seed(0)
IDS, IMAGE = torch.randint(5, 1000, (2, 24)), torch.randn(1, 3, 224, 224)
PADDED = dict(input_ids=IDS, attention_mask=(torch.arange(24) < torch.tensor([[24], [9]])).long())
MODELS = {
    "google-bert/bert-base-uncased": (hf.AutoModel, PADDED),
    "openai-community/gpt2": (hf.AutoModelForCausalLM, PADDED),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, PADDED | dict(decoder_input_ids=IDS[:, :6])),
    "google/vit-base-patch16-224": (hf.AutoModelForImageClassification, dict(pixel_values=IMAGE)),
    "microsoft/resnet-50": (hf.AutoModelForImageClassification, dict(pixel_values=IMAGE)),
    "openai/whisper-tiny": (
        hf.AutoModelForSpeechSeq2Seq,
        dict(input_features=torch.randn(1, 80, 3000), decoder_input_ids=IDS[:1, :6]),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_output_matches(name):
    kind, inputs = MODELS[name]
    model = kind.from_pretrained(name, use_safetensors=True)
    with torch.no_grad():
        wanted = model(**inputs)
    found = tpusim.run(tpusim.from_torch(model), inputs, precision="highest").output
    assert (type(found), found.keys()) == (type(wanted), wanted.keys())
    for ours, theirs in zip(flatten_tree(found)[0], flatten_tree(wanted)[0], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())


def test_a_cache_that_a_run_gives_serves_the_next():
    config = hf.LlamaConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2
    )
    model = hf.LlamaForCausalLM(config).eval()
    program = tpusim.from_torch(model)
    cache = tpusim.run(program, IDS[:, :-1], precision="highest").output.past_key_values
    step = dict(input_ids=IDS[:, -1:], cache=cache)
    found = tpusim.run(program, step, precision="highest").output.logits
    np.testing.assert_allclose(found, model(IDS).logits[:, -1:].detach(), atol=1e-5)
