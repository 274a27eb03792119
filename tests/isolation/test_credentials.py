"""Credentials that the proxy adds, and the methods and paths that bound their use."""

import base64
import json

import yaml

from harness import ROOT, eventually, get, kubectl, refused, run, unique, web
from harness.parts import logs
from harness.trail import records
from harness.web import CA, WITHOUT_PROXY, curl, secret, trusting


def sent(site, box, url, *args, header="authorization"):
    """The header that the server got with a request, which must succeed."""
    assert curl(box, *args, url) == "hello"
    return site.requests()[-1]["headers"].get(header)


def test_the_read_only_git_example_clones_but_neither_pushes_nor_shows_its_token(new_tenant, tmp_path):
    example = ROOT / "deploy/examples/read-only-git.yaml"
    kubectl("apply", "--dry-run=server", "-f", example)
    (rule,) = yaml.safe_load(example.read_text())["spec"]["egress"]
    name, token = unique("git"), unique("hush")
    encoded = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    rule |= {"hosts": ["api.test"], "credential": rule["credential"] | {"secret": name}}
    tenant = new_tenant(template={"egress": [rule]})
    tenant.apply(secret(name, token=token))
    box = tenant.open()

    with web.serving_on_web_ports(tmp_path) as site:
        site.require(f"Basic {encoded}")
        repository = site.add_repository("acme/app.git")
        for prefix, folder in (("", "one"), (WITHOUT_PROXY, "two")):
            clone = f"GIT_TRACE_CURL=$PWD/{folder}.log git clone -q https://api.test/acme/app.git {folder}"
            assert box.sh(f"{prefix}{clone} && git -C {folder} log --format=%s") == "first\n"
        box.sh("git -C one -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m second")
        push = box.Exec(command="git -C one push")
        assert push.exit_code != 0
        assert web.blocked(push.blocked_hosts) == {
            ("api.test", 443): "no egress rule allows POST /acme/app.git/git-receive-pack"
        }
        assert run("git", "-C", repository, "log", "--format=%s").stdout == "first\n"

    # The files are searched here, since a command that searched for the token would put it into the sandbox.
    skipped = " -o ".join(f"-path {folder}" for folder in ("/proc", "/sys", "/usr", "/var/lib/dpkg"))
    files = f"find / '(' {skipped} ')' -prune -o -type f -size -1000k -readable -exec cat {{}} +"
    events = box.ExecStream(command=f"env; cat /proc/[0-9]*/environ; {files}")
    inside = b"".join(event.stdout.data for event in events).decode(errors="replace")
    assert "git-upload-pack" in inside
    eventually(lambda: any(r.get("event") == "credential used" for r in records(tenant)), every=0.5)
    places = {
        "sandbox": inside,
        "pod": json.dumps(tenant.pod_of(box.session.name)),
        "session": json.dumps(get("sandboxsession", box.session.name)),
        "trail": json.dumps(records(tenant)),
        "logs": logs(),
    }
    assert [place for place, text in places.items() if token in text or encoded in text] == []


def test_pip_installs_from_a_private_index(new_tenant, site):
    site.require("Bearer index-token")
    site.add_package("acme/simple", site.url("packages.test", ""))
    box = new_tenant(template={"egress": [site.rule("packages.test", credential={"slot": "index"})]}).open()
    box.SetCredential(slot="index", value="index-token")
    box.sh(f"pip install -q --index-url {site.url('packages.test', '/acme/simple')} --target . greeting")
    fetch = f"urllib.request.urlopen('{site.url('packages.test', '/acme/')}').read().decode()"
    assert box.sh(f'python -c "import greeting, urllib.request; print(greeting.TEXT, {fetch})"') == "installed hello\n"


def test_a_credential_follows_no_redirect_and_never_travels_in_the_clear(new_tenant, site):
    rules = [
        site.rule("api.test", credential={"slot": "api"}),
        site.rule("shared-ip.test", methods=["GET"]),
        site.rule("other.test"),
    ]
    box = trusting(new_tenant(template={"egress": rules}).open())
    box.SetCredential(slot="api", value="hush")
    box.sh(f'cat "$CURL_CA_BUNDLE" {CA} > both.crt')
    for target in (site.url("other.test"), site.url("shared-ip.test"), site.url("api.test", scheme="http")):
        url = site.url("api.test", f"/redirect?{target}")
        assert curl(box, "--cacert", "both.crt", "--location-trusted", url) == "hello"
    assert [request["headers"].get("authorization") for request in site.requests()] == ["Bearer hush", None] * 3

    refusal = f"Thimble blocked api.test:{site.https}: "
    assert curl(box, "-H", "Host: shared-ip.test", site.url("api.test")) == (
        f"{refusal}the Host header differs from the host that was allowed.\n"
    )
    assert curl(box, "-X", "TRACE", site.url("api.test")) == f"{refusal}no egress rule allows TRACE /.\n"
    assert len(site.requests()) == 6


