use jiff::Timestamp;
use kube::ResourceExt;
use thimble_model::{
    entitlements::{Protected, Size},
    resources::{Cause, Phase, Quantity, Quota, SandboxTenant},
    testing::{from_yaml, template},
};
use thimble_runtime::cluster::Cached;

use super::*;
use crate::testing::usable_pod;

/// A cluster with one SandboxTenant, `acme`, which serves every tenant id. Each session costs one CPU, 2Gi of memory
/// and 10Gi of disk, which is also the size of its volume claim if it has one.
struct FakeCluster {
    account: Arc<SandboxTenant>,
    has_volumes: bool,
    sessions: Vec<Arc<SandboxSession>>,
    pods: Vec<Arc<SandboxPod>>,
    ledger: Ledger,
}

/// The state of a session that is there before the one under test.
#[derive(Clone, Copy, Debug)]
enum State {
    Running,
    /// It has been admitted, and its claim is not yet written.
    Reserved,
    /// Its claim is written, and its reservation is not yet released.
    JustWritten,
    /// Its pod is being deleted, and it will need another.
    Evicted,
    /// Its pod is being deleted, and it will not need another.
    Suspending,
    Suspended,
    Expired,
    /// It has never been admitted.
    Pending,
}

fn session(name: &str, tenant: &str, thread: &str) -> SandboxSession {
    from_yaml(&format!(
        "{{metadata: {{name: {name}, namespace: ns, uid: {name}}}, spec: {{tenant: {tenant}, thread: {thread}}}}}"
    ))
}

fn find<T: Cached>(objects: &[Arc<T>], index_term: &str) -> Vec<Arc<T>> {
    objects.iter().filter(|object| object.index().iter().any(|term| term == index_term)).cloned().collect()
}

impl FakeCluster {
    fn new(tenant_spec: &str) -> Self {
        Self {
            account: Arc::new(from_yaml(&format!("{{metadata: {{name: acme}}, spec: {{{tenant_spec}}}}}"))),
            has_volumes: false,
            sessions: Vec::new(),
            pods: Vec::new(),
            ledger: Ledger::new(Queue::default()),
        }
    }

    fn claim(&self, session: &SandboxSession) -> Claim {
        Claim {
            session: session.name_any(),
            session_uid: session.id().to_owned(),
            tenant: session.spec.tenant.to_string(),
            account: "acme".into(),
            cost: Size::of(&template("").spec),
            durable: self.has_volumes,
            ..Claim::default()
        }
    }

    fn add(&mut self, mut session: SandboxSession, state: State) {
        let claim = self.claim(&session);
        let pod = SandboxPod { claim: Some(claim.clone()), ..usable_pod(session.id()) };
        match state {
            State::Running | State::JustWritten => self.pods.push(Arc::new(pod)),
            State::Evicted | State::Suspending => {
                self.pods.push(Arc::new(SandboxPod { deleted_at: Some(Timestamp::MAX), ..pod }));
            }
            State::Reserved | State::Suspended | State::Expired | State::Pending => {}
        }
        if matches!(state, State::Reserved | State::JustWritten) {
            let reservation = Reservation { claim, warm_pod: None, new_pod_name: String::new() };
            self.ledger.reservations.lock().insert(session.id().to_owned(), reservation);
        }
        session.spec.suspended = matches!(state, State::Suspending | State::Suspended);
        let status = session.status.get_or_insert_default();
        if !matches!(state, State::Reserved | State::Pending) {
            status.incarnation = Some("first".into());
        }
        if matches!(state, State::Expired) {
            status.phase = Phase::Expired;
        }
        self.sessions.push(Arc::new(session));
    }

    fn admit(&self, name: &str) -> Result<Reservation, Problem> {
        let session = self.sessions.iter().find(|session| session.id() == name).unwrap();
        let entitlements =
            Entitlements::new(session, self.account.clone(), Arc::new(template("")), &Protected::default());
        self.ledger.admit(self, session, &entitlements, self.claim(session), "revision")
    }

    /// Why a new session of tenant `a`, for the thread `main`, is refused.
    fn refusal_of_new_session(&mut self) -> Option<Problem> {
        self.add(session("new", "a", "main"), State::Pending);
        self.admit("new").err()
    }
}

impl ClusterView for FakeCluster {
    fn find_sessions(&self, index_term: &str) -> Vec<Arc<SandboxSession>> {
        find(&self.sessions, index_term)
    }

    fn count_sessions(&self, index_term: &str) -> usize {
        self.find_sessions(index_term).len()
    }

    fn sessions_of_account(&self, _: &Arc<SandboxTenant>) -> Vec<Arc<SandboxSession>> {
        self.sessions.clone()
    }

    fn is_live(&self, session: &SandboxSession) -> bool {
        session.state().phase != Phase::Expired
    }

    fn has_started(&self, session: &SandboxSession) -> bool {
        session.state().incarnation.is_some()
    }

    fn volume_size(&self, session: &SandboxSession) -> Option<Quantity> {
        self.has_volumes.then(|| self.claim(session).cost.disk)
    }

