"""Embedding tables in a DRAM cache over versioned, incremental checkpoints."""

from embervault.storage.dense import DenseTable
from embervault.storage.errors import (
    CorruptionError,
    StorageError,
    StoreLockedError,
    UncommittedStepWarning,
)
from embervault.storage.hashing import hash_text
from embervault.storage.initializers import (
    Constant,
    GlorotNormal,
    GlorotUniform,
    HeNormal,
    HeUniform,
    Initializer,
    LecunNormal,
    LecunUniform,
    Ones,
    RandomNormal,
    RandomUniform,
    TruncatedNormal,
    Zeros,
)
from embervault.storage.lifecycle import COUNTERS, Lifecycle, Score
from embervault.storage.optimizers import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Nadam,
    Optimizer,
    RMSprop,
    RowwiseAdagrad,
)
from embervault.storage.protocol import Records, StoreLike, TableLike, Version
from embervault.storage.spec import TableSpec
from embervault.storage.store import Store
from embervault.storage.table import Table

__all__ = [
    "COUNTERS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Constant",
    "CorruptionError",
    "DenseTable",
    "Ftrl",
    "GlorotNormal",
    "GlorotUniform",
    "HeNormal",
    "HeUniform",
    "Initializer",
    "LecunNormal",
    "LecunUniform",
    "Lifecycle",
    "Nadam",
    "Ones",
    "Optimizer",
    "RMSprop",
    "RandomNormal",
    "RandomUniform",
    "Records",
    "RowwiseAdagrad",
    "Score",
    "StorageError",
    "Store",
    "StoreLike",
    "StoreLockedError",
    "Table",
    "TableLike",
    "TableSpec",
    "TruncatedNormal",
    "UncommittedStepWarning",
    "Version",
    "Zeros",
    "hash_text",
]
