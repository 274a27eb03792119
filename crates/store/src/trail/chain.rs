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
    /// The hash of the record before.
    pub previous: String,
    /// The day of the record before. If that record is missing, this tells whether retention removed it.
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
        // Joins the two JSON objects into one, without parsing the record again.
        let record_without_brace = record.strip_suffix('}').unwrap_or(record);
        let fields_without_brace = &fields[1..];
        let line = self.sign(&format!("{record_without_brace},{fields_without_brace}"));
        head.seq = link.seq;
        head.hash = sha256(line.as_bytes());
        day.clone_into(&mut head.day);
        line
    }

    /// Adds the signature to a JSON object.
    pub fn sign(&self, object: &str) -> String {
        let signed = object.strip_suffix('}').unwrap_or(object);
        let signature = hex::encode(self.0.sign(signed.as_bytes()));
        format!("{signed}{SIGNATURE_FIELD}{signature}\"}}")
    }

    pub fn has_signed(&self, line: &str) -> bool {
        let Some(line) = line.strip_suffix("\"}") else { return false };
        let Some((signed, signature)) = line.rsplit_once(SIGNATURE_FIELD) else { return false };
        let Ok(signature) = hex::decode(signature) else { return false };
        UnparsedPublicKey::new(&ED25519, self.0.public_key()).verify(signed.as_bytes(), &signature).is_ok()
    }
}
