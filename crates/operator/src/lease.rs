//! Leader election. It also tells the leader when its lease runs out, by its own clock, so that it can stop writing.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease as Object, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, api::PostParams};
use thimble_runtime::cluster::{ApiError, Kubernetes};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

const NAME: &str = "thimble-operator";
const SECONDS: u8 = 10;
/// The leader gives up this long before others may take over.
const MARGIN: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_millis(700);

pub struct Lease {
    kubernetes: Kubernetes,
    api: Api<Object>,
    identity: String,
    deadline: watch::Sender<Instant>,
    /// Another's lease, and since when it has been unchanged. Clocks are never compared across machines.
    seen: Option<(Option<String>, Instant)>,
}

impl Lease {
    pub fn new(kubernetes: &Kubernetes, namespace: &str, identity: &str) -> Self {
        let api = Api::namespaced(kubernetes.client().clone(), namespace);
        Self {
            kubernetes: kubernetes.clone(),
            api,
            identity: identity.to_owned(),
            deadline: watch::Sender::new(Instant::now()),
            seen: None,
        }
    }

    /// Each term has its own deadline, so the next one cannot revive what is left of this.
    pub async fn acquire(&mut self) -> watch::Receiver<Instant> {
        self.deadline.send_replace(Instant::now());
        self.deadline = watch::Sender::new(Instant::now());
        loop {
            match self.take(true).await {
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
                    match self.take(false).await {
                        Ok(held) => break held,
                        Err(_) => sleep(POLL_EVERY).await,
                    }
                }
            };
            if timeout_at(deadline, renewal).await != Ok(true) || Instant::now() > deadline {
                return;
            }
        }
    }

    pub async fn release(&mut self) {
        self.deadline.send_replace(Instant::now());
        if let Ok(mut lease) = self.kubernetes.call(self.api.get(NAME)).await
            && let Some(spec) = lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity))
        {
            spec.holder_identity = None;
            let _ = self.kubernetes.call(self.api.replace(NAME, &PostParams::default(), &lease)).await;
        }
    }

    async fn take(&mut self, from_others: bool) -> Result<bool, ApiError> {
        let (began, duration) = (Instant::now(), Duration::from_secs(SECONDS.into()));
        let mut lease = self.kubernetes.call(self.api.get_opt(NAME)).await?.unwrap_or_default();
        let (version, holder) =
            (lease.metadata.resource_version.clone(), lease.spec.take().and_then(|spec| spec.holder_identity));
        if holder.as_ref() != Some(&self.identity) {
            self.seen.take_if(|(seen, _)| *seen != version);
            let unchanged_for = self.seen.get_or_insert((version.clone(), Instant::now())).1.elapsed();
            if !from_others || holder.is_some() && unchanged_for < duration {
                return Ok(false);
            }
        }
        lease.metadata.name = Some(NAME.into());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(SECONDS.into()),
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
