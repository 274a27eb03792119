//! Signed lines. The signature is the last field of a line's JSON object, and covers every byte before it.

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use thimble_model::names::sha256;

const SIGNATURE_FIELD: &str = ",\"signature\":\"";

/// What a record gains when it joins a chain.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    pub writer: String,
    /// From 1.
    pub seq: u64,
    /// The hash of the record before, and its day, which tells a removal from the end of its retention.
    pub previous: String,
    pub previous_day: String,
}

/// The end of a chain, stored apart, so that cutting off the last records shows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    pub tenant: String,
    pub writer: String,
    pub seq: u64,
    pub hash: String,
    pub day: String,
    /// The spool file that it ends with, so that shipping that file again adds nothing.
    pub batch: String,
}

pub struct Signer(Ed25519KeyPair);

impl Signer {
    pub fn new(seed: &[u8]) -> Result<Self, aws_lc_rs::error::KeyRejected> {
        Ed25519KeyPair::from_seed_unchecked(seed).map(Self)
    }

    /// Adds a record to the chain, and returns its stored line.
    pub fn link(&self, head: &mut Head, record: &str, day: &str) -> String {
        let link = Link {
            writer: head.writer.clone(),
            seq: head.seq + 1,
            previous: head.hash.clone(),
            previous_day: head.day.clone(),
        };
        let fields = serde_json::to_string(&link).unwrap_or_default();
        let line = self.sign(&format!("{},{}", record.strip_suffix('}').unwrap_or(record), &fields[1..]));
        (head.seq, head.hash, head.day) = (link.seq, sha256(line.as_bytes()), day.to_owned());
        line
    }

    pub fn sign(&self, object: &str) -> String {
        let open = object.strip_suffix('}').unwrap_or(object);
        format!("{open}{SIGNATURE_FIELD}{}\"}}", hex::encode(self.0.sign(open.as_bytes())))
    }

    pub fn has_signed(&self, line: &str) -> bool {
        let parts = line.strip_suffix("\"}").and_then(|line| line.rsplit_once(SIGNATURE_FIELD));
        parts.and_then(|(signed, signature)| Some((signed, hex::decode(signature).ok()?))).is_some_and(
            |(signed, signature)| {
                UnparsedPublicKey::new(&ED25519, self.0.public_key()).verify(signed.as_bytes(), &signature).is_ok()
            },
        )
    }
}
