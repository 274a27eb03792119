"""Company identity: OIDC, one credential for many tenants, and taking access away."""

import secrets
import time

import jwt
import pytest

from harness import SANDBOXES, Api, eventually, kubectl, outcome, refused, unique
from harness.asking import POLICY, ask
from harness.issuer import URL, new_key, serving
from harness.trail import records

BY_CLAIM = {"role": "agent", "oidc": {"issuer": "corp", "tenantClaim": "org_id"}}


@pytest.fixture
def issuer(turn, tmp_path):
    with serving(tmp_path) as issuer:
        yield issuer


def await_outcome(api, expected, within=60):
    def has_outcome():
        assert outcome(api.ListSessions) == expected
        return True

    eventually(has_outcome, within=within, every=0.25)
    return api


def test_claims_choose_the_tenant_and_the_role_across_a_key_rotation(issuer, new_tenant):
    group = unique("sre")
    tenant = new_tenant(access=[BY_CLAIM, {"role": "approver", "oidc": {"issuer": "corp", "group": group}}])
    other = new_tenant(access=[BY_CLAIM])
    agent = await_outcome(Api(issuer.token(org_id=tenant.id)), "OK")
    assert agent.OpenSession(thread="t").session.tenant == tenant.id
    assert agent.Exec(thread="t", command="echo hello").stdout == b"hello\n"
    assert outcome(agent.ListSessions, tenant=other.id) == "TENANT_NOT_FOUND"
    assert outcome(agent.ListApprovals) == "ROLE_REQUIRED"
    (command,) = records(tenant, "command", at_least=1)
    assert command["caller"] == "oidc:corp:backend"

    approver, outsider = (Api(issuer.token(groups=["staff", name])) for name in (group, "sales"))
    assert outcome(approver.ListApprovals) == "OK"
    assert outcome(approver.Exec, thread="t", command="true") == "ROLE_REQUIRED"
    assert outcome(outsider.ListApprovals, tenant=tenant.id) == "TENANT_NOT_FOUND"
    both = Api(issuer.token(org_id=[tenant.id, other.id]))
    assert [outcome(both.ListSessions, tenant=name) for name in ("", other.id)] == ["TENANT_REQUIRED", "OK"]

    issuer.rotate("ES256")
    await_outcome(Api(issuer.token(org_id=tenant.id)), "OK")
    await_outcome(agent, "UNAUTHENTICATED")


def test_one_issuer_has_several_entries_with_their_own_audiences_and_claims(issuer, new_tenant):
    def caller(**claims):
        return Api(issuer.token(**{"iss": f"{URL}/realm", "aud": None} | claims))

    number, role = 10**12 + secrets.randbelow(10**12), unique("sre")
    access = [
        {"role": "agent", "oidc": {"issuer": "machines", "tenantClaim": "org.id"}},
        {"role": "approver", "oidc": {"issuer": "people", "group": role}},
    ]
    tenant = new_tenant(POLICY, ids=[str(number)], access=access)
    machine, person = {"client_id": "batch", "org": {"id": number}}, {"realm_access": {"roles": [role]}}
    agent = await_outcome(caller(**machine), "OK")
    for claims, as_agent, as_approver in [
        (person | {"aud": "web"}, "ROLE_REQUIRED", "OK"),
        (person | {"aud": ["account", "cli"]}, "ROLE_REQUIRED", "OK"),
        (person | machine, "SESSION_NOT_FOUND", "ROLE_REQUIRED"),
        (person | machine | {"aud": "web"}, "SESSION_NOT_FOUND", "OK"),
        (machine | {"org": {"id": number + 1}}, "TENANT_NOT_FOUND", "TENANT_NOT_FOUND"),
        (machine | {"client_id": "web"}, "UNAUTHENTICATED", "UNAUTHENTICATED"),
        (person | {"aud": "batch"}, "UNAUTHENTICATED", "UNAUTHENTICATED"),
        (machine | {"key": new_key("RS256")}, "UNAUTHENTICATED", "UNAUTHENTICATED"),
    ]:
        api = caller(**claims)
        found = outcome(api.Exec, thread="t", command="ls"), outcome(api.ListApprovals)
        assert found == (as_agent, as_approver), claims
    assert set(issuer.requests) == {"/certs"}

    try:
        agent.OpenSession(thread="t")
        asked = ask(agent.Exec, thread="t", command="mkdir a")
        assert outcome(caller(aud="web", **person).DecideApproval, id=asked, approve=True) == "SELF_APPROVAL"
        caller(aud="web", sub="colleague", **person).DecideApproval(id=asked, approve=True)
        assert agent.Exec(thread="t", command="mkdir a").exit_code == 0
        callers = {record["caller"] for record in records(tenant, "command", at_least=2)}
        assert callers == {"oidc:machines:backend"}
    finally:
        kubectl("delete", "sandboxsessions", f"--field-selector=spec.tenant={number}", "--wait=false")


