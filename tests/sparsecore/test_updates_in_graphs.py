import json
import weakref
from functools import partial

import numpy as np
import pytest

import tpusim
from examples import dlrm
from tests.graphs import assert_same_bits, evaluated, listed, normal
from tpusim import Shape, nn, pod, sparsecore
from tpusim import lang as tl
from tpusim.sparsecore import Job, Lookup, Update, adagrad, fast_values, lookup, sgd

TABLE, WEIGHTS, SQUARES = normal(96, 24), np.abs(normal(120)), normal(96, 24, seed=1) ** 2
IDS = np.random.default_rng(0).integers(0, 90, 120, np.int32)
OFFSETS = np.int32([0, 0, 1, 1, 60, *range(70, 120, 5), 120, 120])
GRADIENTS = normal(len(OFFSETS) - 1, 24)
WORK = TABLE, IDS, OFFSETS, GRADIENTS
LARGE = Shape((10**6, 128), "f32"), Shape(512, "int32"), Shape(65, "int32"), Shape((64, 128), "f32")
FALLBACK = pytest.param("v5e", marks=pytest.mark.slow)

run = partial(tpusim.run, chip="v5p")


def with_adagrad(table, ids, offsets, gradients, accumulator, *weights, **options):
    return adagrad(table, ids, offsets, gradients, *weights, accumulator=accumulator, **options)


def phases(result):
    return ["update" if "update" in x.record.phase_cycles else "lookup" for x in result.sparsecore]


def test_the_reference_semantics_by_hand():
    table, bags = np.ones((3, 2), np.float32), (np.int32([2, 0, 2]), np.int32([0, 2, 3]))
    gradients = np.float32([[2, 4], [2, -2]])  # so the rows' are [1, 2], none, and [3, 0]
    options = {"combiner": "mean", "learning_rate": 2}
    found = evaluated(partial(sgd, **options), table, *bags, gradients)
    assert found.tolist() == [[-1, -3], [1, 1], [-5, 1]]
    squares = np.float32([[3, 12], [5, 5], [7, 0]])
    found = evaluated(partial(with_adagrad, **options), table, *bags, gradients, squares)
    assert [x.tolist() for x in found] == [[[0, 0], [1, 1], [-0.5, 1]], [[4, 16], [5, 5], [16, 0]]]


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weights", [(), (WEIGHTS,)], ids=["plain", "weighted"])
@pytest.mark.parametrize("optimizer", [sgd, with_adagrad])
@pytest.mark.parametrize("chip", ["v5p", FALLBACK])
def test_values_and_engine_equivalence(chip, optimizer, combiner, weights):
    fn = partial(optimizer, combiner=combiner, learning_rate=0.3)
    table = tpusim.cast(TABLE, "bf16" if weights else "f32")
    args = table, *WORK[1:], *[SQUARES] * (optimizer is with_adagrad), *weights
    check = tpusim.validate(fn, *args, chip=chip, donate=0)
    assert check.ok and not check.unchecked
    assert phases(check.result) == ["update"] * (chip == "v5p")
    if chip == "v5p" or (optimizer, combiner) == (sgd, "sum"):
        assert_same_bits(check.result.output, fn(*args))
    assert_same_bits(listed(check.result.output)[0][90:], table[90:])
    stepped = tpusim.run(fn, *args, chip=chip, donate=0, engine="stepped")
    assert stepped.cycles == check.result.cycles
    assert_same_bits(stepped.output, check.result.output)


@pytest.mark.parametrize("spoiled", [0, 1])
def test_a_wrong_update_fails_validation_even_before_the_first_kernel(monkeypatch, spoiled):
    def wrong(update, right=fast_values._updated):
        state = right(update)
        state[spoiled][IDS[0]] *= np.float32(1.0001)
        return state

    monkeypatch.setattr(fast_values, "_updated", wrong)
    args = lambda *args: [2 * x for x in with_adagrad(*args)], *WORK, SQUARES
    check = tpusim.validate(*args, chip="v5p", donate=(0, 4))
    assert not check.ok and check.worst_op.startswith("adagrad")


def test_it_validates_against_a_reference():
    def reference(table, ids, offsets, gradients):
        each = np.repeat(gradients, np.diff(offsets), axis=0)
        np.subtract.at(table := np.array(table), ids, 0.01 * np.asarray(each))
        return table

    assert tpusim.validate(sgd, *WORK, reference=reference, chip="v5p").ok
    assert not tpusim.validate(partial(sgd, learning_rate=0.011), *WORK, reference=reference).ok


