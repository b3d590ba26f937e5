"""EmberVault tables in TensorFlow and Keras models."""

from embervault.storage.extras import require

require("tensorflow", "tensorflow")

# ruff: noqa: E402
from embervault.tfbridge.converting import convert_model
from embervault.tfbridge.crash_recovery import CrashRecovery
from embervault.tfbridge.embedding import Embedding
from embervault.tfbridge.exporting import export
from embervault.tfbridge.hashing import HashText, hash_strings
from embervault.tfbridge.optimizer import wrap_optimizer
from embervault.tfbridge.prefetching import prefetch_rows
from embervault.tfbridge.recovery import Position, Recovery, saved_position
from embervault.tfbridge.remote import load_remote
from embervault.tfbridge.temporary import use_store

__all__ = [
    "CrashRecovery",
    "Embedding",
    "HashText",
    "Position",
    "Recovery",
    "convert_model",
    "export",
    "hash_strings",
    "load_remote",
    "prefetch_rows",
    "saved_position",
    "use_store",
    "wrap_optimizer",
]