def test_secrets_serve_all_or_one_tenant_and_rotate_without_a_restart(new_tenant, site):
    name = unique("key")
    shared = site.rule("api.test", credential={"secret": name, "key": "api", "scheme": "custom", "header": "X-Api-Key"})
    own = site.rule("other.test", credential={"secret": name + "-{tenant}"})
    first, second = (new_tenant(template={"egress": [shared, own]}) for _ in range(2))
    first.apply(secret(name, api="for-all\n"), secret(f"{name}-{first.id}", token="first"))
    boxes, api, other = (first.open(), second.open()), site.url("api.test"), site.url("other.test")
    assert [sent(site, box, api, header="x-api-key") for box in boxes] == ["for-all"] * 2
    assert sent(site, boxes[0], other, "-H", "Authorization: Bearer its-own") == "Bearer first"
    missing = f"its credential is missing: there is no Secret {name}-{second.id} with the key token"
    assert curl(boxes[1], other) == f"Thimble blocked other.test:{site.https}: {missing}.\n"

    second.apply(secret(f"{name}-{second.id}", token="second"), secret(f"{name}-{first.id}", token="rotated"))
    eventually(lambda: [sent(site, box, other) for box in boxes] == ["Bearer rotated", "Bearer second"])


def test_a_slot_is_one_sessions_own_and_can_be_refreshed_and_cleared(new_tenant, site):
    tenant = new_tenant(template={"egress": [site.rule("api.test", credential={"slot": "repo"})]})
    box, sibling, url = tenant.open(), tenant.open(), site.url("api.test")
    empty = f"Thimble blocked api.test:{site.https}: the credential slot repo has not been filled.\n"
    values = unique("hush"), unique("hush")
    box.SetCredential(slot="repo", value=values[0])
    assert (sent(site, box, url), curl(sibling, url)) == (f"Bearer {values[0]}", empty)
    box.SetCredential(slot="repo", value=values[1])
    eventually(lambda: sent(site, box, url) == f"Bearer {values[1]}")
    box.SetCredential(slot="repo", value="")
    eventually(lambda: curl(box, url) == empty)
    assert "hush" not in json.dumps(records(tenant))

    box.SetCredential(slot="repo", value=values[0])
    box.CloseSession()
    assert curl(tenant.open(box.thread), url) == empty
    with refused("INVALID_ARGUMENT"):
        sibling.SetCredential(slot="repo", value="two\r\nX-Lines: yes")


def test_methods_and_paths_bound_each_request_and_a_session_can_narrow_them(new_tenant, site):
    rule = site.rule("api.test", methods=["GET", "POST"], paths=["/v1/*/status", "/docs/**"])
    box = new_tenant(template={"egress": [rule]}).open()

    def status(request, scheme="https"):
        method, path = request.split()
        flags = ("--path-as-is", "-o", "/dev/null", "-w", "%{http_code}", "-X", method)
        return curl(box, *flags, site.url("api.test", path, scheme))

    allowed = ["GET /v1/a/status", "POST /v1/a/status?x=1", "GET /docs/a/b"]
    others = ["DELETE /v1/a/status", "GET /v1/a/b/status", "GET /", "GET /docs/../admin", "GET /docs/%2e%2e/admin"]
    assert [status(request) for request in allowed + others] == ["200"] * 3 + ["403"] * 5
    assert status("DELETE /docs/a", "http") == "403"
    assert [f"{request['method']} {request['path']}" for request in site.requests()] == allowed
    override = ("-H", "X-HTTP-Method-Override: DELETE")
    assert sent(site, box, site.url("api.test", "/docs/a"), *override, header="x-http-method-override") is None

    with refused("NOT_GRANTED"):
        box.UpdateSession(egress={"rules": [{"hosts": ["api.test"], "methods": ["DELETE"]}]})
    box.UpdateSession(egress={"rules": [{"hosts": ["api.test"], "paths": ["/docs/**"]}]})
    eventually(lambda: [status(request) for request in allowed] == ["403", "403", "200"])


def test_a_server_that_cannot_be_verified_gets_no_credential(new_tenant, tmp_path):
    with web.serving(tmp_path, names=["other.test"]) as site:
        box = new_tenant(template={"egress": [site.rule("*.test", credential={"slot": "api"})]}).open()
        box.SetCredential(slot="api", value="hush")
        answer = curl(box, "--insecure", site.url("api.test"))
        assert answer.startswith(f"Thimble allows api.test:{site.https}, but cannot reach it: invalid peer certificate")
        assert site.requests() == []
        assert sent(site, box, site.url("other.test")) == "Bearer hush"
