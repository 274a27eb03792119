"""When things happened to Kubernetes objects, which polling with kubectl is too slow to tell."""

import json
import subprocess
import threading
import time
from contextlib import contextmanager
from datetime import datetime
from urllib.parse import urlencode

from harness.cluster import SANDBOXES, eventually

GROUPS = {"pods": "api/v1", "networkpolicies": "apis/networking.k8s.io/v1"}


def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


class Watch(list):
    """Holds (time seen, ADDED or MODIFIED or DELETED, object)."""

    def names(self):
        return {item["metadata"]["name"] for _, _, item in self}

    def moments(self):
        """After each event, the objects that exist and are not being deleted."""
        live = {}
        for _, change, item in list(self):
            live[item["metadata"]["uid"]] = item
            if change == "DELETED" or "deletionTimestamp" in item["metadata"]:
                del live[item["metadata"]["uid"]]
            yield list(live.values())

    def deleted_at(self):
        """Waits for the first deletion."""
        return eventually(lambda: [at for at, change, _ in self if change == "DELETED"])[0]


@contextmanager
def watch(plural, selector=""):
    """Starts with the objects that exist, as ADDED."""
    # With no version, the watch of a kind that has not changed lately can fail, waiting for the API server's cache.
    query = urlencode({"watch": "true", "resourceVersion": "0", "labelSelector": selector})
    path = f"/{GROUPS[plural]}/namespaces/{SANDBOXES}/{plural}?{query}"
    events = Watch()
    with subprocess.Popen(["kubectl", "get", "--raw", path], stdout=subprocess.PIPE) as process:

        def read():
            for line in process.stdout:
                if line.endswith(b"\n"):
                    event = json.loads(line)
                    events.append((time.time(), event["type"], event["object"]))

        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield events
            assert process.poll() is None, "the watch ended early"
        finally:
            process.kill()
            reader.join()
            assert [item for _, change, item in events if change == "ERROR"] == []
