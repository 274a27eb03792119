//! Certificates for the hosts whose TLS the proxy ends.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use thimble_model::names::Host;
use thimble_runtime::{
    cluster::Cache,
    pki::{Identity, ServingCertificate},
};
use tokio_rustls::TlsAcceptor;

const LIFETIME: Duration = Duration::from_hours(24);
const REUSE_FOR: Duration = Duration::from_mins(1);
const MAX_KEPT: usize = 1000;

pub struct Leaves {
    identity: Arc<Cache<Identity>>,
    kept: Mutex<HashMap<Host, (Instant, TlsAcceptor)>>,
}

impl Leaves {
    pub fn new(identity: Arc<Cache<Identity>>) -> Self {
        Self { identity, kept: Mutex::default() }
    }

    pub fn acceptor(&self, host: &Host) -> Option<TlsAcceptor> {
        if let Some((_, acceptor)) = self.kept.lock().get(host).filter(|(made, _)| made.elapsed() < REUSE_FOR) {
            return Some(acceptor.clone());
        }
        let pair = self.identity.only()?.egress_authority.as_ref()?.issue(&[host.to_string()], LIFETIME).ok()?;
        let acceptor = TlsAcceptor::from(
            ServingCertificate::new(pair.certificate.as_bytes(), pair.key.as_bytes(), &[b"http/1.1"]).ok()?.0,
        );
        let mut kept = self.kept.lock();
        if kept.len() >= MAX_KEPT {
            kept.clear();
        }
        kept.insert(host.clone(), (Instant::now(), acceptor.clone()));
        Some(acceptor)
    }
}
