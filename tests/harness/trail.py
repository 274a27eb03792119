"""A tenant's audit trail."""

import json
from pathlib import Path

from harness.cluster import SYSTEM, eventually, get


def records(tenant, kind=None, at_least=0, **filters):
    """Oldest first, as dicts. Waits until there are `at_least` that many."""
    found = []

    def have_arrived():
        found.clear()
        token = ""
        while True:
            page = tenant.auditor.ListRecords(page_size=1000, page_token=token, **filters)
            found.extend(json.loads(record.json) for record in page.records if kind in (None, record.kind))
            if not (token := page.next_page_token):
                assert len(found) >= at_least, found
                return True

    eventually(have_arrived, every=0.3)
    return found


def stored(tenant):
    """The folder of a tenant's records, on the node's volume."""
    return folder_of(tenant) / "audit"


def folder_of(tenant):
    """All that is stored for a tenant, on the node's volume."""
    volume = get("persistentvolumeclaim", "thimble-data", namespace=SYSTEM)["spec"]["volumeName"]
    return Path(get("persistentvolume", volume)["spec"]["local"]["path"]) / "store/v1/tenants" / tenant.id
