"""Random histories of every operation, on every backend, against the NumPy model."""

import contextlib
import copy
import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.model import EDGE_IDS, ModelTable, assert_same_records

from embervault.storage import SGD, Adagrad, Adam, Lifecycle, RandomUniform, Score, Store

OPTIMIZERS = [SGD(0.1, momentum=0.5), Adagrad(0.05), Adagrad(0.5), Adam(0.01)]
LIFE = Lifecycle(2, max_steps_unseen=6, max_days_unseen=2, max_rows=8, score=Score(threshold=0.15))
# The wide table makes enough garbage to set off background compaction.
TABLES = {
    "plain": (3, "float32", None),
    "wide": (2048, "float64", None),
    "counted": (5, "bfloat16", LIFE),
}
ALL_IDS = [*EDGE_IDS, *range(1, 25)]
KEEP = 2

names = st.sampled_from(list(TABLES))
id_lists = st.lists(st.sampled_from(ALL_IDS), max_size=40) | st.just(ALL_IDS)
seeds = st.integers(0, 2**16)
caches = st.sampled_from([0, 300, 100_000, 10**8])


class State:
    def __init__(self):
        self.tables, self.step, self.day, self.attachments = {}, 0, 0, {}

    def copy(self):
        twin = copy.copy(self)
        twin.tables = {name: table.copy() for name, table in self.tables.items()}
        return twin


def assert_shows(store, state):
    assert (store.step, store.day) == (state.step, state.day)
    assert dict(store.attachments) == state.attachments
    assert set(store.tables) == set(state.tables)
    for name, model in state.tables.items():
        table = store.table(name)
        assert (len(table), table.pushes) == (len(model.rows), model.t)
        assert_same_records(table.spec, table.scan_records(), model.rows)
        assert_same_records(table.spec, table.scan_records(candidates=True), model.waiting)
        assert_pulls(table, model, ALL_IDS)


def assert_pulls(table, model, ids):
    expected = np.array([model.weights(i) for i in ids]).reshape(-1, model.dim)
    np.testing.assert_allclose(table.pull(ids), expected, rtol=0, atol=1e-13)
    assert table.contains(ids).tolist() == [i in model.rows for i in ids]


