//! Issues certificates.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, Error, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SerialNumber,
};
use time::OffsetDateTime;

/// A certificate is valid from this long before it is issued, since clocks differ between nodes.
const BACKDATE: Duration = Duration::from_hours(1);

/// A certificate and its key, in PEM.
#[derive(Clone, PartialEq)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

pub struct Authority(Issuer<'static, KeyPair>);

impl Authority {
    /// Makes a self-signed CA certificate. To renew one, pass its key: the old and the new certificate then each
    /// verify everything that the key has signed or will sign.
    pub fn create(name: &str, key: Option<&str>, lifetime: Duration) -> Result<Pair, Error> {
        let key = key.map_or_else(KeyPair::generate, KeyPair::from_pem)?;
        let mut params = params(name, &[], lifetime)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Pair { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    pub fn load(pair: &Pair) -> Result<Self, Error> {
        Issuer::from_ca_cert_pem(&pair.certificate, KeyPair::from_pem(&pair.key)?).map(Self)
    }

    pub fn issue(&self, names: &[String], lifetime: Duration) -> Result<Pair, Error> {
        let key = KeyPair::generate()?;
        let mut params = params("Thimble", names, lifetime)?;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        Ok(Pair { certificate: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }
}

fn params(common_name: &str, names: &[String], lifetime: Duration) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.serial_number = Some(SerialNumber::from_slice(&rand::random::<[u8; 16]>()));
    params.not_before = OffsetDateTime::now_utc() - BACKDATE;
    params.not_after = OffsetDateTime::now_utc() + lifetime;
    Ok(params)
}
