"""An S3 store, on the node's address."""

import json
import secrets
import signal
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager

from harness.cluster import eventually
from harness.install import NODE

BUCKET = "thimble"


def free_ports(count):
    with ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server((NODE, 0))).getsockname()[1] for _ in range(count)]


class Seaweed:
    def __init__(self, folder):
        self.keys = {"AWS_ACCESS_KEY_ID": secrets.token_hex(8), "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20)}
        credentials = dict(zip(("accessKey", "secretKey"), self.keys.values(), strict=True))
        identity = {"name": "thimble", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://{NODE}:{self.ports['s3.port']}"
        flags = self.ports | {
            "dir": folder,
            "ip": NODE,
            "ip.bind": NODE,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
        }
        with (folder / "weed.log").open("w") as log:
            argv = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
            self.process = subprocess.Popen(argv, cwd=folder, stdout=log, stderr=log)

    def filer(self, path, **options):
        url = f"http://{NODE}:{self.ports['filer.port']}/buckets/{BUCKET}/{path}"
        request = urllib.request.Request(url, headers={"Accept": "application/json"}, **options)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as reply:
                return reply.read() or b"{}"
        except OSError:
            return None

    def names(self, folder):
        entries = json.loads(self.filer(f"{folder}/") or "{}").get("Entries") or []
        return sorted(entry["FullPath"].rsplit("/", 1)[1] for entry in entries)

    @contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextmanager
def serving(folder):
    store = Seaweed(folder)
    try:
        # Writing a file makes the bucket, and shows that a volume takes data.
        eventually(lambda: store.filer("ready", method="PUT", data=bytes(4096)), every=0.5)
        yield store
    finally:
        store.process.kill()
        store.process.wait()