@pytest.mark.parametrize("width", [128, 16])
@pytest.mark.parametrize("chip", ["v5p", FALLBACK])
def test_a_donated_table_is_not_copied(chip, width):
    table = Shape((10**6, width), "f32")
    args, size = (table, *LARGE[1:3], Shape((64, width), "f32"), table), 4 * table.size
    kept, donated = (tpusim.run(with_adagrad, *args, chip=chip, donate=x) for x in ((), (0, 4)))
    assert donated.traffic["hbm_write"] < size / 4 < 2 * size < kept.traffic["hbm_write"]
    held = [tpusim.compile(with_adagrad, *args, chip=chip, donate=x).memory for x in ((), (0, 4))]
    assert held[1]["HBM"] < 0.6 * held[0]["HBM"]


def test_an_update_alone_costs_what_its_job_does_and_leaves_the_callers_table():
    table = TABLE.copy()
    result = run(partial(sgd, sharding="hash"), table, *WORK[1:], donate=0)
    job = Job([Update(Lookup(*WORK[:3]), GRADIENTS)], sparsecore.Options(sharding="hash"))
    assert result.sparsecore[0].record.cycles == pytest.approx(sparsecore.run(job)[1].cycles, 0.02)
    assert (result.ops[0].name, result.ops[0].cycles) == ("sgd", result.sparsecore[0].record.cycles)
    assert_same_bits(table, TABLE)


@pytest.mark.parametrize("chip", ["v5p", FALLBACK])
def test_a_lookup_sees_the_table_that_it_is_given(chip):
    def around(table, ids, offsets, gradients):
        before, new = lookup(table, ids, offsets), sgd(table, ids, offsets, gradients)
        return before, lookup(new, ids, offsets), lookup(table, ids[::-1], offsets), new

    result = tpusim.run(around, *WORK, chip=chip, donate=0)
    assert_same_bits(result.output, around(*WORK))
    if chip == "v5p":
        assert phases(result) == ["lookup", "lookup", "update", "lookup"]
        assert "copy" not in [row.name for row in result.ops]


def test_an_old_table_that_is_still_needed_is_copied():
    def both(table, *others):
        return sgd(table, *others), table * sgd(table, *others, learning_rate=1)

    assert_same_bits(run(both, *WORK, donate=0).output, both(*WORK))


@pytest.mark.parametrize("donate", [(), 0])
def test_updates_of_several_tables_are_one_job(donate):
    def update(tables, ids, offsets, gradients):
        return [sgd(x, ids, offsets, gradients * n) for n, x in enumerate(tables, 2)]

    args = [TABLE, SQUARES, -TABLE], *WORK[1:]
    result = run(update, *args, donate=donate)
    assert [job.record.ids for job in result.sparsecore] == [3 * len(IDS)]
    assert_same_bits(result.output, update(*args))


def steps(table, ids, offsets, targets, count=3):
    def step(i, state):
        errors = lookup(state[0], ids, offsets, combiner="mean") - targets
        return with_adagrad(state[0], ids, offsets, errors, state[1], learning_rate=(i + 1) / 4)

    return nn.fori_loop(0, count, step, (table, np.full_like(table, 0.1)))


@pytest.mark.parametrize("chip", ["v5p", FALLBACK])
def test_a_loop_of_steps_with_a_schedule(chip):
    check = tpusim.validate(steps, *WORK, chip=chip, donate=0)
    assert check.ok and check.end_to_end.endswith("agrees")
    assert phases(check.result) == ["lookup", "update"] * 3 * (chip == "v5p")


@pytest.mark.parametrize("width", [128, 16])
@pytest.mark.parametrize("chip", ["v5p", FALLBACK])
def test_a_loop_or_a_branch_copies_no_table(chip, width):
    def maybe(table, squares, *others):
        def step(_, state):
            update = partial(with_adagrad, state[0], *others, state[1])
            return nn.cond(others[0][0] >= 0, update, lambda: state)

        return nn.fori_loop(0, 3, step, (table, squares))

    table, gradients = Shape((10**6, width), "f32"), Shape((len(GRADIENTS), width), "f32")
    result = tpusim.run(maybe, table, table, IDS, OFFSETS, gradients, chip=chip, donate=(0, 1))
    assert 0 < result.traffic["hbm_read"] < table.size


def test_a_long_loop_does_not_keep_each_steps_table(monkeypatch):
    tables, alive = [], []

    def recorded(update, right=fast_values._updated):
        alive.append(sum(table() is not None for table in tables))
        tables.append(weakref.ref((state := right(update))[0]))
        return state

    monkeypatch.setattr(fast_values, "_updated", recorded)
    run(partial(steps, count=8), *WORK, donate=0)
    assert len(alive) == 8 and max(alive) <= 2


