"""Lost messages, lost servers and lost workers, at chosen moments."""

import itertools
import shutil
import time

import numpy as np
import pytest
from support.cluster import addresses_of, local_cluster, on_workers
from support.cluster_worker import contents, digest, train, train_through_losses

from embervault.ps import ClusterError, RolledBackError, UnreachableError, connect
from embervault.ps.channel import GrpcLink
from embervault.ps.folders import open_shards
from embervault.ps.links import Patience, Shards
from embervault.ps.local import LocalLink
from embervault.ps.session import Role, Session
from embervault.ps.shard import Shard
from embervault.ps.store import ClusterStore
from embervault.storage import SGD, Store, Zeros

IDS = np.arange(12)

pytestmark = pytest.mark.filterwarnings("ignore::embervault.storage.UncommittedStepWarning")


@pytest.fixture
def servers(tmp_path):
    with local_cluster(tmp_path, 2, keep=2) as servers:
        yield servers


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("calm")) as store:
        train(store, 7)
        store.checkpoint().wait()
        return digest(store)


def advance(store, steps=1):
    """Every row holds minus the step."""
    table = store.table("t", 1, optimizer=SGD(1.0), initializer=Zeros())
    for _ in range(steps):
        table.push(IDS, np.ones((len(IDS), 1)))
        store.end_step()


def step_in_rows(store):
    (value,) = set(store.table("t").pull(IDS).ravel().tolist())
    assert -value == store.step
    return store.step


def lose_at(server, op):
    """The next such request never reaches the shard, as if the server had died before it."""

    def dying(request):
        if request.op == op:
            raise RolledBackError("the server died")
        return server.shard(request)

    server.handler = dying


def test_every_request_may_be_repeated(servers, undisturbed, monkeypatch):
    call, start, attempts = GrpcLink.call, GrpcLink.start, {}

    def losing_first_reply(self, request, seconds):
        reply = call(self, request, seconds)
        attempts[self.label] = not attempts.get(self.label)
        if attempts[self.label]:
            raise UnreachableError("the reply was lost")
        return reply

    with connect(addresses_of(servers)) as store:
        monkeypatch.setattr(GrpcLink, "call", losing_first_reply)
        monkeypatch.setattr(GrpcLink, "start", lambda *args: lambda: losing_first_reply(*args))
        train(store, 7)
        store.checkpoint().wait()
        assert digest(store) == undisturbed
        monkeypatch.setattr(GrpcLink, "start", start)
        monkeypatch.setattr(GrpcLink, "call", call)
    assert len(attempts) == 2


def test_a_late_copy_of_a_push_is_not_applied(tmp_path):
    with local_cluster(tmp_path, 1) as (server,), connect([server.address]) as store:
        seen = []
        server.handler = lambda request: seen.append(request) or server.shard(request)
        advance(store, 2)
        with pytest.raises(ValueError, match="late copy"):
            server.shard(next(request for request in seen if request.op == "step"))
        assert step_in_rows(store) == 2


class CrashingLink(LocalLink):
    """A shard that restarts at its `crash_at`-th request, before or after it acts on it."""

    def __init__(self, folder, crash_at, acts):
        self.shard, self.requests, self.crashed = Shard(folder, keep=2), itertools.count(), None
        self._crash_at, self._acts = crash_at, acts
        super().__init__(
            str(folder), lambda request: self.shard(request), lambda: self.shard.close()
        )

    def call(self, request, seconds):
        if next(self.requests) != self._crash_at:
            return super().call(request, seconds)
        if self._acts:
            super().call(request, seconds)
        self.shard.close()
        self.shard, self.crashed = Shard(self.label, keep=2), request.op
        raise UnreachableError("the server died")


@pytest.mark.parametrize(
    ("victim", "acts"),
    [(0, False), (1, True), *(pytest.param(v, not v, marks=pytest.mark.soak) for v in (0, 1))],
)
def test_a_server_may_die_at_every_request(tmp_path, undisturbed, victim, acts):
    hit = set()
    for crash_at in itertools.count():
        folder = tmp_path / str(crash_at)
        links = [
            CrashingLink(folder / str(n), crash_at if n == victim else -1, acts) for n in (0, 1)
        ]
        with ClusterStore(Session(Shards(links, Patience()), Role()), checkpoint_steps=3) as store:
            train_through_losses(store, 7)
            links[victim].requests = itertools.repeat(None)
            assert digest(store) == undisturbed, (crash_at, links[victim].crashed)
        shutil.rmtree(folder)
        if links[victim].crashed is None:
            break
        hit.add(links[victim].crashed)
    assert hit >= {"restore", "pull", "step", "commit", "checkpoint", "wait", "shrink"}


