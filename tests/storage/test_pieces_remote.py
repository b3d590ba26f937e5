"""Pieces at URLs: an S3 mock on loopback, and fsspec's memory filesystem."""

import secrets
from contextlib import closing

import fsspec
import pytest
import s3fs
from moto.server import ThreadedMotoServer
from support.pieces import eventually, new_store, train, weights, whole_state
from support.serving import Trainer

from embervault.ps.serving import Replica, connect_replicas
from embervault.storage import Lifecycle, StorageError, Store
from embervault.storage.pieces import Filters, PieceError, backup, list_pieces, publish, restore


@pytest.fixture(scope="module")
def s3_options():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", "/dev/null")
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null")
        patch.setenv("no_proxy", "*")
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
        s3fs.S3FileSystem(**options).mkdir("bucket")
        yield options
        server.stop()


@pytest.fixture(params=["s3", "memory"])
def place(request):
    options = request.getfixturevalue("s3_options") if request.param == "s3" else {}
    return f"{request.param}://bucket/{secrets.token_hex(4)}/run [1]", {"storage_options": options}


@pytest.fixture
def store(tmp_path):
    with new_store(tmp_path / "store") as store:
        train(store, range(300), lifecycle=Lifecycle())
        yield store


def test_backups_travel_and_old_ones_go(store, place, tmp_path):
    url, options = place
    for number in range(4):
        store.table("items").delete([number + 100])
        train(store, [number])
        backup(store, url, full=number == 2, keep=1, **options)
    assert [(p.number, p.kind) for p in list_pieces(url, **options)] == [(3, "base"), (4, "delta")]
    restore(url, tmp_path / "out", **options)
    with Store(tmp_path / "out", readonly=True) as copy:
        assert whole_state(copy) == whole_state(store)


def test_the_baseline_lives_at_the_url(store, place, tmp_path):
    url, options = place
    publish(store, url, Filters(min_gain=0.25), **options)
    train(store, [1, 1, 1, 2])
    assert publish(store, url, Filters(min_gain=0.25), **options).rows == 1
    restore(url, tmp_path / "out", **options)
    with Store(tmp_path / "out", readonly=True) as copy:
        published, now = weights(copy)["items"], weights(store)["items"]
    assert [id for id in now if published[id] != now[id]] == [2]


def test_an_upload_that_breaks_off_harms_nothing(store, s3_options, tmp_path, monkeypatch):
    url, options = "s3://bucket/broken", {"storage_options": s3_options}
    backup(store, url, **options)
    train(store, [1])
    filesystem = s3fs.S3FileSystem(**s3_options)
    upload = filesystem.put_file

    def break_off(*arguments):
        upload(*arguments)
        raise ConnectionResetError("the link went down")

    with monkeypatch.context() as patch:
        patch.setattr(filesystem, "put_file", break_off)
        with pytest.raises(StorageError, match="s3://bucket/broken: the link went down"):
            backup(store, url, **options)
    assert restore(url, tmp_path / "first", **options).version == 1
    piece = backup(store, url, **options)
    assert len(filesystem.ls("bucket/broken", refresh=True)) == 4

    filesystem.rm_file(filesystem.find(f"bucket/broken/{piece.folder}")[-1])
    with pytest.raises(PieceError, match=r"delta 2 \(s3://bucket/broken/.* is missing"):
        restore(url, tmp_path / "second", **options)


def test_of_two_racing_uploads_one_wins(store, place):
    url, options = place
    rivals = []
    with pytest.raises(StorageError, match="another process wrote piece 1"):
        backup(
            store, url, progress=lambda _: rivals.append(backup(store, url, **options)), **options
        )
    assert list_pieces(url, **options) == rivals


def test_a_replica_follows_s3(s3_options, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3_options)
    url = "s3://bucket/followed"
    with (
        closing(Trainer(tmp_path, url)) as trainer,
        Replica(url) as replica,
        connect_replicas(replica.address) as model,
    ):
        for base in False, True, False:
            number = trainer.publish(base=base).number
            eventually(lambda number=number: trainer.check(model) == number)


def test_a_mistyped_bucket_is_not_created(store, s3_options):
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        backup(store, "s3://bukcet/run", storage_options=s3_options)
    assert s3fs.S3FileSystem(**s3_options).ls("", refresh=True) == ["bucket"]


def test_an_unknown_protocol_is_named(store):
    with pytest.raises(ValueError, match="nosuch"):
        backup(store, "nosuch://bucket/run")
