//! Paths as the API spells them.
//!
//! The API's paths are UTF-8, and Linux's are any bytes. A byte that is not valid UTF-8 is written as U+FFFD and two
//! upper-case hexadecimal digits, and a real U+FFFD as its three bytes. Only bytes from 0x80 up can be written so,
//! which keeps `/`, `.` and NUL from hiding in an escape.

use std::{
    ffi::{OsStr, OsString},
    fmt::Write,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use crate::{Error, Result, limits};

const ESCAPE: &str = "\u{FFFD}";

/// Spells any name as UTF-8. A valid name without U+FFFD is unchanged.
pub fn encode(name: &OsStr) -> String {
    let mut text = String::with_capacity(name.len());
    for chunk in name.as_bytes().utf8_chunks() {
        for (index, plain) in chunk.valid().split(ESCAPE).enumerate() {
            if index > 0 {
                escape(&mut text, ESCAPE.as_bytes());
            }
            text.push_str(plain);
        }
        escape(&mut text, chunk.invalid());
    }
    text
}

/// Reverses [`encode`]. A U+FFFD that begins no escape stands for itself.
pub fn decode(text: &str) -> PathBuf {
    let mut pieces = text.split(ESCAPE);
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces.map(str::as_bytes) {
        if let Some(byte) = escaped_byte(piece) {
            bytes.push(byte);
            bytes.extend_from_slice(&piece[2..]);
        } else {
            bytes.extend_from_slice(ESCAPE.as_bytes());
            bytes.extend_from_slice(piece);
        }
    }
    OsString::from_vec(bytes).into()
}

/// The byte that `text` starts with, as two upper-case hexadecimal digits from `80` to `FF`.
fn escaped_byte(text: &[u8]) -> Option<u8> {
    let [b'8' | b'9' | b'A'..=b'F', b'0'..=b'9' | b'A'..=b'F', ..] = text else { return None };
    let mut byte = [0];
    hex::decode_to_slice(&text[..2], &mut byte).ok()?;
    Some(byte[0])
}

fn escape(text: &mut String, bytes: &[u8]) {
    for byte in bytes {
        let _ = write!(text, "{ESCAPE}{byte:02X}");
    }
}

/// A path as replies and error messages give it.
pub(crate) fn show(path: impl AsRef<OsStr>) -> String {
    encode(path.as_ref())
}

pub(crate) fn from_bytes(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(crate) fn as_bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// Decodes and validates a path from a request.
pub(crate) fn parse(text: &str) -> Result<PathBuf> {
    let path = decode(text);
    validate(&path)?;
    Ok(path)
}

pub(crate) fn validate(path: &Path) -> Result<()> {
    if path.as_os_str().len() > limits::PATH_BYTES {
        return Err(Error::Invalid(format!("a path is longer than {} bytes; use a shorter one", limits::PATH_BYTES)));
    }
    if as_bytes(path).contains(&0) {
        return Err(Error::Invalid(format!("the path {:?} contains a NUL, which no name can", show(path))));
    }
    Ok(())
}

/// Joins without leaving `.`, doubled or trailing slashes in the text.
pub(crate) fn join(base: &Path, path: &Path) -> PathBuf {
    base.join(path).components().collect()
}
