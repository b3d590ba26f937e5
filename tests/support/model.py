"""A plain NumPy model of a table, written from the manual: the oracle of the storage tests."""

import numpy as np

from embervault.storage import SGD, Adagrad, Adam

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15
EDGE_IDS = [0, -1, -2, 2**63 - 1, -(2**63), 2**53 + 1]


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def random_words(seed, row_id, count):
    key = mix((row_id & MASK) ^ mix(seed + GOLDEN & MASK))
    counter = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GOLDEN) + np.uint64(key)
    return mix(counter)


def uniform_row(seed, row_id, dim, low=-0.05, high=0.05):
    return low + (random_words(seed, row_id, dim) >> 40) / 2**24 * (high - low)


def to_bfloat16(values, noise=None):
    bits = np.asarray(values, np.float32).view(np.uint32)
    carry = 0x7FFF + (bits >> 16 & 1) if noise is None else noise
    return ((bits + carry) & 0xFFFF0000).astype(np.uint32).view(np.float32)


class ModelTable:
    """`rows` maps an id to its fields by name; `waiting` holds the counters of candidates."""

    def __init__(self, dim, dtype, optimizer, seed, lifecycle=None):
        self.dim, self.dtype, self.optimizer, self.seed = dim, dtype, optimizer, seed
        self.lifecycle = lifecycle
        self.real = np.float64 if dtype == "float64" else np.float32
        self.rows, self.waiting, self.t = {}, {}, 0

    def copy(self):
        twin = ModelTable(self.dim, self.dtype, self.optimizer, self.seed, self.lifecycle)
        twin.rows = {i: dict(row) for i, row in self.rows.items()}
        twin.waiting = {i: dict(row) for i, row in self.waiting.items()}
        twin.t = self.t
        return twin

    def stored(self, weights):
        weights = np.asarray(weights, self.real)
        return to_bfloat16(weights) if self.dtype == "bfloat16" else weights

    def weights(self, row_id):
        if row_id in self.rows:
            return self.rows[row_id]["weights"]
        return self.stored(uniform_row(self.seed, row_id, self.dim))

    def fresh_slots(self):
        names = {SGD: {"momentum": 0}, Adagrad: {"accumulator": 0.1}}
        initial = names.get(type(self.optimizer), {"momentum": 0, "velocity": 0})
        return {name: np.full(self.dim, value, self.real) for name, value in initial.items()}

    def counters(self, row_id, step, day):
        zero = {"count": 0, "show": np.float32(0), "click": np.float32(0)}
        fresh = {"last_step": step, "last_day": day, **zero} if self.lifecycle else {}
        return self.waiting.pop(row_id, fresh)

    def create(self, row_id, counters):
        self.rows[row_id] = {"weights": self.weights(row_id), **self.fresh_slots(), **counters}

    def update(self, row, g):
        real, o, w = self.real, self.optimizer, row["weights"]
        rate = real(o.learning_rate)
        if isinstance(o, SGD):
            row["momentum"] = row["momentum"] * real(o.momentum) - g * rate
            return w + row["momentum"]
        if isinstance(o, Adagrad):
            row["accumulator"] = row["accumulator"] + g * g
            return w - rate * g / np.sqrt(row["accumulator"] + real(o.epsilon))
        assert isinstance(o, Adam)
        m = row["momentum"] = row["momentum"] + (g - row["momentum"]) * real(1 - o.beta_1)
        v = row["velocity"] = row["velocity"] + (g * g - row["velocity"]) * real(1 - o.beta_2)
        rate = real(o.learning_rate * (1 - o.beta_2**self.t) ** 0.5 / (1 - o.beta_1**self.t))
        return w - m * rate / (np.sqrt(v) + real(o.epsilon))

    def push(self, ids, grads, clicks=None, step=0, day=0):
        self.t += 1
        sums = {}
        for at, row_id in enumerate(ids):
            g, shows, clicked = sums.get(row_id, (0, 0, 0))
            sums[row_id] = g + grads[at], shows + 1, clicked + (clicks[at] if clicks else 0)
        for row_id, (g, shows, clicked) in sums.items():
            counters = self.rows.get(row_id) or self.counters(row_id, step, day)
            if self.lifecycle:
                counters.update(last_step=step, last_day=day, count=counters["count"] + 1)
                counters["show"] += np.float32(shows)
                counters["click"] += np.float32(clicked)
            if row_id not in self.rows:
                if self.lifecycle and counters["count"] < self.lifecycle.min_count:
                    self.waiting[row_id] = counters
                    continue
                self.create(row_id, counters)
            row = self.rows[row_id]
            row["weights"] = self.update(row, g)
            if self.dtype == "bfloat16":
                push_seed = mix(self.seed + (self.t + 1) * GOLDEN & MASK)
                noise = random_words(push_seed, row_id, self.dim // 4 + 1).view(np.uint16)
                row["weights"] = to_bfloat16(row["weights"], noise[: self.dim])

    def assign(self, ids, rows, step=0, day=0):
        for row_id, weights in zip(ids, rows, strict=True):
            if row_id not in self.rows:
                self.create(row_id, self.counters(row_id, step, day))
            self.rows[row_id]["weights"] = self.stored(weights)

    def delete(self, ids):
        for row_id in ids:
            self.rows.pop(row_id, None)
            self.waiting.pop(row_id, None)

    def set_optimizer(self, optimizer):
        old_slots, changed = self.fresh_slots(), type(optimizer) is not type(self.optimizer)
        self.optimizer = optimizer
        if changed:
            self.t = 0
            for row_id, row in self.rows.items():
                kept = {name: value for name, value in row.items() if name not in old_slots}
                self.rows[row_id] = kept | self.fresh_slots()

    def shrink(self, step, day):
        life, before = self.lifecycle, len(self.rows)
        for row_id, row in [*self.rows.items(), *self.waiting.items()]:
            row["show"] *= np.float32(life.score.decay)
            row["click"] *= np.float32(life.score.decay)
            score = 0.1 * (float(row["show"]) - float(row["click"])) + float(row["click"])
            if (
                score < life.score.threshold
                or step - row["last_step"] > life.max_steps_unseen
                or day - row["last_day"] > life.max_days_unseen
            ):
                self.delete([row_id])
        by_age = sorted(self.rows, key=lambda row_id: (self.rows[row_id]["last_step"], row_id))
        self.delete(by_age[: max(len(by_age) - life.max_rows, 0)])
        return before - len(self.rows)


def assert_same_records(spec, batches, expected):
    """`batches` of records hold exactly the ids of `expected`, each once, with its fields."""
    seen = []
    for ids, records in batches:
        seen += ids.tolist()
        for field in records.dtype.names:
            stored = spec.weights_of(records) if field == "weights" else records[field]
            wanted = np.array([expected[row_id][field] for row_id in ids.tolist()])
            # Only Adam's power in float64 can differ from NumPy's, in the last bits.
            tolerance = 1e-13 if stored.dtype == np.float64 else 0
            assert np.abs(stored - wanted).max() <= tolerance, field
    assert sorted(seen) == sorted(expected)


def contents(table):
    """Every record's bytes by id."""
    return {
        row_id: record.tobytes()
        for ids, records in table.scan_records()
        for row_id, record in zip(ids.tolist(), records, strict=True)
    }
