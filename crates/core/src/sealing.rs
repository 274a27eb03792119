//! Encrypts what the gateway must keep in a Kubernetes object, but whoever may read that object must not see.

use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey},
    error::Unspecified,
    hmac,
};
use base64::{Engine, engine::general_purpose::STANDARD};

pub struct Sealer {
    encryption: RandomizedNonceKey,
    hashing: hmac::Key,
}

impl Sealer {
    /// Its keys are derived from `secret`, which may have other uses.
    pub fn new(secret: &[u8]) -> Result<Self, Unspecified> {
        let derive = |purpose: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), purpose.as_bytes());
        Ok(Self {
            encryption: RandomizedNonceKey::new(&AES_256_GCM, derive("sealing").as_ref())?,
            hashing: hmac::Key::new(hmac::HMAC_SHA256, derive("hashing").as_ref()),
        })
    }

    /// It opens only with the same `label`, so it cannot be moved to another object.
    pub fn seal(&self, label: &str, mut plain: Vec<u8>) -> String {
        let nonce = self.encryption.seal_in_place_append_tag(Aad::from(label), &mut plain);
        // "!" is not base64, so a failure to seal gives a value that can never be opened.
        nonce.map_or_else(|_| "!".to_owned(), |nonce| STANDARD.encode([nonce.as_ref(), &plain[..]].concat()))
    }

    pub fn open(&self, label: &str, sealed: &str) -> Option<Vec<u8>> {
        let mut bytes = STANDARD.decode(sealed).ok()?;
        let (nonce, encrypted) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let plain = self.encryption.open_in_place(Nonce::from(&*nonce), Aad::from(label), encrypted).ok()?;
        Some(plain.to_vec())
    }

    /// A hash against which nobody else can try guesses at a secret.
    pub fn hash(&self, text: &str) -> String {
        hex::encode(&hmac::sign(&self.hashing, text.as_bytes()).as_ref()[..12])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opens_only_with_the_same_key_and_label() {
        let [ours, other] = [b"ours", b"else"].map(|secret| Sealer::new(secret).unwrap());
        let sealed = ours.seal("a", b"text".to_vec());
        assert_eq!(ours.open("a", &sealed), Some(b"text".to_vec()));
        assert_eq!([ours.open("b", &sealed), other.open("a", &sealed), ours.open("a", "!")], [None, None, None]);
    }
}
