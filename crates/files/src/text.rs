//! Telling text from binary, and one line ending from the other.

use std::borrow::Cow;

use memchr::{memchr, memmem};

pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();

/// How much of a file [`is_binary`] looks at. It is git's measure, so that both call the same files binary.
pub(crate) const SNIFFED_BYTES: usize = 8000;

pub(crate) fn is_binary(content: &[u8]) -> bool {
    memchr(0, &content[..content.len().min(SNIFFED_BYTES)]).is_some()
}

pub(crate) fn contains(content: &[u8], needle: &[u8]) -> bool {
    memmem::find(content, needle).is_some()
}

/// Each line with its ending.
pub(crate) fn lines(content: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    content.split_inclusive(|byte| *byte == b'\n')
}

pub(crate) fn without_ending(line: &[u8]) -> &[u8] {
    let Some(line) = line.strip_suffix(b"\n") else { return line };
    line.strip_suffix(b"\r").unwrap_or(line)
}

pub(crate) fn to_lf(content: &[u8]) -> Cow<'_, [u8]> {
    if contains(content, b"\r\n") { with_endings(content, b"\n").into() } else { content.into() }
}

pub(crate) fn to_crlf(content: &[u8]) -> Vec<u8> {
    with_endings(content, b"\r\n")
}

fn with_endings(content: &[u8], ending: &[u8]) -> Vec<u8> {
    let mut converted = Vec::with_capacity(content.len());
    for line in lines(content) {
        converted.extend_from_slice(without_ending(line));
        if line.ends_with(b"\n") {
            converted.extend_from_slice(ending);
        }
    }
    converted
}
