"""Each optimizer against Keras's dense update on the summed gradient of the touched rows."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import embervault.storage as ev

ROWS, DIM, STEPS = 12, 19, 100
SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.875, "weight_decay": 0.125}),
    ("SGD", {"momentum": 0.5, "nesterov": True}),
    ("Adagrad", {}),
    ("Adagrad", {"initial_accumulator_value": 0.0, "epsilon": 2**-10}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.75, "epsilon": 2**-10}),
    ("Adam", {}),
    ("Adam", {"beta_1": 0.5, "beta_2": 0.875, "epsilon": 2**-10, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.25, "beta_1": 0.75, "beta_2": 0.875, "amsgrad": True}),
    ("Adamax", {}),
    ("Adamax", {"beta_1": 0.5, "beta_2": 0.75}),
    ("Nadam", {}),
    ("Nadam", {"beta_1": 0.5, "beta_2": 0.875}),
    ("RMSprop", {}),
    ("RMSprop", {"rho": 0.75, "momentum": 0.5}),
    ("RMSprop", {"rho": 0.875, "centered": True}),
    ("RMSprop", {"rho": 0.875, "momentum": 0.5, "centered": True}),
    ("Ftrl", {}),
    ("Ftrl", {"learning_rate_power": -0.75, "initial_accumulator_value": 0.5}),
    (
        "Ftrl",
        {
            "initial_accumulator_value": 0.25,
            "l1_regularization_strength": 0.5,
            "l2_regularization_strength": 0.25,
            "l2_shrinkage_regularization_strength": 0.125,
            "beta": 0.5,
        },
    ),
]


def steps(dtype):
    rng = np.random.default_rng(0)
    for step in range(STEPS):
        ids = rng.integers(0, ROWS, 10)
        yield ids, rng.normal(size=(10, DIM)).astype(dtype), 2.0 ** -(5 + step % 3)


def summed(ids, grads):
    total = np.zeros((ROWS, DIM), grads.dtype)
    np.add.at(total, ids, grads)
    return total, np.isin(np.arange(ROWS), ids)[:, None]


def train_keras(name, settings, start):
    weights = keras.Variable(start, dtype=start.dtype.name)
    optimizer = getattr(keras.optimizers, name)(**settings)
    optimizer.build([weights])
    state = [weights, *(v for v in optimizer.variables if v.shape == weights.shape)]

    @tf.function
    def step(total, touched, rate):
        before = [tf.identity(variable) for variable in state]
        optimizer.learning_rate = rate
        optimizer.apply([total], [weights])
        for variable, old in zip(state, before, strict=True):
            variable.assign(tf.where(touched, variable, old))

    for ids, grads, rate in steps(start.dtype):
        step(*summed(ids, grads), np.float32(rate))
    return weights.numpy()


def train_ours(folder, optimizer, start):
    with ev.Store(folder) as store:
        table = store.table("t", initializer=start, dtype=start.dtype, optimizer=optimizer)
        for ids, grads, rate in steps(start.dtype):
            table.push(ids, grads, rate)
        return table.pull(np.arange(ROWS))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_it_matches_keras(tmp_path, name, settings, dtype):
    start = np.random.default_rng(1).normal(0, 0.1, (ROWS, DIM)).astype(dtype)
    ours = train_ours(tmp_path, getattr(ev, name)(**settings), start)
    # Keras rounds some constants to float32 whatever the variable's type. Settings that float32
    # holds exactly avoid that, but Nadam's decay of 0.96 is not a setting.
    exact = dtype == "float64" and settings and name != "Nadam"
    tolerance = 1e-10 if exact else 1e-5
    np.testing.assert_allclose(ours, train_keras(name, settings, start), rtol=0, atol=tolerance)
    assert np.abs(ours - start).max() > 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-10)])
def test_rowwise_adagrad_has_one_accumulator_a_row(tmp_path, dtype, tolerance):
    start = np.zeros((ROWS, DIM), dtype)
    weights, accumulators = np.zeros((ROWS, DIM)), np.full((ROWS, 1), 0.1)
    for ids, grads, rate in steps(start.dtype):
        total = summed(ids, grads)[0].astype(np.float64)
        accumulators += (total**2).mean(axis=1, keepdims=True)
        weights -= rate * total / np.sqrt(accumulators + 1e-7)
    np.testing.assert_allclose(
        train_ours(tmp_path, ev.RowwiseAdagrad(), start), weights, atol=tolerance
    )


@pytest.mark.parametrize("name", sorted({name for name, _ in SETTINGS}))
def test_arguments_and_defaults_are_those_of_keras(name):
    ours = inspect.signature(getattr(ev, name)).parameters
    theirs = inspect.signature(getattr(keras.optimizers, name)).parameters
    positional = [p.name for p in ours.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]
    assert {name: p.default for name, p in ours.items()} == {
        name: theirs[name].default for name in ours
    }


def test_a_zero_gradient_leaves_a_fresh_row_finite(tmp_path):
    optimizers = [getattr(ev, name)(**settings) for name, settings in SETTINGS]
    optimizers += [ev.RowwiseAdagrad(), ev.Ftrl(initial_accumulator_value=0.0)]
    with ev.Store(tmp_path) as store:
        for number, optimizer in enumerate(optimizers):
            table = store.table(str(number), 3, optimizer=optimizer)
            table.push([1], np.zeros((1, 3)))
            records = table.pull_records([1]).records
            assert all(np.isfinite(records[name]).all() for name in records.dtype.names), optimizer
