"""Advice is what a run with that change really gives."""

import gc
import pickle
import weakref
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tpusim
from tpusim import Shape, kernels, nn
from tpusim import lang as tl

X = Shape((512, 512), bfloat16)


def doubled(x, *, block=8, times=2):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] * times

    assert block <= 32
    spec = tl.BlockSpec((block, 128), lambda i: (i, 0))
    return tl.kernel(body, x, grid=x.shape[0] // block, in_specs=[spec], out_specs=spec)(x)


def test_taking_the_advice_gives_the_cycles_that_it_promised():
    program = partial(kernels.matmul, bm=128, bk=128, bn=128)
    result = tpusim.run(program, X, X)
    tiles = [advice for advice in result.advice if advice.change.startswith("b")]
    assert tiles[0].change.count("=") > 1
    for advice in tiles:
        sizes = {k: int(v) for k, v in (pair.split("=") for pair in advice.change.split(", "))}
        assert tpusim.run(partial(program, **sizes), X, X).cycles == advice.cycles
        assert advice.speedup == result.cycles / advice.cycles >= 1.02


def test_what_ifs():
    x, narrow = Shape((256, 256), np.float32), Shape((256, 256), bfloat16)
    options = {"chip": "v4", "precision": "highest", "cores": 1}
    program = partial(kernels.matmul, bm=128, bk=256, bn=256)
    promised = {a.change: a.cycles for a in tpusim.run(program, x, x, **options).advice}
    for change, result in {
        "Storing the inputs as bf16": tpusim.run(program, narrow, narrow, **options),
        'precision="default"': tpusim.run(program, x, x, **options | {"precision": "default"}),
        "cores=2": tpusim.run(program, x, x, **options | {"cores": 2}),
    }.items():
        assert promised[change] == result.cycles


def test_only_tile_keywords_change_and_only_to_sizes_that_the_program_takes():
    advice = tpusim.run(doubled, Shape((1024, 128), np.float32)).advice
    assert [each.change for each in advice if "=" in each.change] == ["block=32"]
    assert str(advice[0]).startswith("block=32 is ")
    assert "32 steps instead of 128" in advice[0].note


def test_a_tile_that_leaves_rows_out_is_no_advice():
    advice = tpusim.run(doubled, Shape((8 * 31, 128), np.float32)).advice
    assert [each.change for each in advice if "=" in each.change] == []


def test_indices_that_affect_timing_are_kept_and_other_arrays_are_not():
    x, sizes = np.ones((256, 128), np.float32), np.array([200, 56], np.int32)
    program, seen = partial(kernels.grouped_matmul, bm=8), weakref.ref(x)
    result = tpusim.run(program, x, np.ones((2, 128, 128), np.float32), sizes)
    del x
    sizes[:] = 0
    gc.collect()
    assert seen() is None
    assert result.advice[0].change.startswith("bm=")


def test_a_program_that_has_changed_gets_no_advice(tmp_path):
    settings = {"block": 8}
    result = tpusim.run(lambda x: doubled(x, **settings), Shape((64, 128), np.float32))
    settings["block"] = 32
    with pytest.raises(tpusim.Error, match="does not repeat this run"):
        _ = result.advice
    result.save_html(tmp_path / "r.html")
    assert "does not repeat this run" in (tmp_path / "r.html").read_text("utf-8")


def test_a_pickle_drops_the_program_and_keeps_advice_already_found(tmp_path):
    result = tpusim.run(lambda x: kernels.matmul(x, x), X)
    copy = pickle.loads(pickle.dumps(result))
    with pytest.raises(tpusim.Error, match="run it again"):
        _ = copy.advice
    assert copy.energy == result.energy
    copy.save_html(tmp_path / "r.html")
    assert result.advice
    assert pickle.loads(pickle.dumps(result)).advice == result.advice


def test_a_program_that_xla_splits_is_told_what_a_fused_kernel_would_save():
    x = Shape((1024, 1024), np.float32)
    result, fused = (tpusim.run(nn.softmax, x, fuse=fuse) for fuse in ("xla", "full"))
    first = result.advice[0]
    assert (first.change, first.cycles) == ('fuse="full"', fused.cycles)
    assert all(op["label"] in first.note for op in result.to_dict()["ops"][:2])
    assert "flash" not in first.note
    assert not any("fuse" in advice.change for advice in fused.advice)


def test_plain_attention_is_pointed_to_flash_attention():
    q = Shape((4, 512, 128), bfloat16)
    first = tpusim.run(nn.attention, q, q, q, fuse="xla").advice[0]
    assert "kernels.flash_attention" in first.note
