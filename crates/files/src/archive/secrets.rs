//! Recognizing the files that people upload by accident.

use std::path::Path;

use crate::text;

const KEY_NAMES: [&str; 6] = ["id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"];
const KEY_ENDINGS: [&str; 5] = [".p12", ".pfx", ".ppk", ".jks", ".keystore"];
/// Formats in which a key may come after something else.
const KEY_HOLDER_ENDINGS: [&str; 2] = [".pem", ".key"];
const TEMPLATE_ENDINGS: [&str; 4] = [".example", ".sample", ".template", ".dist"];

/// `head` is the file's first chunk. Source code and documents that merely quote a key are not secrets.
pub(super) fn is_secret(path: &Path, head: &[u8]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let is_env = ends_in(&[".env", ".envrc"]) || (name.starts_with(".env.") && !ends_in(&TEMPLATE_ENDINGS));
    let head = head.strip_prefix(text::BYTE_ORDER_MARK).unwrap_or(head).trim_ascii_start();
    let is_pem = head.starts_with(b"-----BEGIN ") || ends_in(&KEY_HOLDER_ENDINGS);
    let is_service_account = head.starts_with(b"{") && text::contains(head, b"\"private_key\"");
    let holds_key = || text::contains(head, b"PRIVATE KEY-----") || text::contains(head, b"PRIVATE KEY BLOCK-----");
    is_env || KEY_NAMES.contains(&&*name) || ends_in(&KEY_ENDINGS) || ((is_pem || is_service_account) && holds_key())
}