def test_a_branch_may_skip_the_update():
    def maybe(flag, table, *others):
        return nn.cond(flag, lambda: sgd(table, *others), lambda: table)

    for flag, expected in ((True, sgd(*WORK)), (False, TABLE)):
        assert_same_bits(run(maybe, np.array(flag), *WORK, donate=1).output, expected)


def test_the_tensorcores_do_not_wait_to_queue_a_lookup_of_the_new_table():
    def beside(table, ids, offsets, gradients, x):
        new = sgd(table, ids, offsets, gradients)
        return np.tanh(x @ x), lookup(new, ids, offsets), new

    result = run(beside, *LARGE, Shape((2048, 2048), "bf16"), donate=0)
    update, after = result.sparsecore
    assert (update.start, after.start) == (0, update.record.cycles)
    assert result.cycles == sum(kernel.cycles for kernel in result.kernels)


def test_the_trace_and_the_debugger_show_an_update(tmp_path):
    def model(*work):
        return sgd(*work) + 1

    result = run(model, *WORK, donate=0)
    result.save_trace(tmp_path / "trace.json")
    result.save_html(tmp_path / "run.html")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"spread", "update", "wait for an update"} <= {event["name"] for event in events}
    debugger, end = tpusim.debug(model, *WORK, chip="v5p", donate=0), result.sparsecore[0].record
    assert debugger.seek(end.cycles - 30).stall.startswith("waiting for an update")
    assert debugger.sparsecore.phase == "update"
    assert_same_bits(debugger.sparsecore.finish().outputs[0], sgd(*WORK))
    assert debugger.step(10**6).cycle == result.cycles
    assert_same_bits(debugger.result.output, result.output)


def test_it_survives_as_text(tmp_path):
    fn = partial(adagrad, combiner="sqrtn", learning_rate=0.5, sharding="block")
    (path := tmp_path / "step.graph").write_text(tpusim.compile(fn, *WORK, WEIGHTS).graph)
    ours, theirs = (run(f, *WORK, WEIGHTS) for f in (fn, tpusim.load(path)))
    assert ours.sparsecore[0].record.to_dict() == theirs.sparsecore[0].record.to_dict()
    assert_same_bits(theirs.output, fn(*WORK, WEIGHTS))


def test_with_no_ids_nothing_changes():
    table, squares = run(lambda t: adagrad(t, [], [0, 0], GRADIENTS[:1]), TABLE).output
    assert_same_bits([table, squares], [TABLE, np.full_like(TABLE, 0.1)])


@pytest.mark.parametrize("options", [{}, pytest.param({"sparse_cores": 0}, marks=pytest.mark.slow)])
def test_bad_bags_are_named(options):
    def update(*work):
        return sgd(*work, **options)

    with pytest.raises(tpusim.Error, match=r"updates_in_graphs.py:\d+: ids\[5\] is 96"):
        run(update, TABLE, np.where(np.arange(120) == 5, 96, IDS), OFFSETS, GRADIENTS)
    with pytest.raises(tpusim.Error, match=r"updates_in_graphs.py:\d+: offsets ends at 119"):
        run(update, TABLE, IDS, OFFSETS.clip(max=119), GRADIENTS)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda t, i, o, g: sgd(t, i, o, t), r"gradients of f32\[16,24\], a row a bag"),
        (lambda t, i, o, g: sgd(t, i, o, g, learning_rate=g[0]), "one f32 number"),
        (lambda t, i, o, g: adagrad(t, i, o, g, accumulator=g), "like the table"),
        (partial(sgd, learning_rate=np.inf), "finite number"),
        (partial(adagrad, learning_rate="fast"), "finite number"),
        (partial(sgd, sharding="replicated"), "one owner"),
        (tl.kernel(lambda *refs: sgd(*(x[...] for x in refs[:4])), LARGE[3]), "a kernel cannot"),
        (partial(sgd, lr=1), "no option 'lr'"),
        (partial(sgd, sparse_cores=9), "use fewer"),
    ],
)
def test_misuse(fn, message):
    with pytest.raises(tpusim.Error, match=message):
        run(fn, *WORK)


def sharded_step(table, ids, offsets, targets, squares, spec):
    errors = lookup(table := pod.constrain(table, spec), ids, offsets) - targets
    return with_adagrad(table, ids, offsets, errors, squares, WEIGHTS, learning_rate=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["v5p", "v5e"])
