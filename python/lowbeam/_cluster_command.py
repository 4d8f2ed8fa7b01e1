"""`lowbeam cluster`. Ray reads its settings when it is imported, so that comes last."""

import argparse
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from urllib.parse import urlsplit

from . import _native
from .errors import InvalidOptionError, LowbeamError

NAME = "lowbeam"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lowbeam cluster",
        usage="%(prog)s MODEL [options] [options of lowbeam serve]",
        description="Serve a model from several replicas on a Ray cluster.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--address", default=os.environ.get("RAY_ADDRESS"), help="the cluster, or auto [default: start one here]")
    add("--replicas", type=int, default=1, metavar="N", help="the fewest replicas [default: 1]")
    add("--max-replicas", type=int, metavar="N", help="add replicas under load, up to this many")
    add("--gpus", type=float, metavar="N", help="for each replica [default: 1, if the cluster has any]")
    add("--cpus", type=int, metavar="N", help="for each replica [default: 1 with a GPU, else its share of a node]")
    add("--host", default="127.0.0.1", help="the address that each node listens on; 0.0.0.0 lets other machines in")
    add("--port", type=int, default=8080, help="0 picks a free one [default: 8080]")
    return parser


def main(arguments: Sequence[str]) -> int:
    options, serving = _parser().parse_known_args(arguments)
    try:
        keys, *_, drain = _native.server_settings(serving)
        if not importlib.util.find_spec("ray"):
            raise LowbeamError("Ray is not installed; install lowbeam with its `ray` extra")
        options.host = "127.0.0.1" if options.host == "localhost" else options.host
        options.port, loopback = _check_address(options.host, options.port, options.address is None)
        if options.address not in (None, "auto", "local"):
            _check_cluster(options.address)
        if not keys and not loopback:
            _tell(f"warning: anyone who can reach port {options.port} can use this server; set LOWBEAM_API_KEY")
        _serve(options, serving, drain)
    except (LowbeamError, OSError) as error:
        _tell(f"error: {str(error).removeprefix('error: ')}")
        return 2 if isinstance(error, InvalidOptionError) else 1
    return 0


def _tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _check_address(host: str, port: int, ours: bool) -> tuple[int, bool]:
    """The port, and whether the host is loopback. A cluster that is not ours may be listening there already."""
    try:
        address = ipaddress.ip_address(host)
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        if ours or port == 0:
            with socket.create_server((host, port), family=family) as probe:
                port = probe.getsockname()[1]
    except (OSError, ValueError, OverflowError) as error:
        raise LowbeamError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
    return port, address.is_loopback


def _check_cluster(address: str) -> None:
    """Ray would try for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port is not None:
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise LowbeamError(
            f"no Ray cluster answers at {address} ({error}); start one with `ray start --head`, or leave out --address"
        ) from None


def _serve(options: argparse.Namespace, serving: list[str], drain: int) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")
    if options.address is None:
        # Despite its name, this keeps a cluster on loopback on any system.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    from ray import serve

    from .cluster import _gpus_each, application

    own = {} if options.address else {"include_dashboard": False}
    ray.init(options.address or "local", logging_level=logging.ERROR, **own)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    stop = threading.Event()
    try:
        sizes = {name: getattr(options, name) for name in ["replicas", "max_replicas", "gpus", "cpus"]}
        app = application(serving, **sizes)
        if options.address is None:
            _check_room(ray.cluster_resources(), _gpus_each(options.gpus), options)
        quiet = {"log_level": "ERROR", "enable_access_log": False}
        serve.start(http_options={"host": options.host, "port": options.port}, logging_config=quiet)
        try:
            serve.run(app, name=NAME, logging_config=quiet)
        except RuntimeError as error:
            serve.delete(NAME)
            cause = str(error).rpartition("lowbeam.errors.")[2].partition(": ")[2] or error
            raise LowbeamError(f"the replicas did not start: {cause}".strip()) from None
        for stopping in [signal.SIGINT, signal.SIGTERM]:
            signal.signal(stopping, lambda *_: stop.set())
        _tell(f"listening on http://{f'[{options.host}]' if ':' in options.host else options.host}:{options.port}")
        stop.wait()
        _tell(f"stopping: answers under way have {drain} s")
        serve.delete(NAME)
    except KeyboardInterrupt:
        serve.delete(NAME)
    finally:
        ray.shutdown()


def _check_room(resources: dict[str, float], gpus: float, options: argparse.Namespace) -> None:
    """Ray would wait for more nodes, and a cluster of our own gets none."""
    for kind, each in [("GPU", gpus), ("CPU", options.cpus or 1)]:
        if (needed := each * options.replicas) > (present := resources.get(kind, 0)):
            raise InvalidOptionError(
                f"the replicas need {needed:g} {kind}s and this machine has {present:g}; "
                f"lower --replicas or --{kind.lower()}s, or give a cluster's --address"
            )
