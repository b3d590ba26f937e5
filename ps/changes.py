"""What a round of requests does to a shard's store.

Each function takes the workers' requests, in rank order, and returns a `Change`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from embervault.ps.reads import table_of
from embervault.ps.wire import Message, ok
from embervault.storage import COUNTERS, Optimizer, Store, Table, TableSpec, batches


class Change(NamedTuple):
    """`check` raises whatever `apply` would raise for a bad argument, and changes nothing."""

    apply: Callable[[], Message | None]
    check: Callable[[], None] = lambda: None


class _Push(NamedTuple):
    table: Table
    summed: batches.Summed
    learning_rate: float | None


class _Rehearsed(Exception):
    pass


def _rehearse(store: Store, apply: Callable[[], object]) -> None:
    with suppress(_Rehearsed), store.atomic():
        apply()
        raise _Rehearsed


def _pushes_by_table(request: Message) -> dict[str, list[tuple[batches.Summed, float | None]]]:
    arrays = iter(request.arrays)
    pushes: dict[str, list[tuple[batches.Summed, float | None]]] = {}
    for name, learning_rate, present in request.fields["pushes"]:
        parts: list[Any] = [next(arrays) if held else None for held in present]
        pushes.setdefault(name, []).append((batches.Summed(*parts), learning_rate))
    return pushes


def _merged_pushes(store: Store, requests: Sequence[Message]) -> list[_Push]:
    """The k-th pushes of all workers to one table become one push."""
    workers = [_pushes_by_table(request) for request in requests]
    merged = []
    for name in dict.fromkeys(name for worker in workers for name in worker):
        table = table_of(store, name)
        for together in zip_longest(*(worker.get(name, ()) for worker in workers)):
            sums, rates = zip(*filter(None, together), strict=True)
            if len(set(rates)) > 1:
                raise ValueError(f"the workers push to {name!r} at different rates: {rates}")
            summed = batches.merge_sums(table.spec, sums)
            merged.append(_Push(table, summed, rates[0]))
    return merged


def _step(store: Store, requests: Sequence[Message]) -> Change:
    pushes = _merged_pushes(store, requests)

    def push_all(*, check_only: bool = False) -> None:
        for table, summed, learning_rate in pushes:
            table.push_summed(summed, learning_rate, check_only=check_only)

    def apply() -> Message:
        push_all()
        if requests[0].fields["args"]["call"] == "end_step":
            store.end_step()
        return ok(step=store.step, due=any(request.fields["due"] for request in requests))

    if len({push.table.name for push in pushes}) < len(pushes):
        # A table's second push can be checked only on the result of its first.
        return Change(apply, partial(_rehearse, store, push_all))
    return Change(apply, partial(push_all, check_only=True))


def _joined(requests: Sequence[Message]) -> list[Any]:
    columns = zip(*(request.arrays for request in requests), strict=True)
    return [column[0] if len(column) == 1 else np.concatenate(column) for column in columns]


def _assign(table: Table, requests: Sequence[Message]) -> Change:
    ids, rows = _joined(requests)
    assign = partial(table.assign, ids, rows)
    return Change(assign, partial(assign, check_only=True))


def _assign_records(table: Table, requests: Sequence[Message]) -> Change:
    ids, data = _joined(requests)
    candidates = requests[0].fields["args"]["candidates"]
    records = data.view(COUNTERS if candidates else table.spec.record_dtype)
    assign = partial(table.assign_records, ids, records)
    return Change(assign, partial(assign, check_only=True))


def _shrink(table: Table, args: Mapping[str, Any]) -> Message:
    return ok(count=table.shrink_to(args["cutoff"] and tuple(args["cutoff"])))


def _open_table(store: Store, args: Mapping[str, Any]) -> None:
    store.open_table(args["table"], TableSpec.from_json(args["spec"]))


def _plain(apply: Callable[[Any, Any], Message | None]) -> Callable[[Any, Any], Change]:
    """A change that depends only on what all shards have in common, so all or none refuse it."""
    return lambda target, requests: Change(partial(apply, target, requests[0].fields["args"]))


def _on_table(
    plan: Callable[[Table, Sequence[Message]], Change],
) -> Callable[[Store, Sequence[Message]], Change]:
    return lambda store, calls: plan(table_of(store, calls[0].fields["args"]["table"]), calls)


CHANGES: dict[str, Callable[[Store, Sequence[Message]], Change]] = {
    "step": _step,
    "set_step": _plain(lambda store, args: store.set_step(args["step"])),
    "set_day": _plain(lambda store, args: store.set_day(args["day"])),
    "open_table": _plain(_open_table),
    "drop": _plain(lambda store, args: store.drop(args["table"])),
    "assign": _on_table(_assign),
    "assign_records": _on_table(_assign_records),
    "delete": _on_table(lambda table, requests: Change(partial(table.delete, *_joined(requests)))),
    "clear": _on_table(_plain(lambda table, _: table.clear())),
    "shrink": _on_table(_plain(_shrink)),
    "set_pushes": _on_table(_plain(lambda table, args: table.set_pushes(args["pushes"]))),
    "set_optimizer": _on_table(
        _plain(lambda table, args: table.set_optimizer(Optimizer.from_json(args["optimizer"])))
    ),
}
