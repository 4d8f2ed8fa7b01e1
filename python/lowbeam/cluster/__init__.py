"""Replicas of the server on a Ray cluster. It needs the `ray` extra.

Ray's proxy → Ingress, which picks the replica by the conversation → Replica → the Rust server, on loopback → Store
"""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from .. import _native
from ..errors import InvalidOptionError
from .ingress import Ingress
from .replica import Replica
from .store import Store

__all__ = ["application", "build"]

ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# An ingress is one Python thread, which passes on every event of its streams.
STREAMS_AN_INGRESS = 16


def application(
    arguments: Sequence[str],
    *,
    replicas: int = 1,
    max_replicas: int | None = None,
    gpus: float | None = None,
    cpus: int | None = None,
) -> serve.Application:
    """For `serve.run`. `arguments` are those of `lowbeam serve`; `gpus` and `cpus` are what each replica reserves."""
    most = replicas if max_replicas is None else max_replicas
    if not 1 <= replicas <= most:
        raise InvalidOptionError("there must be at least one replica, and the maximum no less than the minimum")
    if gpus is not None and not 0 <= gpus < math.inf or cpus is not None and cpus < 1:
        raise InvalidOptionError("a replica needs at least one CPU, and no or more GPUs")
    keys, sequences, queue, drain = _native.server_settings(arguments)
    gpus = _gpus_each(gpus)
    cpus = cpus or (1 if gpus else _share_of_a_node(most))

    replica = serve.deployment(
        Replica,
        ray_actor_options={"num_gpus": gpus, "num_cpus": cpus},
        # Past a full batch, a request goes to the next replica; past all, it waits in its ingress.
        max_ongoing_requests=sequences,
        # Ray counts a request as queued while it is being routed.
        max_queued_requests=max(queue, sequences),
        request_router_config=RequestRouterConfig(
            request_router_class=ROUTER, request_router_kwargs={"num_fallback_replicas": most - 1}
        ),
        graceful_shutdown_timeout_s=drain,
        **_scaling(replicas, most, 0.75 * sequences),
    )
    ingress = serve.deployment(
        Ingress,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=most * sequences + max(queue, sequences) + 1,
        graceful_shutdown_timeout_s=drain,
        **_scaling(1, math.ceil(most * sequences / STREAMS_AN_INGRESS), STREAMS_AN_INGRESS),
    )
    store = serve.deployment(Store, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=most * sequences)
    return ingress.bind(replica.bind(list(arguments), keys, cpus, os.getcwd(), store.bind()))


def build(args: Mapping[str, Any]) -> serve.Application:
    """`application` for a Serve config file: `import_path: lowbeam.cluster:build`."""
    return application(**{**args, "arguments": [str(argument) for argument in args.get("arguments", [])]})


def _scaling(least: int, most: int, requests: float) -> dict[str, Any]:
    if least == most:
        return {"num_replicas": least}
    bounds = {"min_replicas": least, "max_replicas": most}
    return {"autoscaling_config": bounds | {"target_ongoing_requests": requests, "upscale_delay_s": 5}}


def _gpus_each(asked: float | None) -> float:
    return min(1, ray.cluster_resources().get("GPU", 0)) if asked is None else asked


def _share_of_a_node(replicas: int) -> int:
    cores = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]] or [1]
    return max(1, int(min(cores) // math.ceil(replicas / len(cores))))
