"""Whatever happens to a file, the answer is the right data or an error that names it."""

import random
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from support import steady_run

from embervault.storage import CorruptionError, Store
from embervault.storage.damage import verify

NEWEST = 4
SIZES = [1, pytest.param(12, marks=pytest.mark.soak)]


def write_store(folder, backend):
    """Four versions of a step each, in three segments."""
    for steps in (2, 1, 1):
        with steady_run.open_writer(folder, backend, keep=NEWEST) as store:
            for _ in range(steps):
                steady_run.train_step(store)
                steady_run.checkpoint(store)


class Victim:
    """A store that is put back as it was before each damage."""

    def __init__(self, folder, backend):
        self.folder = folder
        write_store(folder, backend)
        self.files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        self.log_files = [name for name in self.files if not name.startswith("HEAD")]

    def damage(self, name, contents):
        """Give a file other contents (`None` deletes it). Returns whether a reader notices."""
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        for file, data in (self.files | {name: contents}).items():
            if data is not None:
                (self.folder / file).write_bytes(data)
        is_noticed = self._read(name)
        report = verify(self.folder)
        assert not is_noticed or name in {found.file for found in report.damage}
        self._write()
        return is_noticed

    def _read(self, name):
        try:
            self._check_version(None, NEWEST)
        except CorruptionError as error:
            assert str(self.folder / name) in str(error)
            listed = re.search(r"versions that still open: (.*)|no version opens", str(error))
            for version in map(int, re.findall(r"\d+", listed[1] or "")):
                self._check_version(version, version)
            return True
        return False

    def _check_version(self, version, step):
        with Store(self.folder, readonly=True, version=version) as store:
            assert store.step == step
            steady_run.check(store)

    def _write(self):
        """Training on, and moving the damage by compaction, never turns it into data."""
        try:
            with steady_run.open_writer(self.folder, keep=1) as store:
                assert store.step == NEWEST
                steady_run.train_step(store)
                steady_run.checkpoint(store)
                store.compact()
            assert steady_run.check_all_versions(self.folder) == NEWEST + 1
        except CorruptionError as error:
            assert str(self.folder) in str(error)

    def flip(self, name, position, chance):
        data = bytearray(self.files[name])
        data[position] ^= chance.choice([0xFF, 1 << chance.randrange(8)])
        print(f"byte {position} of {name} is {data[position]}")
        return self.damage(name, data)


@pytest.fixture(scope="module", params=["mmap", "lmdb"])
def victim(request):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        yield Victim(Path(parent, "store"), request.param)


def test_an_undamaged_copy_passes(victim):
    assert not victim.damage("HEAD", victim.files["HEAD"])


@pytest.mark.parametrize("size", SIZES)
def test_any_change_to_the_head_is_noticed(victim, size):
    chance, head = random.Random(size), victim.files["HEAD"]
    for position in [*range(24), *chance.sample(range(len(head)), 20 * size), len(head) - 1]:
        assert victim.flip("HEAD", position, chance)
    for contents in (None, b"", head[:7], head[:24], head[:-1], bytes(len(head))):
        assert victim.damage("HEAD", contents)


def test_the_spare_head_is_never_needed(victim):
    for contents in (None, b"", bytes(len(victim.files["HEAD.spare"]))):
        assert not victim.damage("HEAD.spare", contents)


def test_a_missing_emptied_or_foreign_log_is_noticed(victim, tmp_path):
    write_store(tmp_path, "lmdb" if "data.mdb" in victim.files else "mmap")
    for name in victim.log_files:
        size = len(victim.files[name])
        for contents in (None, b"", bytes(size), (tmp_path / name).read_bytes()):
            assert victim.damage(name, contents)


@pytest.mark.parametrize("size", SIZES)
def test_a_log_that_is_cut_short(victim, size):
    chance, noticed = random.Random(size), []
    for _ in range(10 * size):
        data = victim.files[name := chance.choice(victim.log_files)]
        cut = chance.randrange(len(data))
        for length in (cut, cut // 4096 * 4096, len(data) - 1 - cut % 5000):
            print(f"{name} has {length} bytes")
            noticed.append(victim.damage(name, data[:length]))
    assert all(noticed) or ("data.mdb" in victim.files and sum(noticed) > len(noticed) / 2)


@pytest.mark.parametrize("size", SIZES)
def test_flipped_bytes_in_records_headers_and_columns(victim, size):
    chance, noticed = random.Random(size), []
    for _ in range(30 * size):
        data = victim.files[name := chance.choice(victim.log_files)]
        header = chance.choice([found.start() for found in re.finditer(b"EVBK", data)])
        columns = max(header - chance.randrange(400), 0)
        for position in (chance.randrange(len(data)), header + chance.randrange(64), columns):
            noticed.append(victim.flip(name, position, chance))
    assert sum(noticed) > len(noticed) / 2


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("victim", ["lmdb"], indirect=True)
def test_flipped_bytes_in_lmdbs_own_pages(victim, size):
    chance, data = random.Random(size), victim.files["data.mdb"]
    page_bytes = int.from_bytes(data[40:44], "little")
    positions = []
    for number, start in enumerate(range(0, len(data), page_bytes)):
        if data[start : start + 8] != number.to_bytes(8, "little"):
            continue  # The inside of a value.
        positions += range(start, start + (152 if number < 2 else 32))
        if data[start + 10] in (1, 2):  # A branch or a leaf, whose nodes fill it from the end.
            nodes = int.from_bytes(data[start + 14 : start + 16], "little")
            positions += range(start + nodes, start + page_bytes)
    chosen = chance.sample(positions, min(150 * size, len(positions)))
    assert sum(victim.flip("data.mdb", position, chance) for position in chosen) > 10
