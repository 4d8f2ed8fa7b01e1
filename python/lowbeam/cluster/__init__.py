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
# An ingress is one Python thread, which passes on every event of its streams, so it can take only so many.
STREAMS_PER_INGRESS = 16
# Ray adds replicas when their batches have been fuller than this for the delay.
TARGET_BATCH_SHARE = 0.75
UPSCALE_DELAY_SECONDS = 5


def application(
    arguments: Sequence[str],
    *,
    replicas: int = 1,
    max_replicas: int | None = None,
    gpus: float | None = None,
    cpus: int | None = None,
) -> serve.Application:
    """Makes an application for `serve.run`.

    `arguments` are those of `lowbeam serve`. `gpus` and `cpus` are what each replica reserves.
    """
    if max_replicas is None:
        max_replicas = replicas
    if not 1 <= replicas <= max_replicas:
        raise InvalidOptionError("there must be at least one replica, and the maximum no less than the minimum")
    if (gpus is not None and not 0 <= gpus < math.inf) or (cpus is not None and cpus < 1):
        raise InvalidOptionError("a replica needs at least one CPU, and no or more GPUs")
    settings = _native.ServerSettings(arguments)
    gpus = _gpus_per_replica(gpus)
    if cpus is None:
        cpus = 1 if gpus else _cores_per_replica(max_replicas)
    total_sequences = max_replicas * settings.sequences
    # Ray counts a request as queued while it is being routed, so the queue must hold at least one batch.
    queue = max(settings.queue, settings.sequences)

    replica = serve.deployment(
        Replica,
        ray_actor_options={"num_gpus": gpus, "num_cpus": cpus},
        # Past a full batch, a request goes to the next replica; past all, it waits in its ingress.
        max_ongoing_requests=settings.sequences,
        max_queued_requests=queue,
        request_router_config=RequestRouterConfig(
            request_router_class=ROUTER, request_router_kwargs={"num_fallback_replicas": max_replicas - 1}
        ),
        graceful_shutdown_timeout_s=settings.drain_seconds,
        **_scaling(replicas, max_replicas, TARGET_BATCH_SHARE * settings.sequences),
    )
    ingress = serve.deployment(
        Ingress,
        ray_actor_options={"num_cpus": 0},
        # It takes one more request than can run or wait, so that it can refuse that one.
        max_ongoing_requests=total_sequences + queue + 1,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        **_scaling(1, math.ceil(total_sequences / STREAMS_PER_INGRESS), STREAMS_PER_INGRESS),
    )
    store = serve.deployment(Store, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=total_sequences)
    return ingress.bind(replica.bind(list(arguments), settings.api_keys, cpus, os.getcwd(), store.bind()))


def build(args: Mapping[str, Any]) -> serve.Application:
    """`application` for a Serve config file: `import_path: lowbeam.cluster:build`."""
    return application(**{**args, "arguments": [str(argument) for argument in args.get("arguments", [])]})


def _scaling(min_actors: int, max_actors: int, target_requests: float) -> dict[str, Any]:
    """The options of a deployment that Ray scales towards `target_requests` for each actor."""
    if min_actors == max_actors:
        return {"num_replicas": min_actors}
    config = {
        "min_replicas": min_actors,
        "max_replicas": max_actors,
        "target_ongoing_requests": target_requests,
        "upscale_delay_s": UPSCALE_DELAY_SECONDS,
    }
    return {"autoscaling_config": config}


def _gpus_per_replica(requested: float | None) -> float:
    """By default it is one, if the cluster has any."""
    return min(1, ray.cluster_resources().get("GPU", 0)) if requested is None else requested


def _cores_per_replica(replicas: int) -> int:
    """A replica's share of the smallest node, if the replicas are spread evenly over the nodes."""
    live_nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cores_by_node = [resources["CPU"] for resources in live_nodes if "CPU" in resources] or [1]
    replicas_per_node = math.ceil(replicas / len(cores_by_node))
    return max(1, int(min(cores_by_node) // replicas_per_node))