@pytest.mark.parametrize("spec", [("x", None), (None, "y"), ("y", "x")])
def test_a_sharded_table_is_updated_where_it_is(chip, spec):
    args, mesh = (*WORK, SQUARES), {"x": 2, "y": 2}
    expected = sharded_step(*args, spec=(None, None))
    step, specs = partial(sharded_step, spec=spec), [spec, None, None, None, spec]
    planned = pod.run(step, *args, mesh=mesh, specs=specs, chip=chip)
    check = tpusim.validate(step, *args, chip=chip, topology="2x2", donate=(0, 4))
    assert check.ok
    for result in (planned, check.result):
        np.testing.assert_allclose(result.output, expected, rtol=1e-4, atol=1e-5)
        assert all(x["bytes"] <= GRADIENTS.nbytes for x in result.to_dict()["collectives"])


@pytest.mark.slow
@pytest.mark.parametrize("combiner", ["mean", "sqrtn"])
def test_any_combiner_can_be_sharded_by_rows(combiner):
    def step(table, ids, offsets, targets):
        errors = lookup(table, ids, offsets, WEIGHTS, combiner) - targets
        return sgd(table, ids, offsets, errors, WEIGHTS, combiner, learning_rate=1)

    result = pod.run(step, *WORK, mesh={"x": 4}, specs=["x", None, None, None], chip="v5p")
    np.testing.assert_allclose(result.output, step(*WORK), atol=1e-5)
    assert [x["op"] for x in result.collectives] == ["all_reduce"]


@pytest.mark.slow
def test_an_update_runs_beside_a_kernel_that_spans_chips():
    def both(x, *work):
        return tpusim.kernels.all_gather(x), sgd(*work)

    on_slice = partial(run, both, TABLE, *WORK, topology="2x2", donate=1)
    fast, stepped = on_slice(), on_slice(engine="stepped")
    assert fast.cycles == stepped.cycles
    assert_same_bits(fast.output, [TABLE, sgd(*WORK)])


def small_dlrm(optimizer):
    shapes, (batch,) = dlrm.inputs(tables=3, rows=50, batch=16, batches=1)
    model = {"tables": [normal(50, dlrm.WIDTH, seed=n) / 20 for n in range(3)]}
    for name in ("bottom", "top"):
        model[name] = [
            (normal(*w.shape) / w.shape[0] ** 0.5, normal(*b.shape) / 10) for w, b in shapes[name]
        ]
    if optimizer == "adagrad":
        model["accumulators"] = [np.full_like(x, 0.1) for x in model["tables"]]
    return model, (normal(16, dlrm.FEATURES), batch[1]), np.float32(normal(16, 1) > 0)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_a_dlrm_step_follows_jaxs_gradients(optimizer):
    jax = pytest.importorskip("jax")
    model, (features, bags), clicks = args = small_dlrm(optimizer)

    def mlp(x, layers):
        for number, (weights, bias) in enumerate(layers):
            x = (jax.nn.relu(x) if number else x) @ weights + bias
        return x

    def loss(model):
        dense = jax.nn.relu(mlp(features, model["bottom"]))
        pairs = zip(model["tables"], bags, strict=True)
        rows = [table[ids].reshape(16, dlrm.BAG, -1).sum(axis=1) for table, (ids, _) in pairs]
        stacked = jax.numpy.stack([dense, *rows], axis=1)
        joined = jax.numpy.hstack([dense, (stacked @ stacked.mT).reshape(16, -1)])
        logits = mlp(joined, model["top"])
        return -(jax.nn.log_sigmoid(logits * (2 * clicks - 1))).mean()

    value, gradients = jax.value_and_grad(loss)(model)
    if optimizer == "adagrad":
        gradients["accumulators"] = [-(g**2) for g in gradients["tables"]]
        gradients["tables"] = [g / np.sqrt(0.1 + g**2) for g in gradients["tables"]]
    new, found = run(partial(dlrm.train, rate=1.0), *args, donate=0, precision="highest").output
    assert found == pytest.approx(float(value), rel=1e-5)
    for old, ours, step in zip(*map(jax.tree.leaves, (model, new, gradients)), strict=True):
        np.testing.assert_allclose(old - ours, step, atol=1e-3 * np.abs(step).max() + 3e-8)


@pytest.mark.slow
def test_a_dlrms_updates_run_beside_its_dense_gradients():
    model, (batch,) = dlrm.inputs(tables=3, rows=100_000, batch=256, batches=1)
    result = run(dlrm.train, model, batch, Shape((256, 1), "f32"), donate=0)
    assert phases(result) == ["lookup", "update"]
    assert [job.record.ids for job in result.sparsecore] == [3 * 256 * dlrm.BAG] * 2
    lookups, updates = (job.record.cycles for job in result.sparsecore)
    assert result.breakdown["sync_wait"] < lookups + updates / 2
    assert result.traffic["hbm_write"] < 4 * model["tables"][0].size
