"""`embervault train`"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from embervault.tools.commands._listening import TlsCert, TlsKey
from embervault.tools.options import Backend, Cache, Json
from embervault.tools.training.job import GENERATED_EXAMPLES, Job


def _columns(role: str) -> Any:
    return typer.Option(metavar="COLUMN,...", help=f"{role}, whatever they look like.")


def _number(meaning: str, low: int, high: int) -> Any:
    return typer.Option(min=low, max=high, metavar="N", help=meaning)


Files = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[FILE]...", exists=True, dir_okay=False, help="Read in this order."),
]
Folder = Annotated[Path | None, typer.Option(metavar="DIR", help="Where the run is kept.")]
Label = Annotated[str | None, typer.Option(metavar="COLUMN", help="The clicks, as 0 or 1.")]
Counts = Annotated[list[str] | None, _columns("Take these as numbers")]
Categories = Annotated[list[str] | None, _columns("Embed these")]
Ignore = Annotated[list[str] | None, _columns("Leave these out")]
Examples = Annotated[
    int | None, _number(f"How many to generate. [default: {GENERATED_EXAMPLES}]", 10, 10**12)
]
Steps = Annotated[int | None, _number("Also checkpoint every N steps.", 1, 10**12)]
Seconds = Annotated[float, typer.Option(help="Checkpoint at least this often.")]
Servers = Annotated[
    str | None, typer.Option(metavar="HOST:PORT,...", help="Keep the run on these servers.")
]
ServerTasks = Annotated[int, _number("Under mpirun or srun: the last N tasks serve.", 0, 1024)]
OpenPorts = Annotated[
    bool,
    typer.Option("--open-ports", help="Let --workers listen on every interface, unprotected."),
]


def train(
    files: Files = None,
    store: Folder = None,
    label: Label = None,
    counts: Counts = None,
    categories: Categories = None,
    ignore: Ignore = None,
    examples: Examples = None,
    dim: Annotated[int, _number("Factors in an embedding.", 1, 1024)] = 16,
    batch_size: Annotated[int, _number("Examples in a step, over all workers.", 1, 2**20)] = 256,
    epochs: Annotated[int, _number("Passes over the data.", 1, 10**6)] = 1,
    learning_rate: Annotated[float, typer.Option(help="Adagrad's rate.")] = 0.05,
    seed: Annotated[int, _number("Of the first weights and generated data.", 0, 2**31 - 9)] = 0,
    cache: Cache = None,
    backend: Backend = None,
    checkpoint_steps: Steps = None,
    checkpoint_seconds: Seconds = 60,
    servers: Servers = None,
    local_servers: Annotated[int, _number("Start N servers on this machine.", 0, 64)] = 0,
    workers: Annotated[int, _number("Start N workers on this machine.", 1, 64)] = 1,
    open_ports: OpenPorts = False,
    server_tasks: ServerTasks = 0,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a silent server.")] = 300,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    json: Json = False,
) -> None:
    """Train a DeepFM click model, or resume training it.

    FILE is in Criteo's format, or is CSV, TSV or Parquet with a header. With no FILE, the data is
    generated. The last tenth is held out, and scored at the end. The same command resumes a run
    that was stopped or killed, and ends with the same bits.
    """
    given: dict[str, Any] = locals() | {"files": files or ()}
    given |= {"counts": counts or (), "categories": categories or (), "ignore": ignore or ()}
    job = Job(**{field.name: given[field.name] for field in dataclasses.fields(Job)})
    from embervault.storage.extras import require

    require("pyarrow", "tensorflow")  # that extra brings all that training needs
    if local_servers or workers > 1:
        from embervault.tools.training.local_cluster import run_local_cluster

        raise typer.Exit(run_local_cluster(job, local_servers, workers, open_ports=open_ports))
    from embervault.tools.training.roles import run

    run(job)