def test_a_token_with_a_wrong_issuer_audience_algorithm_or_time_is_refused(issuer, new_tenant):
    tenant, now = new_tenant(access=[BY_CLAIM]), int(time.time())
    await_outcome(Api(issuer.token(org_id=tenant.id)), "OK")
    cases = [
        ({"iss": "https://other.example.com"}, "its issuer is not known here"),
        ({"iss": None}, "its issuer is not known here"),
        ({"aud": "other"}, "its audience is not thimble"),
        ({"aud": None}, "it has no aud claim"),
        ({"algorithm": "HS256", "key": "k" * 32}, "its algorithm is not accepted"),
        ({"algorithm": "none"}, "its algorithm is not accepted"),
        ({"algorithm": "ES256", "key": new_key("ES256")}, "its signature is wrong"),
        ({"key": new_key("RS256")}, "its signature is wrong"),
        ({"key_id": "unknown"}, "its issuer has no such key"),
        ({"exp": now - 5}, "it has expired"),
        ({"exp": None}, "it has no expiry"),
        ({"nbf": now + 300}, "it is not valid yet"),
    ]
    for change, why in cases:
        with refused("UNAUTHENTICATED") as refusal:
            Api(issuer.token(org_id=tenant.id, **change)).ListSessions()
        assert refusal.message == f"The credential is refused: {why}.", change

    brief = Api(issuer.token(org_id=tenant.id, exp=int(time.time()) + 4))
    assert outcome(brief.ListSessions) == "OK"
    await_outcome(brief, "UNAUTHENTICATED", within=5)

    tenant.add_service_account()
    assert outcome(Api(kubectl("create", "token", tenant.id).stdout.strip()).ListSessions) == "UNAUTHENTICATED"


@pytest.mark.alone
def test_a_flood_of_bad_tokens_reaches_neither_the_api_server_nor_the_issuer(issuer, new_tenant):
    def reviews():
        lines = kubectl("get", "--raw", "/metrics").stdout.splitlines()
        counted = (line for line in lines if line.startswith("apiserver_request_total") and "tokenreviews" in line)
        return sum(float(line.split()[-1]) for line in counted)

    tenant, key, api = new_tenant(access=[BY_CLAIM]), new_key("ES256"), Api(None)
    await_outcome(Api(issuer.token(org_id=tenant.id)), "OK")
    real = tenant.add_service_account()
    cluster = {"iss": "https://kubernetes.default.svc", "sub": f"system:serviceaccount:{SANDBOXES}:{tenant.id}"}
    shapes = [{}, cluster, cluster | {"key_id": jwt.get_unverified_header(real)["kid"]}]

    before, began, outcomes = reviews(), time.monotonic(), set()
    issuer.requests.clear()
    for number in range(900):
        claims = {"key_id": f"key-{number}", "jti": str(number)} | shapes[number % 3]
        api.token = issuer.token(key=key, algorithm="ES256", **claims)
        outcomes.add(outcome(api.ListSessions))
    assert outcome(Api(real).ListSessions) == "OK"
    seconds = time.monotonic() - began

    assert outcomes == {"UNAUTHENTICATED", "RATE_LIMITED"}
    assert 1 <= reviews() - before <= 15 + 2 * seconds
    assert issuer.requests.count("/keys") <= 1 + seconds / 5


def test_one_credential_serves_many_customers_each_with_its_own_quota_and_an_exact_id_beats_its_pattern(new_tenant):
    prefix = unique("customer")
    platform = new_tenant(ids=[f"{prefix}-*"], quota={"sessions": 1}, totalQuota={"sessions": 2})
    special = new_tenant(ids=[f"{prefix}-special"])
    api, (first, second, third) = platform.agent, (f"{prefix}-{name}" for name in "abc")
    try:
        assert outcome(api.OpenSession, thread="t") == outcome(api.ListSessions) == "TENANT_REQUIRED"
        api.OpenSession(tenant=first, thread="t")
        assert outcome(api.OpenSession, tenant=first, thread="more") == "QUOTA_EXCEEDED"
        api.OpenSession(tenant=second, thread="t")
        assert outcome(api.OpenSession, tenant=third, thread="t") == "QUOTA_EXCEEDED"

        api.Exec(tenant=first, thread="t", command="touch mine")
        assert [api.Exec(tenant=name, thread="t", command="ls").stdout for name in (first, second)] == [b"mine\n", b""]
        assert outcome(api.ListSessions, tenant=unique("other")) == "TENANT_NOT_FOUND"
        outcomes = [outcome(each.ListSessions, tenant=f"{prefix}-special") for each in (api, special.agent)]
        assert outcomes == ["TENANT_NOT_FOUND", "OK"]
    finally:
        for name in (first, second, third):
            kubectl("delete", "sandboxsessions", f"--field-selector=spec.tenant={name}", "--wait=false")


def test_removing_access_takes_effect_within_seconds(tenant, box):
    keys = tenant.spec["access"]
    account = await_outcome(Api(tenant.add_service_account()), "OK")
    sub_agent = await_outcome(Api(box.IssueToken(agent="helper").token), "OK")

    tenant.set_spec(access=[entry for entry in tenant.spec["access"] if entry != keys[0]])
    await_outcome(tenant.agent, "UNAUTHENTICATED", within=5)
    assert outcome(sub_agent.Exec, thread=box.thread, command="true") == "TENANT_NOT_FOUND"
    assert account.Exec(thread=box.thread, command="echo still").stdout == b"still\n"

    # The API server keeps its own answer for ten seconds, and the gateway for five.
    kubectl("delete", "serviceaccount", tenant.id)
    await_outcome(account, "UNAUTHENTICATED", within=25)
