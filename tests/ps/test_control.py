import re
import ssl
from contextlib import ExitStack, closing

import httpx
import numpy as np
import pytest
from support.cluster import make_certificate
from support.pieces import eventually, manifest
from support.serving import IDS, Trainer

from embervault.ps.security import Security
from embervault.ps.serving import (
    Controller,
    ModelNotFoundError,
    Replica,
    connect_replicas,
    fleet,
    follower,
)
from embervault.storage.pieces import backup


class Setup(ExitStack):
    def __init__(self, root, nodes, security=None):
        super().__init__()
        self.root, self.security = root, security
        self.trainer = self.enter_context(closing(Trainer(root / "a", model_id="ranker")))
        self.replicas = [self.replica() for _ in range(nodes)]
        self.addresses = [replica.address for replica in self.replicas]
        self.start_controller()

    def replica(self, **options):
        return self.enter_context(Replica(model_root=self.root, security=self.security, **options))

    def start_controller(self):
        controller = Controller(self.addresses, self.root, security=self.security)
        self.controller = self.enter_context(controller)
        trusted = ssl.create_default_context(cafile=self.security.ca) if self.security else False
        client = httpx.Client(base_url=controller.url, trust_env=False, verify=trusted)
        self.http = self.enter_context(client)

    def load(self, **body):
        reply = self.http.post("/models", json={"url": "a/model", **body})
        assert reply.status_code == 202, reply.text
        self.ready(reply.headers["location"])
        return reply.json()

    def ready(self, path="/models/ranker"):
        eventually(lambda: self.http.get(path).json()["state"] == "ready")


@pytest.fixture(scope="module", autouse=True)
def quick_rounds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(follower, "POLL_SECONDS", 0.01)
        patch.setattr(fleet, "_TEND_SECONDS", 0.03)
        yield


@pytest.fixture
def setup(tmp_path):
    with Setup(tmp_path / "root", 3) as setup:
        yield setup


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    root = tmp_path_factory.mktemp("control") / "root"
    with Setup(root, 1) as setup:
        setup.load()
        (root / "outside").symlink_to(root.parent)
        backup(setup.trainer.store, root / "backups")
        (root / "broken").mkdir()
        manifest(root / "broken", 1).write_text("{")
        yield setup


def test_a_model_is_loaded_followed_and_unloaded(setup):
    assert setup.http.get("/models").json() == []
    assert setup.load(url=str(setup.trainer.url), shards=3, replicas=2)["id"] == "ranker"
    (model,) = setup.http.get("/models").json()
    assert model["tables"] == {"items": 4, "users": 3}
    assert len({(copy["node"], copy["shard"]) for copy in model["copies"]}) == 6
    assert [len(node["copies"]) for node in setup.http.get("/nodes").json()] == [2, 2, 2]

    with connect_replicas(setup.addresses) as client:
        setup.trainer.publish()
        eventually(lambda: setup.trainer.check(client) == 2)
        assert setup.http.delete("/models/ranker").status_code == 204
        with pytest.raises(ModelNotFoundError, match="model not found"):
            client.table("items").pull([1])
    assert setup.http.get("/models/ranker").status_code == 404
    assert [replica.copies for replica in setup.replicas] == [[], [], []]
    assert setup.load()["shards"] == 1


def test_a_node_stops_only_once_its_shards_are_served_elsewhere(setup):
    setup.load(shards=3)
    with connect_replicas(setup.addresses) as client:
        for replica in setup.replicas[:2]:
            path = f"/nodes/{replica.address}"
            assert setup.http.delete(path).status_code == 202
            replica.server.wait()
            replica.close()
            assert setup.trainer.check(client) == 1
            eventually(lambda path=path: setup.http.get(path).json()["state"] == "down")
            assert setup.http.delete(path).status_code == 409
    last = f"/nodes/{setup.addresses[2]}"
    assert len(setup.http.get(last).json()["copies"]) == 3
    assert "last copy" in setup.http.delete(last).json()["error"]
    assert setup.http.delete(last, params={"force": True}).status_code == 202
    setup.replicas[2].server.wait()


def test_a_new_controller_refills_a_restarted_node(setup):
    setup.load(replicas=3)
    setup.controller.close()
    setup.replicas[0].close()
    setup.start_controller()
    assert setup.http.get("/models/ranker").json()["state"] == "degraded"
    setup.replica(port=int(setup.addresses[0].rpartition(":")[2]))
    setup.ready()


def test_rows_as_json_with_exact_ids(loaded):
    wanted = {"items": IDS.tolist(), "users": [str(id % 2**64) for id in IDS.tolist()]}
    found = loaded.http.post("/models/ranker/lookup", json={"ids": wanted}).json()
    assert (found["version"], found["step"]) == (1, 1)
    for name, table in loaded.trainer.store.tables.items():
        assert np.array_equal(np.float32(found["rows"][name]), table.pull(IDS))
        assert found["found"][name] == table.contains(IDS).tolist()


