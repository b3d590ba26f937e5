"""FBGEMM's table-batched embedding bags on the CPU, with fused Adagrad."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as bags
from numpy.typing import NDArray

from bench import workloads
from bench.contender import Contender
from bench.formulas import ACCUMULATOR, EPSILON, RATE
from bench.machine import THREADS
from bench.workloads import Int64s

torch.set_num_threads(THREADS)


@dataclass
class Fbgemm(Contender):
    """Plain arrays: it is given row numbers, and so hashes nothing. `dim` is a multiple of 4."""

    def __post_init__(self) -> None:
        table = self.rows, self.dim, bags.EmbeddingLocation.HOST, bags.ComputeDevice.CPU
        self._bags = bags.SplitTableBatchedEmbeddingBagsCodegen(
            [table] * self.tables,
            optimizer=bags.OptimType.EXACT_ADAGRAD,
            learning_rate=RATE,
            eps=EPSILON,
            pooling_mode=bags.PoolingMode.SUM,
            stochastic_rounding=False,
        )
        first = torch.from_numpy(workloads.initial_rows(self.dim))
        for weights in self._bags.split_embedding_weights():
            for chunk in weights.split(len(first)):
                chunk.copy_(first[: len(chunk)])
        for (accumulators,) in self._bags.split_optimizer_states():
            accumulators.fill_(ACCUMULATOR)

    def batch(self, numbers: Int64s, bag: int | None) -> Any:
        return torch.from_numpy(numbers.ravel()), torch.arange(0, numbers.size + 1, bag or 1)

    def gradients(self, grads: NDArray[Any]) -> Any:
        return torch.from_numpy(np.concatenate(list(grads), axis=1))

    def as_array(self, pulled: Any) -> NDArray[Any]:
        return np.array(np.split(pulled.detach().numpy(), self.tables, axis=1))

    def pull(self, batch: Any) -> tuple[Any, Any]:
        pooled = self._bags(*batch)
        return pooled, pooled

    def push(self, context: Any, grads: Any) -> None:
        context.backward(grads)
