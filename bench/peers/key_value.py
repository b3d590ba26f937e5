"""LMDB and RocksDB as row stores, with Adagrad in NumPy. A value is a row and its accumulator."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import lmdb
import numpy as np
import rocksdict
from numpy.typing import NDArray
from scipy import sparse

from bench import workloads
from bench.contender import Contender
from bench.formulas import ACCUMULATOR, FORMULAS
from bench.machine import THREADS
from bench.workloads import STEP_IDS, Int64s


def _split(array: NDArray[Any]) -> list[bytes]:
    """The bytes of each item along the first axis, made without a loop in Python."""
    pieces: list[bytes] = array.reshape(-1).view(f"V{array[0].nbytes}").tolist()
    return pieces


@dataclass
class KeyValue(Contender):
    """Reads and writes each distinct id once a step, in key order. All data fits in memory."""

    _: KW_ONLY
    path: str

    @abstractmethod
    def read(self, keys: list[bytes]) -> list[bytes]:
        """The value of each key."""

    @abstractmethod
    def write(self, keys: list[bytes], values: list[bytes]) -> None:
        """Store the values, with no sync."""

    def sorted_items(self) -> Iterator[tuple[list[bytes], list[bytes]]]:
        """Batches of the initial keys and values, in the order that loads fastest."""
        first = workloads.initial_rows(self.dim)
        values = _split(np.hstack([first, np.full_like(first, ACCUMULATOR)]))
        keys = workloads.ids_of(np.arange(self.rows)).view(np.uint64)
        order = keys.argsort()
        for chunk in workloads.chunks(self.rows):
            numbers = order[chunk]
            chunk_values = [values[n] for n in (numbers % STEP_IDS).tolist()]
            yield _split(keys[numbers].astype(">u8")), chunk_values

    def batch(self, numbers: Int64s, bag: int | None) -> Any:
        return workloads.ids_of(numbers[0]).view(np.uint64)

    def gradients(self, grads: NDArray[Any]) -> Any:
        count = grads.shape[1]
        return grads[0], np.ones(count, np.float32), np.arange(count + 1)

    def pull(self, batch: Any) -> tuple[Any, Any]:
        ids, inverse = np.unique(batch, return_inverse=True)
        keys = _split(ids.astype(">u8"))
        values = np.frombuffer(b"".join(self.read(keys)), np.float32).reshape(len(keys), 2, -1)
        weights = values[:, 0].copy()
        return weights.take(inverse, axis=0), (keys, inverse, weights, values[:, 1])

    def push(self, context: Any, grads: Any) -> None:
        keys, inverse, weights, accumulators = context
        rows, ones, columns = grads
        # A sparse product sums duplicates several times faster than `np.add.at`.
        summed = sparse.csc_array((ones, inverse, columns), (len(keys), len(ones))) @ rows
        updated = FORMULAS["adagrad"].update(np, 0, summed, weights, accumulators)
        self.write(keys, _split(np.hstack(updated)))


@dataclass
class Lmdb(KeyValue):
    """One write transaction stays open, as it would from one checkpoint to the next."""

    def __post_init__(self) -> None:
        self._database = lmdb.open(self.path, map_size=2**40, meminit=False, readahead=False)
        with self._database.begin(write=True) as loading:
            for keys, values in self.sorted_items():
                loading.cursor().putmulti(zip(keys, values, strict=True), append=True)
        self._transaction = self._database.begin(write=True)
        self._cursor = self._transaction.cursor()

    def read(self, keys: list[bytes]) -> list[bytes]:
        return [value for _, value in self._cursor.getmulti(keys)]

    def write(self, keys: list[bytes], values: list[bytes]) -> None:
        self._cursor.putmulti(zip(keys, values, strict=True))


@dataclass
class RocksDb(KeyValue):
    """No write-ahead log or compression; Bloom filters; a warm block cache that holds all rows."""

    def __post_init__(self) -> None:
        options = self._options()
        self._database = rocksdict.Rdict(self.path, options)
        self._unlogged = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True
        moving = rocksdict.IngestExternalFileOptions()
        moving.set_move_files(True)
        file = f"{self.path}/loading.sst"
        for keys, values in self.sorted_items():
            writer = rocksdict.SstFileWriter(options)
            writer.open(file)
            for key, value in zip(keys, values, strict=True):
                writer[key] = value
            writer.finish()
            self._database.ingest_external_file([file], moving)
            self.read(keys[:: max(1, 400 // self.dim)])  # A key or more in every 4 KiB block.

    def _options(self) -> Any:
        blocks = rocksdict.BlockBasedOptions()
        blocks.set_bloom_filter(10, False)
        blocks.set_block_cache(rocksdict.Cache(self.rows * self.dim * 10 + 2**27))
        options = rocksdict.Options(raw_mode=True)
        options.set_block_based_table_factory(blocks)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_max_background_jobs(THREADS)
        options.set_write_buffer_size(2**28)
        options.set_max_write_buffer_number(3)
        options.set_memtable_whole_key_filtering(True)
        options.set_memtable_prefix_bloom_ratio(0.05)
        # Hot rows overwrite their entry in the memtable, which needs a single writer.
        options.set_inplace_update_support(True)
        options.set_allow_concurrent_memtable_write(False)
        return options

    def read(self, keys: list[bytes]) -> list[bytes]:
        values: list[bytes] = self._database.get(keys)
        return values

    def write(self, keys: list[bytes], values: list[bytes]) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        put = batch.put
        for key, value in zip(keys, values, strict=True):
            put(key, value)
        self._database.write(batch, self._unlogged)
