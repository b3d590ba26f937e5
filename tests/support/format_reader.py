"""A reader written from docs/format.md alone. It imports nothing of EmberVault."""

import json
import struct

import lmdb
import numpy as np

_TABLE = []
for _byte in range(256):
    for _ in range(8):
        _byte = _byte >> 1 ^ (0x82F63B78 if _byte & 1 else 0)
    _TABLE.append(_byte)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _TABLE[(crc ^ byte) & 255]
    return crc ^ 0xFFFFFFFF


def read_head(folder):
    data = (folder / "HEAD").read_bytes()
    magic, crc, length, number, backend, stamp = struct.unpack_from("<8sIIQQQ", data)
    assert (magic, crc, number) == (b"EMBERVLT", crc32c(data[12:length]), 1)
    at = 80

    def words(count):
        nonlocal at
        at += 8 * count
        return struct.unpack_from(f"<{count}Q", data, at - 8 * count)

    def text():
        nonlocal at
        (size,) = words(1)
        start, at = at, at + -(-size // 8) * 8
        return data[start : start + size - 1].decode()

    segment_count, version_count = words(2)
    segments, versions = [words(3) for _ in range(segment_count)], {}
    for _ in range(version_count):
        number, epoch, _, _ = words(4)
        name, catalog = text(), json.loads(text())
        tallies = {tally[0]: tally for tally in (words(5) for _ in range(words(1)[0]))}
        versions[number] = {"epoch": epoch, "name": name, "catalog": catalog, "tallies": tallies}
    return backend, stamp, segments, versions


def read_segment(folder, backend, number):
    if backend != 2:
        return (folder / f"{number:010}.log").read_bytes()
    options = {"subdir": False, "readonly": True, "lock": False, "lib_version": 0}
    with lmdb.open(str(folder / "data.mdb"), **options) as environment, environment.begin() as txn:
        appends = [(*struct.unpack(">QII", key), value) for key, value in txn.cursor()]
    return b"".join(value[: end - start] for n, end, start, value in appends if n == number)


def entries(folder):
    """Each record and retirement as (space, address, id, epoch, bytes)."""
    backend, stamp, segments, _ = read_head(folder)
    for number, length, limit in segments:
        data, at = read_segment(folder, backend, number), 0
        while at < length:
            magic, crc, block_stamp, serial, least, _ = struct.unpack_from("<4sI4Q", data, at)
            size, space, record, count, width, columns_crc = struct.unpack_from(
                "<6I", data, at + 40
            )
            assert (magic, crc) == (b"EVBK", crc32c(data[at + 8 : at + 64]))
            assert block_stamp == (stamp + number) % 2**64
            ids = at + 64 + -(-count * record // 8) * 8
            crcs = ids + 8 * count
            epochs = crcs + (4 * count if space else 0)
            assert columns_crc == crc32c(data[ids : epochs + width * count])
            for row in range(count):
                epoch = int.from_bytes(data[epochs + row * width :][:width], "little")
                epoch += 0 if width == 8 else least
                id_bytes = data[ids + 8 * row : ids + 8 * row + 8]
                value = data[at + 64 + row * record : at + 64 + (row + 1) * record]
                if space:
                    assert (crc32c(id_bytes + value),) == struct.unpack_from(
                        "<I", data, crcs + 4 * row
                    )
                if epoch <= limit:
                    yield space, serial * 65536 + row, *struct.unpack("<q", id_bytes), epoch, value
            at += size


def weights(spec, record):
    if spec["dtype"] == "bfloat16":
        return (np.frombuffer(record, "<u2", spec["dim"]).astype("<u4") << 16).view("<f4")
    return np.frombuffer(record, spec["dtype"], spec["dim"])


def read_store(folder):
    """For each kept version: its name, step, attachments, and each table's records by id."""
    log = list(entries(folder))
    died = {address: epoch for space, _, address, epoch, _ in log if space == 0}
    result = {}
    for number, version in read_head(folder)[3].items():
        spaces, catalog = {}, version["catalog"]
        for space, address, row_id, born, value in log:
            if space and born <= version["epoch"] < died.get(address, 2**64):
                assert row_id not in spaces.setdefault(space, {})
                spaces[space][row_id] = value
        counts = {space: tally[2] for space, tally in version["tallies"].items() if tally[2]}
        assert counts == {space: len(records) for space, records in spaces.items()}
        pieces = sorted(spaces.get(catalog["attachment_space"], {}).items())
        result[number] = {
            "name": version["name"] or None,
            "step": catalog["step"],
            "attachments": {
                name: b"".join(value for i, value in pieces if i >> 32 == slot)[:size]
                for name, (slot, size) in catalog["attachments"].items()
            },
            "specs": {name: table["spec"] for name, table in catalog["tables"].items()},
            "tables": {name: spaces.get(t["space"], {}) for name, t in catalog["tables"].items()},
        }
    return result
