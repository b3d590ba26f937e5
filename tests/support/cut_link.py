"""Trains over a link that it cuts, between two network namespaces that reach nothing else.

Run it as `unshare --map-root-user --net python -m support.cut_link FOLDER`.
It prints what it saw as JSON.
"""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from support.cluster import make_certificate
from support.cluster_worker import digest, train

from embervault.ps import RolledBackError, UnreachableError, connect
from embervault.ps.launch import address_of

NEAR, FAR, TIMEOUT, STEPS = "10.0.0.1", "10.0.0.2", 4, 12


def start(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(command, text=True, **options))
    stack.callback(process.kill)
    return process


def ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


def make_far_side(stack):
    """The command prefix that runs a program there."""
    holder = start(stack, "unshare", "--net", "cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    print(file=holder.stdin, flush=True)
    holder.stdout.readline()
    far = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    ip(f"link add near type veth peer name far netns {holder.pid}")
    ip("link set lo up")
    for device, address, side in [("near", NEAR, ()), ("far", FAR, far)]:
        ip(f"address add {address}/24 dev {device}", side)
        ip(f"link set {device} up", side)
    return far


def train_and_cut(store, far):
    def cut_at(step, then):
        items = store.table("items")
        push = items.push

        def cutting(*arguments):
            if store.step == step:
                del items.push
                ip("link set far down", far)
                then()
            push(*arguments)

        items.push = cutting

    def mend():
        ip("link set far up", far)

    seen = {}
    train(store, 0)
    cut_at(1, threading.Timer(0.5, mend).start)
    started = time.monotonic()
    train(store, 6)  # The short cut costs no rollback, or this would raise.
    seen["stalled_seconds"] = time.monotonic() - started
    cut_at(7, lambda: None)
    try:
        started = time.monotonic()
        train(store, STEPS)
    except UnreachableError as error:
        seen["gave_up"], seen["waited_seconds"] = str(error), time.monotonic() - started
    mend()
    try:
        train(store, STEPS)
    except RolledBackError:
        store.recover()
        seen["resumed_from"] = store.step
    train(store, STEPS)
    store.checkpoint().wait()
    return seen | {"digest": digest(store)}


def main(folder):
    cert, key = make_certificate(folder / "tls", NEAR, FAR)
    serve = [sys.executable, "-m", "embervault.tools", "serve", "--port", "0"]
    with ExitStack() as stack:
        far = make_far_side(stack)
        bare = [*serve, folder / "bare", "--host", NEAR]
        refusal = subprocess.run(bare, capture_output=True, text=True, timeout=60).stderr
        os.environ["EMBERVAULT_TOKEN"] = "a-token-for-two-namespaces"
        serve += ["--tls-cert", cert, "--tls-key", key]
        servers = [
            start(stack, *side, *serve, folder / host, "--host", host, stdout=subprocess.PIPE)
            for host, side in [(NEAR, ()), (FAR, far)]
        ]
        addresses = [address_of(server) for server in servers]
        with connect(addresses, ca=cert, timeout=TIMEOUT, checkpoint_steps=3) as store:
            print(json.dumps(train_and_cut(store, far) | {"refusal": refusal}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
