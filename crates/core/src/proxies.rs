//! Asks the egress proxies what they have refused a session.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use thimble_model::resources::SandboxSession;
use thimble_proto::{
    internal::{ListBlockedRequest, egress_service_client::EgressServiceClient},
    transport::Part,
    v1::BlockedHost,
};
use thimble_runtime::{
    cluster::{Cache, ReadyPods},
    link::PartDialer,
};
use tonic::transport::Channel;

const MAX_HOSTS: usize = 32;

pub struct Proxies {
    ready: Arc<Cache<ReadyPods>>,
    dialer: PartDialer,
    channels: Mutex<HashMap<IpAddr, Channel>>,
}

impl Proxies {
    pub fn new(ready: Arc<Cache<ReadyPods>>, dialer: PartDialer) -> Self {
        Self { ready, dialer, channels: Mutex::default() }
    }

    /// Latest first. A proxy that does not answer in time is left out; the audit trail has what it knows.
    pub async fn blocked_hosts(
        &self,
        session: &SandboxSession,
        within: Option<Duration>,
        max_wait: Duration,
    ) -> Vec<BlockedHost> {
        let ready: Vec<_> = self.ready.all().iter().flat_map(|slice| slice.0.clone()).collect();
        let channels: Vec<_> = {
            let mut channels = self.channels.lock();
            channels.retain(|address, _| ready.contains(address));
            let dial = |address: &IpAddr| self.dialer.part(Part::Egress, address.to_string());
            ready.iter().map(|&address| channels.entry(address).or_insert_with_key(dial).clone()).collect()
        };
        let ask = async |channel| {
            let request = ListBlockedRequest {
                session_uid: session.id().to_owned(),
                within_seconds: within.unwrap_or_default().as_secs_f64(),
            };
            let reply = tokio::time::timeout(max_wait, EgressServiceClient::new(channel).list_blocked(request)).await;
            Some(reply.ok()?.ok()?.into_inner().hosts)
        };
        let mut hosts: Vec<_> = join_all(channels.into_iter().map(ask)).await.into_iter().flatten().flatten().collect();
        hosts.sort_by_key(|host| std::cmp::Reverse(host.time.map(|time| (time.seconds, time.nanos))));
        let mut seen = std::collections::HashSet::new();
        hosts.retain(|host| seen.len() < MAX_HOSTS && seen.insert((host.host.clone(), host.port)));
        hosts
    }
}
