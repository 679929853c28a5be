import json

import pytest

from tpusim.cli.app import exit_code


@pytest.fixture
def config(tmp_path):
    """Saves a small model's config, and gives its folder."""

    def save(model_type="llama", **settings):
        sizes = dict(hidden_size=256, intermediate_size=512, vocab_size=512, num_hidden_layers=2)
        sizes |= dict(num_attention_heads=2, num_key_value_heads=1, head_dim=128, pad_token_id=0)
        text = json.dumps({"model_type": model_type} | sizes | settings)
        (tmp_path / "config.json").write_text(text)
        return tmp_path

    return save


@pytest.fixture
def model(capsys):
    """Runs `tpusim model`, and gives what it prints: as data with --json, or else its error."""

    def run(*arguments, code=0):
        found = exit_code(["model", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert found == code, err
        return err if code == 2 else json.loads(out) if "--json" in arguments else out

    return run
