"""Whether a running Ray cluster has an autoscaler. Ray has no flag for it."""

import json
import os

import psutil
import ray
from ray._private import ray_constants, state
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental import internal_kv

_HEAD = "node:__internal_head__"


def has_autoscaler() -> bool:
    """Returns whether the cluster adds nodes for work that waits.

    Every autoscaler names its types of node, but KubeRay also names them in a cluster of fixed
    size. There Ray runs a read-only autoscaler, whose reports look like a real one's.
    """
    if not _has_node_types():
        return False
    return state.state.get_cluster_config() is not None or _head_runs_autoscaler()


def _has_node_types() -> bool:
    cluster = get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client())
    kinds = {node.ray_node_type_name for node in cluster.node_states}
    if status := internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS):  # version 1
        kinds |= set(json.loads(status).get("autoscaler_report", {}).get("active_nodes", ()))
    return any(kind and not kind.startswith("node_") for kind in kinds)


def _head_runs_autoscaler() -> bool:
    """Looks on the head for KubeRay's autoscaler, or for one with a configuration file."""
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]

    def look() -> bool:  # a local function is sent whole, so the head needn't import auxfed
        # KubeRay turns Ray's own autoscaler off when it starts one in another container.
        if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):
            return True
        for process in psutil.process_iter(["cmdline"]):
            options = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
            is_ours = options.get("--gcs-address", "").endswith(f":{port}")
            if is_ours and "--autoscaling-config" in options:
                return True
        return False

    on_head = ray.remote(num_cpus=0, resources={_HEAD: 0.001}, max_calls=1)(look)
    return bool(ray.get(on_head.remote()))