class Machine(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        self.backend, self.folder = backend, tempfile.mkdtemp(dir="/dev/shm")
        self.now, self.kept, self.named, self.newest = State(), {}, set(), 0
        self.store = self.reader = None

    @initialize(cache=caches)
    def open(self, cache):
        options = {"backend": self.backend, "keep": KEEP, "autocommit": False}
        self.store = Store(self.folder, cache_bytes=cache, **options)

    def teardown(self):
        for store in (self.store, self.reader):
            if store:
                store.close()
        shutil.rmtree(self.folder)

    def table(self, name):
        if name not in self.now.tables:
            dim, dtype, life = TABLES[name]
            self.now.tables[name] = ModelTable(dim, dtype, OPTIMIZERS[1], 7, life)
            options = {"dtype": dtype, "lifecycle": life, "initializer": RandomUniform(seed=7)}
            self.store.table(name, dim, optimizer=OPTIMIZERS[1], **options)
        return self.store.table(name), self.now.tables[name]

    def values(self, model, ids, seed):
        return np.random.default_rng(seed).normal(size=(len(ids), model.dim)).astype(model.real)

    def committed(self):
        self.newest += 1
        self.kept[self.newest] = self.now.copy()
        self.let_go(list(self.kept))

    def let_go(self, versions):
        recent = list(self.kept)[-KEEP:]
        for version in set(versions) - self.named - set(recent):
            del self.kept[version]

    def durable(self, data):
        self.last_checkpoint.wait()
        return data.draw(st.sampled_from(list(self.kept)))

    @rule(name=names, ids=id_lists, seed=seeds, times=st.integers(1, 3))
    def push(self, name, ids, seed, times):
        table, model = self.table(name)
        grads = self.values(model, ids, seed)
        clicks = [float(i % 3 == seed % 3) for i in ids] if model.lifecycle else None
        for _ in range(times):
            table.push(ids, grads, clicks=clicks)
            model.push(ids, grads, clicks, self.now.step, self.now.day)
        assert_pulls(table, model, ids)

    @rule(name=names, ids=id_lists.filter(len), seed=seeds)
    def refused_push(self, name, ids, seed):
        table, model = self.table(name)
        grads = self.values(model, ids, seed)
        grads[seed % len(ids), -1] = np.nan
        with pytest.raises(ValueError, match=f"id {ids[seed % len(ids)]} "):
            table.push(ids, grads)

    @rule(name=names, ids=id_lists, seed=seeds)
    def assign(self, name, ids, seed):
        table, model = self.table(name)
        table.assign(ids, self.values(model, ids, seed))
        model.assign(ids, self.values(model, ids, seed), self.now.step, self.now.day)

    @rule(name=names, ids=id_lists)
    def delete(self, name, ids):
        for table in self.table(name):
            table.delete(ids)

    @rule(name=names, ids=id_lists)
    def prefetch(self, name, ids):
        self.table(name)[0].prefetch(ids)

    @rule(name=names, optimizer=st.sampled_from(OPTIMIZERS))
    def set_optimizer(self, name, optimizer):
        for table in self.table(name):
            table.set_optimizer(optimizer)

    @rule(name=names, drop=st.booleans())
    def clear(self, name, drop):
        table, model = self.table(name)
        model.rows, model.waiting, model.t = {}, {}, 0
        if drop:
            self.store.drop(name)
            del self.now.tables[name]
        else:
            table.clear()

    @rule()
    def shrink(self):
        table, model = self.table("counted")
        assert table.shrink() == model.shrink(self.now.step, self.now.day)

    @rule(days=st.integers(0, 1))
    def end_step(self, days):
        self.now.step += 1
        self.now.day += days
        self.store.end_step()
        self.store.set_day(self.now.day)

    @rule(name=names, ids=id_lists, seed=seeds, optimizer=st.sampled_from(OPTIMIZERS))
    def undone_block(self, name, ids, seed, optimizer):
        before = self.now.copy()
        with contextlib.suppress(KeyboardInterrupt), self.store.atomic():
            self.push(name, ids, seed, 2)
            self.delete(name, ids[::3])
            self.set_optimizer(name, optimizer)
            if seed % 3 == 0:
                self.clear(name, drop=True)
            raise KeyboardInterrupt
        self.now = before

    @rule(named=st.booleans(), size=st.sampled_from([None, 0, 1, 4096, 9000]), seed=seeds)
    def checkpoint(self, named, size, seed):
        blob = None if size is None else np.random.default_rng(seed).bytes(size)
        merged = {**self.now.attachments, f"blob{seed % 2}": blob}
        self.now.attachments = {name: value for name, value in merged.items() if value is not None}
        name = f"v{self.newest + 1}" if named else None
        self.last_checkpoint = self.store.checkpoint(name, {f"blob{seed % 2}": blob})
        self.named |= {self.newest + 1} if named else set()
        self.committed()
        assert self.last_checkpoint.version == self.newest

    @rule(cache=caches, commit=st.booleans())
    def reopen(self, cache, commit):
        """Without a commit it is a crash: evicted rows are in the log, and must not come back."""
        if commit:
            self.checkpoint(False, None, 0)
        self.store.close()
        self.open(cache)
        self.now = self.kept[self.newest].copy() if self.kept else State()
        assert_shows(self.store, self.now)

    @rule()
    def compact(self):
        self.store.compact()

    @rule()
    def scan(self):
        assert_shows(self.store, self.now)

    @precondition(lambda self: self.kept)
    @rule(data=st.data())
    def revert(self, data):
        version = self.durable(data)
        self.store.revert(version)
        self.now = self.kept[version].copy()
        self.committed()

    @precondition(lambda self: self.named)
    @rule()
    def release(self):
        version = min(self.named)
        self.store.release(f"v{version}")
        self.named.remove(version)
        self.let_go([version])

    @precondition(lambda self: self.kept)
    @rule(data=st.data(), fresh=st.booleans())
    def read_a_version(self, data, fresh):
        version = self.durable(data)
        assert [kept.version for kept in self.store.versions()] == list(self.kept)
        if self.reader:
            assert_shows(self.reader, self.read)
        if self.reader and not fresh:
            self.reader.refresh(version)
        else:
            if self.reader:
                self.reader.close()
            self.reader = Store(self.folder, readonly=True, version=version)
        self.read = self.kept[version]
        assert_shows(self.reader, self.read)

    @precondition(lambda self: self.kept)
    @rule(data=st.data(), name=names)
    def changes_between_versions(self, data, name):
        """Taking away what was replaced and adding what was written turns one into the other."""
        a, b = self.durable(data), self.durable(data)

        def records(version, unless=None):
            batches = self.store.records_at(name, version, unless=unless)
            return {(i, r.tobytes()) for batch in batches for i, r in zip(*batch, strict=True)}

        assert records(a) - records(a, unless=b) | records(b, unless=a) == records(b)
        assert self.store.attachments_at(a) == self.kept[a].attachments

    @invariant()
    def stays_within_its_cache(self):
        if self.store:
            stats = self.store.stats()
            assert stats.cache_bytes <= stats.cache_bytes_max
            assert stats.rows == sum(len(model.rows) for model in self.now.tables.values())


@pytest.mark.parametrize("backend", ["mmap", "pmem", "lmdb"])
@pytest.mark.parametrize("examples", [30, pytest.param(1000, marks=pytest.mark.soak)])
@pytest.mark.timeout(3600)
def test_the_store_agrees_with_the_model(backend, examples, monkeypatch):
    monkeypatch.setenv("PMEM2_FORCE_GRANULARITY", "CACHE_LINE")
    run_state_machine_as_test(
        lambda: Machine(backend),
        settings=settings(
            max_examples=examples,
            stateful_step_count=60,
            deadline=None,
            derandomize=True,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