def test_nobody_goes_on_against_a_shard_that_went_back(servers):
    with connect(addresses_of(servers)) as store:
        advance(store, 2)
        store.checkpoint(attachments={"position": b"2"}).wait()
        advance(store, 3)
        table = store.table("t")
        servers[1].restart()
        for call in (lambda: table.pull(IDS), lambda: advance(store), store.checkpoint):
            with pytest.raises(RolledBackError, match="server was restarted"):
                call()
        store.recover()
        assert (step_in_rows(store), dict(store.attachments)) == (2, {"position": b"2"})
        assert (table.pull(IDS) == -2).all()


def test_all_workers_learn_of_a_restart_in_mid_push(servers):
    def work(store):
        advance(store)
        store.checkpoint().wait()
        advance(store)
        if store.rank:
            time.sleep(0.1)  # until the other's push waits at both shards
            servers[0].restart()
        with pytest.raises(RolledBackError):
            advance(store)
        store.recover()
        return store.step, store.table("t").pull(IDS).ravel().tolist()

    assert on_workers(addresses_of(servers), 2, work) == [(1, [-2] * len(IDS))] * 2


def test_a_worker_that_comes_back_finds_the_cut_and_shuts_out_its_former_self(servers):
    former = connect(addresses_of(servers))
    advance(former)
    former.checkpoint().wait()
    advance(former)
    with connect(addresses_of(servers)) as store:
        assert step_in_rows(store) == 1
        with pytest.raises(RolledBackError, match="connected anew"):
            advance(former)
        former.close(failed=True)
        assert step_in_rows(store) == 1


def test_cuts_that_only_some_shards_have_never_count_or_push_out_the_one_that_does(servers):
    with connect(addresses_of(servers)) as store:
        advance(store)
        store.checkpoint().wait()
        for attempt in range(6):
            advance(store, 1 + attempt)
            lose_at(servers[attempt % 2], "checkpoint")
            with pytest.raises(RolledBackError):
                store.checkpoint("unfinished")
            with open_shards([server.folder for server in servers]) as shards:
                assert [shard.step for shard in shards.stores] == [1, 1]
            servers[attempt % 2].restart()
            store.recover()
            assert [(kept.version, kept.name) for kept in store.versions()] == [(1, None)]
            assert step_in_rows(store) == 1
        assert store.checkpoint("unfinished").version == 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_revert_or_a_naming_that_is_cut_short_is_undone(servers, victim):
    with connect(addresses_of(servers)) as store:
        advance(store)
        store.checkpoint("good")
        advance(store)
        store.checkpoint().wait()
        calls = {"revert": lambda: store.revert("good"), "name": lambda: store.name_version(2, "x")}
        for op, call in calls.items():
            lose_at(servers[victim], op)
            with pytest.raises(RolledBackError):
                call()
            servers[victim].restart()
            store.recover()
            assert step_in_rows(store) == 2
            assert [kept.name for kept in store.versions()] == ["good", None]
        store.name_version(1, "x")
        store.revert("x")
        assert step_in_rows(store) == 1


def test_a_checkpoint_knows_whether_it_survived_a_rollback(servers):
    with connect(addresses_of(servers)) as store:
        advance(store)
        checkpoint = store.checkpoint()
        servers[0].restart()
        checkpoint.wait()
        store.recover()
        assert checkpoint.done()
        assert step_in_rows(store) == 1


def test_a_worker_lost_inside_an_atomic_block_leaves_nothing(servers):
    former = connect(addresses_of(servers))
    advance(former)
    former.checkpoint().wait()
    before = contents(former)
    with pytest.raises(RolledBackError), former.atomic():
        former.drop("t")
        with connect(addresses_of(servers)) as store:
            assert contents(store) == before
    former.close(failed=True)


def test_a_shard_put_back_from_an_old_copy_is_refused_unless_asked_for(tmp_path):
    with local_cluster(tmp_path, 2, keep=5) as servers:
        for step in (1, 2, 3):
            with connect(addresses_of(servers)) as store:
                advance(store)
            if step == 1:
                shutil.copytree(servers[1].folder, tmp_path / "old")
        servers[1].stop()
        servers[1].folder = tmp_path / "old"
        servers[1].start()
        with pytest.raises(ClusterError, match=r"is at version 1, but .* reached 3"):
            connect(addresses_of(servers))
        with connect(addresses_of(servers), allow_older=True) as store:
            assert step_in_rows(store) == 1
            advance(store)
        with connect(addresses_of(servers)) as store:
            assert step_in_rows(store) == 2


@pytest.mark.parametrize("patience", [{"timeout": 0.5}, {"retries": 2}])
def test_a_server_that_stays_away_ends_the_wait(servers, patience):
    with connect(addresses_of(servers), **patience) as store:
        advance(store)
        store.checkpoint().wait()
        servers[1].stop()
        with pytest.raises(UnreachableError, match=servers[1].address):
            advance(store)
        with pytest.raises(RolledBackError):
            store.table("t").pull(IDS)
        store.close(failed=True)


def test_closing_after_a_rollback_says_that_work_was_lost(servers):
    store = connect(addresses_of(servers))
    advance(store)
    servers[0].restart()
    with pytest.raises(RolledBackError):
        store.close()
    assert store.closed