LOOKUP = "/models/ranker/lookup"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/models", {"url": "a/model"}, 409, "loaded already"),
        ("POST", "/models", {"url": "a/nothing"}, 404, "holds no"),
        ("POST", "/models", {"url": "backups"}, 422, "holds backups"),
        ("POST", "/models", {"url": "broken"}, 422, "piece 1"),
        ("POST", "/models", {"url": "../root/a/model"}, 403, "model root"),
        ("POST", "/models", {"url": "/a/model"}, 403, "model root"),
        ("POST", "/models", {"url": "outside/elsewhere"}, 403, "model root"),
        ("POST", "/models", {"url": "memory://model"}, 403, "model root"),
        ("POST", "/models", {"url": "a::memory://model"}, 403, "model root"),
        ("POST", "/models", {"url": ""}, 403, "model root"),
        ("POST", "/models", {"url": "a/model", "shards": 0}, 422, "shards"),
        ("POST", "/models", {"url": "a/model", "replica": 2}, 422, "replica"),
        ("POST", "/models", "{", 400, "JSON"),
        ("POST", "/models", "[" * 100_000, 400, ""),
        ("POST", "/models", " " * (4 * 2**20 + 1), 413, "at most"),
        ("PUT", "/models", {}, 405, "Not Allowed"),
        ("GET", "/nothing", None, 404, "Not Found"),
        ("GET", "/models/nosuch", None, 404, "model not found"),
        ("DELETE", "/models/nosuch", None, 404, "model not found"),
        ("GET", "/nodes/nosuch", None, 404, "node not found"),
        ("DELETE", "/nodes/nosuch", None, 404, "node not found"),
        ("POST", "/models/nosuch/lookup", {"ids": {"items": [1]}}, 404, "model not found"),
        ("POST", LOOKUP, {"ids": {"itmes": [1]}}, 422, "no table 'itmes'"),
        ("POST", LOOKUP, {"ids": {"items": [1.0]}}, 422, "integer"),
        ("POST", LOOKUP, {"ids": {"items": [True]}}, 422, "integer"),
        ("POST", LOOKUP, {"ids": {"items": [2**64]}}, 422, "64 bits"),
        ("POST", LOOKUP, {"ids": {"items": [1] * (2**20 + 1)}}, 413, "split"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_are_json_with_the_right_status(loaded, method, path, body, status, words):
    content = {"content": body} if isinstance(body, str) else {"json": body}
    headers = {"content-type": "application/json"}
    reply = loaded.http.request(method, path, headers=headers, **content)
    assert reply.status_code == status
    assert words in reply.json()["error"]


def test_more_replicas_than_nodes_are_refused(setup):
    reply = setup.http.post("/models", json={"url": "a/model", "replicas": 4})
    assert (reply.status_code, setup.http.get("/models").json()) == (409, [])


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "other.example", "origin": "http://other.example"},
    ],
)
def test_a_page_of_another_origin_is_refused(loaded, headers):
    for method in "DELETE", "GET", "OPTIONS":
        reply = loaded.http.request(method, "/models/ranker", headers=headers)
        assert reply.status_code == 403
        assert "access-control-allow-origin" not in reply.headers
    assert loaded.http.get("/models/ranker", headers={"origin": loaded.controller.url}).is_success


def test_a_form_cannot_post(loaded):
    headers = {"content-type": "text/plain"}
    assert loaded.http.post("/models", content='{"url": "x"}', headers=headers).status_code == 415


def test_the_openapi_page_needs_no_other_site(loaded):
    links = re.findall(r'(?:src|href)="([^"]+)"', loaded.http.get("/docs").text)
    assert links
    assert all(link.startswith("/docs/") and loaded.http.get(link).is_success for link in links)
    paths = loaded.http.get("/openapi.json").json()["paths"]
    assert {path: sorted(methods) for path, methods in paths.items()} == {
        "/models": ["get", "post"],
        "/models/{id}": ["delete", "get"],
        "/models/{id}/lookup": ["post"],
        "/nodes": ["get"],
        "/nodes/{id}": ["delete", "get"],
    }


def test_tls_and_the_token_guard_both_hops(tmp_path):
    cert, key = make_certificate(tmp_path / "tls", "127.0.0.1")
    with Setup(tmp_path, 1, Security("t" * 16, cert, key, cert)) as setup:
        assert setup.controller.url.startswith("https://")
        assert setup.http.get("/nodes").status_code == 401
        assert setup.http.get("/nodes", headers={"authorization": "Bearer no"}).status_code == 401
        setup.http.headers["authorization"] = f"Bearer {'t' * 16}"
        setup.load()
    with pytest.raises(ValueError, match="needs TLS"):
        Controller(setup.addresses, tmp_path, host="0.0.0.0")


def test_a_follower_without_a_root_is_seen_but_takes_no_orders(tmp_path):
    with Setup(tmp_path, 1) as setup, Replica(setup.trainer.url) as replica:
        setup.addresses = [replica.address]
        setup.start_controller()
        setup.ready()
        assert setup.http.delete("/models/ranker").status_code == 409
        assert setup.http.delete(f"/nodes/{replica.address}").status_code == 409
