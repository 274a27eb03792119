//! A part's certificates, as TLS configuration.

use std::{error::Error, sync::Arc};

use k8s_openapi::api::core::v1::Secret;
use rustls::{
    ClientConfig, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use thimble_model::install::key;
use thimble_proto::transport;

use super::{Authority, Pair};
use crate::cluster::{Cached, SecretData};

/// The mutual TLS configuration with which one part talks to the others and to daemons.
pub struct Identity {
    pub certificate: Arc<SingleCertAndKey>,
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
    /// Only the egress proxy has it.
    pub egress_authority: Option<Authority>,
}

impl Identity {
    fn new(secret: &SecretData) -> Result<Self, Box<dyn Error>> {
        let certificate = certified_key(secret.require(key::CERTIFICATE)?, secret.require(key::PRIVATE)?)?;
        let ca = secret.require(key::CA)?;
        let mut server = transport::server_config()?
            .with_client_cert_verifier(transport::client_verifier(ca)?)
            .with_cert_resolver(certificate.clone());
        let mut client = transport::client_config()?
            .with_root_certificates(transport::roots(ca)?)
            .with_client_cert_resolver(certificate.clone());
        server.alpn_protocols = vec![b"h2".to_vec()];
        client.alpn_protocols = vec![b"h2".to_vec()];
        let egress_pair = secret.pair(key::EGRESS_CA, key::EGRESS_CA_PRIVATE);
        let egress_authority = egress_pair.as_ref().map(Authority::load).transpose()?;
        Ok(Self { certificate, server: Arc::new(server), client: Arc::new(client), egress_authority })
    }
}

impl Cached for Identity {
    type Source = Secret;
    const KEEPS_LAST_READABLE: bool = true;

    fn read(secret: Secret) -> Result<Self, String> {
        Self::new(&secret.into()).map_err(|error| error.to_string())
    }
}

/// What a server shows to clients that have no certificate of their own.
pub struct ServingCertificate(pub Arc<ServerConfig>);

impl ServingCertificate {
    pub fn new(certificate: &[u8], key: &[u8], protocols: &[&[u8]]) -> Result<Self, Box<dyn Error>> {
        let builder = transport::server_config()?.with_no_client_auth();
        let mut config = builder.with_cert_resolver(certified_key(certificate, key)?);
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        Ok(Self(Arc::new(config)))
    }
}

impl Cached for ServingCertificate {
    type Source = Secret;
    const KEEPS_LAST_READABLE: bool = true;

    fn read(secret: Secret) -> Result<Self, String> {
        let secret = SecretData::from(secret);
        let certificate = secret.require(key::CERTIFICATE)?;
        let private_key = secret.require(key::PRIVATE)?;
        Self::new(certificate, private_key, &[b"h2", b"http/1.1"]).map_err(|error| error.to_string())
    }
}

impl SecretData {
    pub fn pair(&self, certificate: &str, key: &str) -> Option<Pair> {
        let text = |name| String::from_utf8(self.0.get(name)?.clone()).ok();
        Some(Pair { certificate: text(certificate)?, key: text(key)? })
    }
}

fn certified_key(certificate: &[u8], key: &[u8]) -> Result<Arc<SingleCertAndKey>, Box<dyn Error>> {
    let chain = CertificateDer::pem_slice_iter(certificate).collect::<Result<_, _>>()?;
    let key = CertifiedKey::from_der(chain, PrivateKeyDer::from_pem_slice(key)?, &transport::PROVIDER)?;
    Ok(Arc::new(key.into()))
}
