"""Metrics, the dashboard, the alerts and traces, against a real Prometheus and an OTLP receiver."""

import json
import math
import os
import re
import secrets
import socket
import subprocess
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import yaml
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from harness import ROOT, SYSTEM, Api, eventually, install, refused, run, web
from harness.parts import parts, scrape
from harness.trail import records

CHART = ROOT / "charts/thimble"
DASHBOARD, ALERTS = CHART / "files/dashboard.json", CHART / "files/alerts.yaml"
DOCS = ROOT / "docs/monitoring.md"
POLICY = {
    "extends": "open",
    "rules": [
        {"name": "no-push", "verdict": "deny", "match": ["git push ..."]},
        {"name": "deploy", "verdict": "ask", "match": ["deploy ..."]},
    ],
}


def queries():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", [])]


def alerts():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def defined_metrics():
    """Those that any crate declares, as `NAME: Kind = plain("name", ...)` or with `timed`."""
    source = "".join(path.read_text() for path in ROOT.glob("crates/*/src/**/*.rs"))
    names = re.findall(r'\b[A-Z_]+: \w+ =\s+(?:plain|timed)\(\s*"(\w+)"', source)
    return {f"thimble_{name}" for name in names}


def documented(prefix):
    """The names that begin a row of a table."""
    return set(re.findall(rf"^\| `({prefix}\w+)`", DOCS.read_text(), re.MULTILINE))


@contextmanager
def prometheus(folder):
    """Scrapes as the docs say to, and yields a function from a query to its values."""
    config = yaml.safe_load(re.search(r"```yaml\n(scrape_configs:.*?)```", DOCS.read_text(), re.DOTALL)[1])
    config |= {"global": {"scrape_interval": "1s"}, "rule_files": [str(ALERTS)]}
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        url = f"http://{address}/api/v1/query?" + urllib.parse.urlencode({"query": expression})
        try:
            with urllib.request.urlopen(url, timeout=30) as reply:
                values = [float(series["value"][1]) for series in json.load(reply)["data"]["result"]]
        except OSError as error:
            raise AssertionError(f"{expression}: {error}") from error
        return [value for value in values if not math.isnan(value)]

    argv = ["prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]
    with subprocess.Popen([*argv, f"--web.listen-address={address}"], cwd=folder) as server:
        try:
            yield query
        finally:
            server.kill()


def test_every_dashboard_query_has_data_under_load_and_promtool_accepts_the_metrics(new_tenant, tmp_path):
    with prometheus(tmp_path) as query, web.serving(tmp_path / "site") as site:
        tenant = new_tenant(POLICY, template={"egress": [site.rule("api.test")]}, quota={"sessions": 4})
        # Some series appear with their first event, and a rate needs a second.
        first, pods = tenant.open(), parts()
        first.sh("true")
        eventually(lambda: query("up") == [1] * len(pods), every=0.5)

        box = tenant.open()
        urls = [site.url(host, scheme="http") for host in ("api.test", "other.test")]
        for _ in range(10):
            assert web.curl(box, *urls) == f"helloThimble blocked other.test:{site.http}: {web.NO_RULE}.\n"
        for command, reason in (("git push", "POLICY_DENIED"), ("deploy", "APPROVAL_REQUIRED")):
            with refused(reason):
                box.Exec(command=command)
        first.UpdateSession(suspend=True)
        Api(os.environ["THIMBLE_TOKEN"]).ListSessions()

        def all_have_data():
            assert [text for text in queries() if not query(text.replace("$__rate_interval", "5m"))] == []
            return True

        eventually(all_have_data, every=1)
        for moved in (
            'sum(thimble_sessions{phase="Suspended"})',
            "sum(thimble_approvals_waiting)",
            'sum(increase(thimble_claims_total{start="cold"}[5m]))',
            'sum(increase(thimble_commands_total{outcome="ok"}[5m]))',
            'sum(increase(thimble_egress_connections_total{verdict="deny"}[5m]))',
            'sum(increase(thimble_egress_bytes_total{direction="received"}[5m]))',
        ):
            eventually(lambda moved=moved: query(f"{moved} > 0"), every=0.5)
        # An alert on an absence would fire for ever if its metric were not there in good times.
        assert [rule["alert"] for rule in alerts() if "absent" in rule["expr"] and query(rule["expr"])] == []

    pages = [scrape(pod) for pod in pods]
    for page in pages:
        run("promtool", "check", "metrics", input=page)
    everything = "".join(pages)
    assert set(re.findall(r"^# TYPE (\w+)", everything, re.MULTILINE)) == documented("thimble_")
    assert (box.thread in everything, box.session.name in everything) == (False, False)


def test_the_docs_name_every_metric_and_alert_and_each_query_uses_real_metrics():
    assert documented("thimble_") == defined_metrics()
    assert documented("Thimble") == {rule["alert"] for rule in alerts()}
    used = re.findall(r"thimble_\w+", " ".join(queries() + [rule["expr"] for rule in alerts()]))
    assert {name.removesuffix("_bucket") for name in used} - defined_metrics() == set()


def test_every_alert_passes_its_unit_test():
    cases = Path(__file__).with_name("alerts.test.yaml")
    run("promtool", "check", "rules", ALERTS)
    run("promtool", "test", "rules", cases)
    checks = [check for test in yaml.safe_load(cases.read_text())["tests"] for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == {rule["alert"] for rule in alerts()}


def test_the_chart_ships_the_dashboard_and_the_alerts_when_asked():
    def render(**monitoring):
        flags = ("--show-only", "templates/monitoring.yaml", "-f", "-")
        text = install.helm("template", "thimble", CHART, *flags, input=json.dumps({"monitoring": monitoring})).stdout
        return {item["kind"]: item for item in yaml.safe_load_all(text)}

    assert render().keys() == {"Service"}
    scraper = [{"podSelector": {}}]
    made = render(
        allowFrom=scraper, serviceMonitor=True, prometheusRule=True, dashboard=True, labels={"release": "watch"}
    )
    service, monitor = made.pop("Service"), made["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"] == [{"port": port["name"]} for port in service["spec"]["ports"]]
    assert made["PrometheusRule"]["spec"] == yaml.safe_load(ALERTS.read_text())
    assert json.loads(made["ConfigMap"]["data"]["thimble.json"]) == json.loads(DASHBOARD.read_text())
    places = [(item["metadata"]["namespace"], item["metadata"]["labels"]["release"]) for item in made.values()]
    assert places == [(SYSTEM, "watch")] * 3


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _context):
        scopes = [scope for resource in request.resource_spans for scope in resource.scope_spans]
        self.spans += [span for scope in scopes for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_spans_continue_the_callers_trace(new_tenant):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    server.add_insecure_port(f"{install.NODE}:{install.OTLP_PORT}")
    server.start()
    try:
        tenant = new_tenant(POLICY)
        box, trace, parent = tenant.open(), secrets.token_hex(16), secrets.token_hex(8)
        headers = [("traceparent", f"00-{trace}-{parent}-01")]
        box.Write(path="file", headers=headers)
        with refused("POLICY_DENIED"):
            box.Exec(command="git push", headers=headers)
        spans = eventually(lambda: len(own := [s for s in collector.spans if s.trace_id.hex() == trace]) >= 2 and own)
    finally:
        server.stop(None).wait()
    assert [(span.name, span.parent_span_id.hex(), span.status.message) for span in spans] == [
        ("thimble.v1.FileService/Write", parent, ""),
        ("thimble.v1.ExecService/Exec", parent, "PermissionDenied"),
    ]
    assert [record["traceId"] for record in records(tenant, verdict="deny")] == [trace]
