//! Certificates for the hosts whose TLS the proxy terminates, signed by the CA that sandboxes trust.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use thimble_model::names::Host;
use thimble_runtime::{
    cluster::Cache,
    pki::{Identity, ServingCertificate},
};
use tokio_rustls::TlsAcceptor;

use super::cache::HostCache;

const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(24);
const CACHE_TTL: Duration = Duration::from_mins(1);
const CACHE_CAPACITY: usize = 1000;

pub struct LeafCertificates {
    identity: Arc<Cache<Identity>>,
    acceptors: HostCache<TlsAcceptor>,
}

impl LeafCertificates {
    pub fn new(identity: Arc<Cache<Identity>>) -> Self {
        Self { identity, acceptors: HostCache::new(CACHE_TTL, CACHE_CAPACITY) }
    }

    /// An acceptor with a certificate for the host, or `None` if none can be issued.
    pub fn acceptor(&self, host: &Host) -> Option<TlsAcceptor> {
        if let Some(acceptor) = self.acceptors.get(host, Instant::now()) {
            return Some(acceptor);
        }
        let identity = self.identity.only()?;
        let authority = identity.egress_authority.as_ref()?;
        let issued = authority.issue(&[host.to_string()], CERTIFICATE_LIFETIME).ok()?;
        let serving =
            ServingCertificate::new(issued.certificate.as_bytes(), issued.key.as_bytes(), &[b"http/1.1"]).ok()?;
        let acceptor = TlsAcceptor::from(serving.0);
        self.acceptors.insert(host.clone(), acceptor.clone(), Instant::now());
        Some(acceptor)
    }
}
