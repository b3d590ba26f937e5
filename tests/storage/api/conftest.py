"""These tests hold for every kind of store."""

import pytest
from support.cluster import connected_store

from embervault.storage import Store


@pytest.fixture(params=["embedded", "tiny cache", "3 shards"])
def store(request, tmp_path):
    if request.param == "3 shards":
        opened = connected_store(tmp_path, 3)
    else:
        opened = Store(tmp_path, cache_bytes=500 if request.param == "tiny cache" else None)
    with opened as store:
        yield store
