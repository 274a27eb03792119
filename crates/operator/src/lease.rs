//! Leader election. It also tells the leader when its lease runs out, by its own clock, so that it can stop writing.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease as LeaseObject, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, api::PostParams};
use thimble_runtime::cluster::{ApiError, Kubernetes};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

const NAME: &str = "thimble-operator";
const LEASE_SECONDS: u8 = 10;
/// The leader gives up this long before others may take over.
const MARGIN: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_millis(700);

pub struct Lease {
    kubernetes: Kubernetes,
    api: Api<LeaseObject>,
    identity: String,
    /// Until when this replica may write as the leader.
    deadline: watch::Sender<Instant>,
    observed: Option<Observed>,
}

/// The lease as last seen while it was not ours. It has run out once it has stayed unchanged for its duration by our
/// own clock, so clocks are never compared across machines.
struct Observed {
    version: Option<String>,
    since: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Attempt {
    /// Takes the lease if it is ours, free or has run out.
    Acquire,
    /// Takes the lease only if it is still ours.
    Renew,
}

impl Lease {
    pub fn new(kubernetes: &Kubernetes, namespace: &str, identity: &str) -> Self {
        let api = Api::namespaced(kubernetes.client().clone(), namespace);
        Self {
            kubernetes: kubernetes.clone(),
            api,
            identity: identity.to_owned(),
            deadline: watch::Sender::new(Instant::now()),
            observed: None,
        }
    }

    /// Waits for the lease, and returns the new term's deadline. Each term has its own, so that work left over from the
    /// last term cannot write again during this one.
    pub async fn acquire(&mut self) -> watch::Receiver<Instant> {
        self.deadline.send_replace(Instant::now());
        self.deadline = watch::Sender::new(Instant::now());
        loop {
            match self.try_take(Attempt::Acquire).await {
                Ok(true) => return self.deadline.subscribe(),
                Err(error) if !error.is_conflict() => tracing::warn!(%error, "cannot reach the lease"),
                _ => {}
            }
            sleep(POLL_EVERY).await;
        }
    }

    /// Returns when the lease is lost.
    pub async fn hold(&mut self) {
        loop {
            let deadline = *self.deadline.borrow();
            let renewal = async {
                sleep(RENEW_EVERY).await;
                loop {
                    match self.try_take(Attempt::Renew).await {
                        Ok(held) => break held,
                        Err(_) => sleep(POLL_EVERY).await,
                    }
                }
            };
            let is_renewed = timeout_at(deadline, renewal).await == Ok(true);
            if !is_renewed || Instant::now() > deadline {
                return;
            }
        }
    }

    pub async fn release(&mut self) {
        self.deadline.send_replace(Instant::now());
        let Ok(mut lease) = self.kubernetes.call(self.api.get(NAME)).await else { return };
        let Some(spec) = &mut lease.spec else { return };
        if spec.holder_identity.as_ref() == Some(&self.identity) {
            spec.holder_identity = None;
            let _ = self.kubernetes.call(self.api.replace(NAME, &PostParams::default(), &lease)).await;
        }
    }

    /// Returns whether this replica now holds the lease.
    async fn try_take(&mut self, attempt: Attempt) -> Result<bool, ApiError> {
        let began = Instant::now();
        let duration = Duration::from_secs(LEASE_SECONDS.into());
        let mut lease = self.kubernetes.call(self.api.get_opt(NAME)).await?.unwrap_or_default();
        let version = lease.metadata.resource_version.clone();
        let holder = lease.spec.take().and_then(|spec| spec.holder_identity);
        if holder.as_ref() != Some(&self.identity) {
            self.observed.take_if(|observed| observed.version != version);
            let observed = self.observed.get_or_insert(Observed { version: version.clone(), since: Instant::now() });
            let is_held_by_another = holder.is_some() && observed.since.elapsed() < duration;
            if attempt == Attempt::Renew || is_held_by_another {
                return Ok(false);
            }
        }
        lease.metadata.name = Some(NAME.into());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_SECONDS.into()),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        let params = PostParams::default();
        match version {
            Some(_) => self.kubernetes.call(self.api.replace(NAME, &params, &lease)).await?,
            None => self.kubernetes.call(self.api.create(&params, &lease)).await?,
        };
        self.deadline.send_replace(began + duration - MARGIN);
        Ok(true)
    }
}
