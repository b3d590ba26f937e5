"""A store with no servers: each worker holds one shard, and collectives carry the messages.

Each pair of workers is a collective group, in which a broadcast carries a request or a reply.
All else (partitioning, synchronous steps, cluster checkpoints) is the same code as with servers.
"""

import itertools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from embervault.ps import wire
from embervault.ps.errors import ClusterError
from embervault.ps.links import TIMEOUT_SECONDS, Link, Patience, Shards
from embervault.ps.local import LocalLink
from embervault.ps.partition import PartitionKind
from embervault.ps.security import FilePath
from embervault.ps.session import Role, Session
from embervault.ps.shard import Shard
from embervault.ps.store import ClusterStore
from embervault.ps.wire import Message
from embervault.tfbridge.cluster import cluster_errors

_FIRST_GROUP = 2**29  # far above the keys that strategies count up from 1
_FIRST_FRAME_WORDS = 256
_SIZE_CLASSES = 512
_FAREWELL_SECONDS = 10

_opened = itertools.count()


def _size_class(words: int) -> tuple[int, int]:
    """A number for the frames that hold `words`, and their size: at most an eighth more."""
    shift = max(words.bit_length() - 4, 0)
    steps = -(-words >> shift)
    return 16 * shift + steps, steps << shift


class _Pipe:
    """Bytes, one way, between two workers. Both ends must know a broadcast's shape beforehand,
    so a small first frame gives the length, and a second one carries what did not fit."""

    def __init__(self, device: str, group: int, lane: int) -> None:
        self._device, self._group, self._lane = device, group, lane

    def send(self, data: bytes) -> None:
        head_bytes = 8 * (_FIRST_FRAME_WORDS - 1)
        self._send_frame(len(data).to_bytes(8, "little") + data[:head_bytes], 0, _FIRST_FRAME_WORDS)
        if rest := memoryview(data)[head_bytes:]:
            self._send_frame(rest, *_size_class(-(-len(rest) // 8)))

    def receive(self) -> bytes:
        head = self._receive_frame(0, _FIRST_FRAME_WORDS)
        size, head = int.from_bytes(head[:8], "little"), head[8:]
        if size <= len(head):
            return bytes(head[:size])
        rest = self._receive_frame(*_size_class(-(-(size - len(head)) // 8)))
        return b"".join((head, rest[: size - len(head)]))

    def _send_frame(self, data: bytes | memoryview, size_class: int, words: int) -> None:
        frame = np.zeros(words, np.int64)
        frame.data.cast("B")[: len(data)] = data
        self._run(tf.raw_ops.CollectiveBcastSendV2, size_class, input=frame)

    def _receive_frame(self, size_class: int, words: int) -> memoryview:
        frame = self._run(tf.raw_ops.CollectiveBcastRecvV2, size_class, shape=[words], T=tf.int64)
        return memoryview(frame).cast("B")

    def _run(self, op: Callable[..., Any], size_class: int, **arguments: Any) -> Any:
        # TensorFlow ties an instance key to one shape and one sender.
        instance = self._lane * _SIZE_CLASSES + size_class
        with cluster_errors(), tf.init_scope(), tf.device(self._device):
            return op(group_size=2, group_key=self._group, instance_key=instance, **arguments)


class _PeerLink(Link):
    """Calls another worker's shard, and answers that worker's calls to ours."""

    def __init__(self, own: LocalLink, pipe: Callable[[int], _Pipe], rank: int, peer: int) -> None:
        self.label = f"worker {peer}"
        ours, theirs = (0, 2) if rank < peer else (2, 0)
        self._requests, self._replies = pipe(ours), pipe(ours + 1)
        self._lock = threading.Lock()
        self._started: queue.SimpleQueue[tuple[Message, Future[Message]] | None]
        self._started = queue.SimpleQueue()
        # Not an executor's threads, which refuse work by the time that an exit closes the store.
        threading.Thread(target=self._call_started, daemon=True).start()
        arguments = own, pipe(theirs), pipe(theirs + 1)
        self.answering = threading.Thread(target=_answer, args=arguments, daemon=True)
        self.answering.start()

    def call(self, request: Message, seconds: float) -> Message:
        # TensorFlow's heartbeat finds a dead worker, so `seconds` is not needed.
        data = wire.encode(request)
        with self._lock:
            self._requests.send(data)
            return wire.decode(self._replies.receive())

    def start(self, request: Message, seconds: float) -> Callable[[], Message]:
        reply: Future[Message] = Future()
        self._started.put((request, reply))
        return reply.result

    def close(self) -> None:
        self._started.put(None)
        with self._lock, suppress(ClusterError):
            self._requests.send(b"")

    def _call_started(self) -> None:
        while started := self._started.get():
            request, reply = started
            try:
                reply.set_result(self.call(request, 0))
            except Exception as error:
                reply.set_exception(error)


def _answer(own: LocalLink, requests: _Pipe, replies: _Pipe) -> None:
    """Serve one worker until it says farewell. If it dies, our own next call reports that."""
    with suppress(ClusterError):
        while data := requests.receive():
            try:
                reply = wire.encode(own.call(wire.decode(data), 0))
            except ValueError as error:
                reply = wire.encode(wire.error_reply(error))
            replies.send(reply)


class _Peers(Shards):
    """Our shard closes last, since the other workers may still be finishing with it."""

    def close(self) -> None:
        peers = [link for link in self.links if isinstance(link, _PeerLink)]
        for peer in peers:
            peer.close()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for peer in peers:
            peer.answering.join(max(deadline - time.monotonic(), 0))
        if any(peer.answering.is_alive() for peer in peers):
            context.context().abort_collective_ops(tf.errors.ABORTED, "a worker closed its store")
        for link in self.links:
            if isinstance(link, LocalLink):
                link.close()


def open_sharded(
    folder: FilePath,
    strategy: Any,
    *,
    partition: PartitionKind | None = "hash",
    checkpoint_seconds: float | None = 60,
    checkpoint_steps: int | None = None,
    timeout: float = TIMEOUT_SECONDS,
    **options: Any,
) -> ClusterStore:
    """Join the shards of all the strategy's workers into one store, at its newest checkpoint.

    Every worker calls this with its own `folder`. The result behaves as that of `ps.connect`.

    Args:
        strategy: A `MultiWorkerMirroredStrategy`.
        options: For this worker's embedded `Store`, such as `cache_bytes`.
    """
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        raise TypeError("open_sharded needs a MultiWorkerMirroredStrategy; one worker uses a Store")
    extended = strategy.extended
    rank, workers = extended._id_in_cluster, extended._num_workers
    role, patience = Role(rank, workers, partition=partition), Patience(timeout)
    host = tf.DeviceSpec.from_string(extended.worker_devices[0])
    device = host.replace(device_type="CPU", device_index=0).to_string()
    lanes = 4 * next(_opened)
    shard = Shard(folder, **options)
    own = LocalLink(str(folder), shard, shard.close)

    def link(peer: int) -> Link:
        group = _FIRST_GROUP + min(rank, peer) * workers + max(rank, peer)
        return _PeerLink(own, lambda lane: _Pipe(device, group, lanes + lane), rank, peer)

    links = [own if peer == rank else link(peer) for peer in range(workers)]
    return ClusterStore(
        Session(_Peers(links, patience), role),
        checkpoint_seconds=checkpoint_seconds,
        checkpoint_steps=checkpoint_steps,
    )
