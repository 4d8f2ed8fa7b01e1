"""Each replica's latest metrics, in Ray's key-value store. A full replica would not take a request for them."""

import json
import time

from ray import serve
from ray.experimental import internal_kv as store

PERIOD_SECONDS = 1
STALE_SECONDS = 10


def _shelf() -> str:
    return f"lowbeam-metrics-{serve.get_replica_context().app_name}"


def post(page: str) -> None:
    replica = serve.get_replica_context().replica_id.unique_id
    store._internal_kv_put(replica, json.dumps([time.time(), page]), namespace=_shelf())


def pages() -> list[tuple[str, str]]:
    """With their replicas' names. Those of replicas that have fallen silent are removed."""
    fresh = []
    for replica in sorted(store._internal_kv_list("", namespace=_shelf())):
        posted, page = json.loads(store._internal_kv_get(replica, namespace=_shelf()) or '[0, ""]')
        if time.time() - posted < STALE_SECONDS:
            fresh.append((replica.decode(), page))
        else:
            store._internal_kv_del(replica, namespace=_shelf())
    return fresh
