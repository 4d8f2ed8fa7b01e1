"""What the replicas publish for the ingress's `/metrics`, in Ray's key-value store.

The ingress cannot simply ask them, because a replica whose batch is full takes no further request.
"""

import json
import time
from typing import NamedTuple

from ray import serve
from ray.experimental import internal_kv

# How often each replica posts its metrics.
PERIOD_SECONDS = 1
# A replica that has posted nothing for so long is taken to be gone.
STALE_SECONDS = 10
SITES_KEY = "allowed"


class AllowedSites(NamedTuple):
    """The hosts and origins that the replicas allow, besides those that every server does."""

    hosts: list[str]
    origins: list[str]


def _namespace(topic: str) -> str:
    """Each application on a cluster has namespaces of its own."""
    return f"lowbeam-{topic}-{serve.get_replica_context().app_name}"


def post_allowed_sites(sites: AllowedSites) -> None:
    """All replicas have the same options, so they share one entry."""
    internal_kv._internal_kv_put(SITES_KEY, json.dumps(sites), overwrite=True, namespace=_namespace("sites"))


def allowed_sites() -> AllowedSites:
    """Until a replica has started, both lists are empty."""
    posted = internal_kv._internal_kv_get(SITES_KEY, namespace=_namespace("sites"))
    return AllowedSites(*json.loads(posted)) if posted else AllowedSites(hosts=[], origins=[])


def post_metrics(page: str) -> None:
    """Replaces the calling replica's page of metrics."""
    replica = serve.get_replica_context().replica_id.unique_id
    internal_kv._internal_kv_put(replica, json.dumps([time.time(), page]), namespace=_namespace("metrics"))


def metrics_pages() -> list[tuple[str, str]]:
    """Each replica's name with its latest page. The pages of replicas that have fallen silent are removed."""
    namespace = _namespace("metrics")
    pages = []
    for replica in sorted(internal_kv._internal_kv_list("", namespace=namespace)):
        entry = internal_kv._internal_kv_get(replica, namespace=namespace)
        if not entry:
            # Another ingress has just removed it.
            continue
        posted_time, page = json.loads(entry)
        if time.time() - posted_time < STALE_SECONDS:
            pages.append((replica.decode(), page))
        else:
            internal_kv._internal_kv_del(replica, namespace=namespace)
    return pages
