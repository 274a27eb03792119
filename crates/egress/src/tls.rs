//! Certificates for the hosts whose TLS the proxy terminates, signed by the CA that sandboxes trust.

use std::{sync::Arc, time::Duration};

use thimble_model::names::Host;
use thimble_runtime::{
    cluster::Cache,
    pki::{Identity, ServingCertificate},
};
use tokio_rustls::TlsAcceptor;

const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(24);
const CACHE_TTL: Duration = Duration::from_mins(1);
const CACHE_CAPACITY: u64 = 1000;

pub struct LeafCertificates {
    identity: Arc<Cache<Identity>>,
    acceptors: moka::sync::Cache<Host, TlsAcceptor>,
}

impl LeafCertificates {
    pub fn new(identity: Arc<Cache<Identity>>) -> Self {
        let acceptors = moka::sync::Cache::builder().time_to_live(CACHE_TTL).max_capacity(CACHE_CAPACITY).build();
        Self { identity, acceptors }
    }

    /// An acceptor with a certificate for the host, or `None` if none can be issued.
    pub fn acceptor(&self, host: &Host) -> Option<TlsAcceptor> {
        self.acceptors.optionally_get_with_by_ref(host, || self.issue(host))
    }

    fn issue(&self, host: &Host) -> Option<TlsAcceptor> {
        let identity = self.identity.only()?;
        let authority = identity.egress_authority.as_ref()?;
        let issued = authority.issue(&[host.to_string()], CERTIFICATE_LIFETIME).ok()?;
        let serving =
            ServingCertificate::new(issued.certificate.as_bytes(), issued.key.as_bytes(), &[b"http/1.1"]).ok()?;
        Some(TlsAcceptor::from(serving.0))
    }
}
