"""The routes of the control API."""

import importlib.metadata
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StringConstraints
from starlette.exceptions import HTTPException

from embervault.ps.partition import SHARDS_MAX
from embervault.ps.security import Security
from embervault.ps.serving.client import ServedModel
from embervault.ps.serving.directory import ModelNotFoundError
from embervault.ps.serving.failover import Router
from embervault.ps.serving.fleet import ConflictError, Fleet, NodeNotFoundError
from embervault.ps.serving.guard import Guard, problem
from embervault.ps.serving.roots import OutsideRootError
from embervault.storage.errors import StorageError
from embervault.storage.pieces import PieceError

VALUES_MAX = 2**22
"""The most numbers that one JSON lookup returns."""

_STATUSES: dict[type[Exception], int] = {
    OutsideRootError: 403,
    ModelNotFoundError: 404,
    NodeNotFoundError: 404,
    FileNotFoundError: 404,
    ConflictError: 409,
    PieceError: 422,
    ValueError: 422,
    StorageError: 503,
    Exception: 500,
}

Id = StrictInt | Annotated[str, StringConstraints(pattern=r"^-?[0-9]{1,20}$")]


class NewModel(BaseModel):
    """A published model to load."""

    model_config = ConfigDict(extra="forbid")
    url: str = Field(description="Under the model root: a whole URL, or a path from the root")
    replicas: StrictInt = Field(1, ge=1, description="Copies of each shard, on different nodes")
    shards: StrictInt = Field(1, ge=1, le=SHARDS_MAX)


class Copy(BaseModel):
    """One shard of one model on one node. A stale copy serves its last good version."""

    model: str | None
    node: str
    shard: int
    shards: int
    state: Literal["loading", "ready", "stale", "failed"]
    version: int | None
    step: int | None
    rows: dict[str, int]
    error: str | None


class ModelState(BaseModel):
    """A degraded model is served, but by fewer fresh replicas than were asked for."""

    id: str
    url: str | None
    shards: int
    replicas: int
    state: Literal["loading", "ready", "degraded", "failed"]
    version: int | None
    tables: dict[str, int] = Field(description="The width of each table")
    copies: list[Copy]


class NodeState(BaseModel):
    """A replica server. Its id is its address."""

    id: str
    state: Literal["up", "draining", "down"]
    error: str | None
    copies: list[Copy]


class Lookup(BaseModel):
    """Ids by table. Write them as strings where JSON numbers would round them."""

    model_config = ConfigDict(extra="forbid")
    ids: dict[str, Annotated[list[Id], Field(fail_fast=True)]] = Field(
        examples=[{"items": [1, "9007199254740993"]}]
    )


class Found(BaseModel):
    """Rows by table, all from one version. An id that is not found has its initial row."""

    version: int
    step: int
    rows: dict[str, list[list[float]]]
    found: dict[str, list[bool]]


class Problem(BaseModel):
    """What went wrong."""

    error: str


def build_api(fleet: Fleet, security: Security) -> FastAPI:
    """The application, behind its guard."""
    app: FastAPI = FastAPIOffline(
        title="EmberVault control",
        version=importlib.metadata.version("embervault"),
        static_url="/docs/static",
        redoc_url=None,
        # The guard checks the token; this only gives the page a field for it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if security.token else [],
        responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}},
    )
    app.add_middleware(Guard, security=security)
    for kind in *_STATUSES, HTTPException, RequestValidationError:
        app.add_exception_handler(kind, _explain)
    _add_models(app, fleet)
    _add_nodes(app, fleet)
    _add_lookup(app, fleet)
    return app


def _explain(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        status = 400 if first["type"] == "json_invalid" else 422
        return problem(status, f"{'.'.join(map(str, first['loc']))}: {first['msg']}"[:500])
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return problem(status, "the controller failed: see its log" if status == 500 else str(error))


def _add_models(app: FastAPI, fleet: Fleet) -> None:
    @app.post("/models", status_code=202, response_model=ModelState, tags=["models"])
    def load_model(new: NewModel, response: Response) -> Any:
        """Load a published model in the background, and follow its deltas."""
        model = fleet.create(new.url, new.shards, new.replicas)
        response.headers["Location"] = f"/models/{model}"
        return fleet.describe(model)

    @app.get("/models", response_model=list[ModelState], tags=["models"])
    def list_models() -> Any:
        return fleet.describe_all()

    @app.get("/models/{id}", response_model=ModelState, tags=["models"])
    def get_model(id: str) -> Any:
        return fleet.describe(id)

    @app.delete("/models/{id}", status_code=204, tags=["models"])
    def unload_model(id: str) -> None:
        """Unload a model from every node. Its published files stay."""
        fleet.delete(id)


def _add_nodes(app: FastAPI, fleet: Fleet) -> None:
    @app.get("/nodes", response_model=list[NodeState], tags=["nodes"])
    def list_nodes() -> Any:
        return [fleet.describe_node(node.address) for node in fleet.directory.nodes]

    @app.get("/nodes/{id}", response_model=NodeState, tags=["nodes"])
    def get_node(id: str) -> Any:
        return fleet.describe_node(id)

    @app.delete("/nodes/{id}", status_code=202, response_model=NodeState, tags=["nodes"])
    def stop_node(id: str, force: bool = False) -> Any:
        """Move a node's shards to the others, then stop it. `force` stops it at once."""
        fleet.drain(id, force)
        return fleet.describe_node(id)


def _add_lookup(app: FastAPI, fleet: Fleet) -> None:
    @lru_cache(256)
    def served(model: str) -> ServedModel:
        return ServedModel(Router(fleet.directory, model, timeout=2.0, attempt_timeout=1.0))

    @app.post("/models/{id}/lookup", response_model=Found, tags=["rows"])
    def look_up_rows(id: str, lookup: Lookup) -> Any:
        """For checks and small callers. The Python client is much faster."""
        widths = fleet.describe(id)["tables"]
        if sum(len(ids) * widths.get(name, 1) for name, ids in lookup.ids.items()) > VALUES_MAX:
            raise HTTPException(413, f"a lookup returns {VALUES_MAX} numbers at most: split it")
        ids = {name: _exact(values) for name, values in lookup.ids.items()}
        snapshot = served(id).snapshot()
        rows, version = snapshot.lookup(ids)
        return {
            "version": version.number,
            "step": version.step,
            "rows": {name: table_rows.tolist() for name, table_rows in rows.items()},
            "found": {name: snapshot.table(name).contains(ids[name]).tolist() for name in ids},
        }


def _exact(values: list[int | str]) -> np.ndarray[Any, np.dtype[np.int64]]:
    numbers = [int(value) for value in values]
    for number in numbers:
        if not -(2**63) <= number < 2**64:
            raise ValueError(f"id {number} does not fit 64 bits")
    return np.array([number % 2**64 for number in numbers], np.uint64).view(np.int64)