    fn find_pods(&self, index_term: &str) -> Vec<Arc<SandboxPod>> {
        find(&self.pods, index_term)
    }

    fn tally_pods(&self, index_term: &str) -> (usize, Size) {
        let pods = self.find_pods(index_term);
        let cost = pods.iter().filter_map(|pod| pod.weight()).fold(Size::default(), |sum, cost| sum + cost);
        (pods.len(), cost)
    }

    fn is_pod_name_held(&self, _: &Key) -> bool {
        false
    }
}

#[test]
fn each_limit_refuses_the_first_session_that_would_exceed_it() {
    let own = |resource, limit| Some(Quota::exceeded_problem("a", "quota", resource, limit));
    let total = |resource, limit| Some(Quota::exceeded_problem("acme", "totalQuota", resource, limit));
    for (tenant_spec, tenant_of_other, expected) in [
        ("quota: {sessions: 2, threads: 2, cpu: 2, memory: 4Gi, disk: 20Gi, storage: 20Gi}", "a", None),
        ("quota: {sessions: 1}", "a", own("sessions", "1")),
        ("quota: {threads: 1}", "a", own("threads", "1")),
        ("quota: {cpu: 1}", "a", own("cpu", "1")),
        ("quota: {memory: 3Gi}", "a", own("memory", "3Gi")),
        ("quota: {disk: 19Gi}", "a", own("disk", "19Gi")),
        ("quota: {storage: 19Gi}", "a", own("storage", "19Gi")),
        ("quota: {sessions: 1, threads: 1, storage: 10Gi}", "b", None),
        ("totalQuota: {sessions: 2, threads: 2, storage: 20Gi}", "b", None),
        ("totalQuota: {sessions: 1}", "b", total("sessions", "1")),
        ("totalQuota: {threads: 1}", "b", total("threads", "1")),
        ("totalQuota: {storage: 19Gi}", "b", total("storage", "19Gi")),
    ] {
        let mut cluster = FakeCluster { has_volumes: true, ..FakeCluster::new(tenant_spec) };
        cluster.add(session("other", tenant_of_other, "side"), State::Running);
        assert_eq!(cluster.refusal_of_new_session(), expected, "{tenant_spec}");
    }
}

#[test]
fn what_a_session_holds_depends_on_its_state() {
    for (state, holds_pod, holds_thread) in [
        (State::Running, true, true),
        (State::Reserved, true, true),
        (State::JustWritten, true, true),
        (State::Evicted, true, true),
        (State::Suspending, false, true),
        (State::Suspended, false, true),
        (State::Expired, false, false),
        (State::Pending, false, false),
    ] {
        let refusal = |tenant_spec, thread_of_other| {
            let mut cluster = FakeCluster::new(tenant_spec);
            cluster.add(session("other", "a", thread_of_other), state);
            cluster.refusal_of_new_session().map(|problem| problem.cause)
        };
        assert_eq!(refusal("quota: {sessions: 1}", "side"), holds_pod.then_some(Cause::QuotaExceeded), "{state:?}");
        assert_eq!(refusal("quota: {threads: 1}", "side"), holds_thread.then_some(Cause::QuotaExceeded), "{state:?}");
        assert_eq!(refusal("", "main"), holds_thread.then_some(Cause::ThreadInUse), "{state:?}");
        assert_eq!(refusal("quota: {sessions: 2, threads: 2}", "side"), None, "{state:?} counts twice");
    }
}

#[test]
fn a_session_that_has_started_resumes_despite_a_lowered_limit_on_threads() {
    let mut cluster = FakeCluster::new("quota: {threads: 1}");
    cluster.add(session("first", "a", "main"), State::Running);
    cluster.add(session("second", "a", "side"), State::Suspended);
    assert_eq!(cluster.admit("second").err(), None);
}

#[test]
fn a_refused_session_is_listed_as_waiting_until_it_is_admitted() {
    let mut cluster = FakeCluster::new("quota: {sessions: 1}");
    cluster.add(session("other", "a", "side"), State::Reserved);
    assert!(cluster.refusal_of_new_session().is_some());
    assert_eq!(cluster.ledger.waiting.lock()["acme"], HashSet::from([Key::new("ns", "new")]));

    cluster.ledger.release("other");
    assert_eq!(cluster.admit("new").err(), None);
    assert_eq!(cluster.ledger.waiting.lock()["acme"], HashSet::new());
}

#[test]
fn a_warm_pod_is_promised_to_one_session_and_a_retry_gets_the_same() {
    let mut cluster = FakeCluster::new("");
    cluster.pods.push(Arc::new(SandboxPod {
        namespace: "ns".into(),
        template: "default".into(),
        revision: "revision".into(),
        ..usable_pod("warm")
    }));
    cluster.add(session("first", "a", "main"), State::Pending);
    cluster.add(session("second", "a", "side"), State::Pending);
    for (name, expected) in [("first", Some("warm")), ("second", None), ("first", Some("warm"))] {
        let reservation = cluster.admit(name).unwrap();
        assert_eq!(reservation.warm_pod.as_ref().map(|pod| pod.name.as_str()), expected, "{name}");
    }
}
