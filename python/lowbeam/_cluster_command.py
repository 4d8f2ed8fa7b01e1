"""`lowbeam cluster`. Ray reads its environment variables when it is imported, so the functions import it late."""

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

APPLICATION_NAME = "lowbeam"
CONNECT_TIMEOUT_SECONDS = 10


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
    """Returns the exit code, which is 2 for wrong usage and 1 for any other error."""
    options, serve_arguments = _parser().parse_known_args(arguments)
    try:
        settings = _native.ServerSettings(serve_arguments)
        if not importlib.util.find_spec("ray"):
            raise LowbeamError("Ray is not installed; install lowbeam with its `ray` extra")
        if options.host == "localhost":
            options.host = "127.0.0.1"
        options.port = _choose_port(options.host, options.port, starts_cluster=options.address is None)
        if options.address not in (None, "auto", "local"):
            _check_cluster_answers(options.address)
        if not settings.api_keys and not ipaddress.ip_address(options.host).is_loopback:
            _tell(f"warning: anyone who can reach port {options.port} can use this server; set LOWBEAM_API_KEY")
        _serve(options, serve_arguments, settings.drain_seconds)
    except (LowbeamError, OSError) as error:
        _tell(f"error: {str(error).removeprefix('error: ')}")
        return 2 if isinstance(error, InvalidOptionError) else 1
    return 0


def _tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _choose_port(host: str, port: int, *, starts_cluster: bool) -> int:
    """Checks that `host` is an IP address that can be listened on, and replaces port 0 with a free one.

    A given port is not tried for a cluster that is running already, since that may be listening there.
    """
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        if starts_cluster or port == 0:
            with socket.create_server((host, port), family=family) as probe:
                port = probe.getsockname()[1]
    except (OSError, ValueError, OverflowError) as error:
        raise LowbeamError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
    return port


def _check_cluster_answers(address: str) -> None:
    """Fails at once where Ray would keep trying for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port is not None:
            socket.create_connection((parts.hostname, parts.port), timeout=CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise LowbeamError(
            f"no Ray cluster answers at {address} ({error}); start one with `ray start --head`, or leave out --address"
        ) from None


def _serve(options: argparse.Namespace, serve_arguments: list[str], drain_seconds: int) -> None:
    """Starts or joins a cluster, serves until a signal comes, and then removes the application."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")
    if options.address is None:
        # Despite its name, this keeps a cluster on loopback on any system.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    from ray import serve

    if options.address:
        ray.init(options.address, logging_level=logging.ERROR)
    else:
        ray.init("local", logging_level=logging.ERROR, include_dashboard=False)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        _deploy(options, serve_arguments)
        stop = threading.Event()
        for stop_signal in [signal.SIGINT, signal.SIGTERM]:
            signal.signal(stop_signal, lambda *_: stop.set())
        host = f"[{options.host}]" if ":" in options.host else options.host
        _tell(f"listening on http://{host}:{options.port}")
        stop.wait()
        _tell(f"stopping: answers under way have {drain_seconds} s")
        serve.delete(APPLICATION_NAME)
    except KeyboardInterrupt:
        serve.delete(APPLICATION_NAME)
    finally:
        ray.shutdown()


def _deploy(options: argparse.Namespace, serve_arguments: list[str]) -> None:
    """Runs the application on the cluster, and returns when its replicas have started."""
    import ray
    from ray import serve

    from .cluster import _gpus_per_replica, application

    app = application(
        serve_arguments,
        replicas=options.replicas,
        max_replicas=options.max_replicas,
        gpus=options.gpus,
        cpus=options.cpus,
    )
    if options.address is None:
        per_replica = {"GPU": _gpus_per_replica(options.gpus), "CPU": options.cpus or 1}
        _check_resources(ray.cluster_resources(), per_replica, options.replicas)
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    serve.start(http_options={"host": options.host, "port": options.port}, logging_config=quiet)
    try:
        serve.run(app, name=APPLICATION_NAME, logging_config=quiet)
    except RuntimeError as error:
        serve.delete(APPLICATION_NAME)
        # Ray's message holds the replica's traceback, which ends in `lowbeam.errors.SomeError: the cause`.
        cause = str(error).rpartition("lowbeam.errors.")[2].partition(": ")[2] or error
        raise LowbeamError(f"the replicas did not start: {cause}".strip()) from None


def _check_resources(available: dict[str, float], per_replica: dict[str, float], replicas: int) -> None:
    """Ray would wait for more nodes, and a cluster that this command has started gets none."""
    for kind, amount in per_replica.items():
        needed = amount * replicas
        present = available.get(kind, 0)
        if needed > present:
            raise InvalidOptionError(
                f"the replicas need {needed:g} {kind}s and this machine has {present:g}; "
                f"lower --replicas or --{kind.lower()}s, or give a cluster's --address"
            )
