//! The entries of one part.

use std::{cmp::Ordering, ffi::OsStr, os::unix::ffi::OsStrExt};

use bytes::Bytes;
use prost::Message;
use thimble_proto::{
    Result,
    internal::{Entry, EntryKind},
};

use super::{chunk, malformed};

pub(super) const MAX_ENTRIES: usize = 512;

pub(super) fn encode(entries: &[Entry]) -> Result<Bytes> {
    let encoded: Vec<u8> = entries.iter().flat_map(Message::encode_length_delimited_to_vec).collect();
    chunk::compress(&encoded)
}

/// Any sandbox of the tenant may have written the listing, so each path is checked to stay within its root.
pub(super) fn decode(listing: &[u8]) -> Result<Vec<Entry>> {
    let mut encoded = chunk::decompress(listing)?;
    let mut entries = Vec::new();
    while !encoded.is_empty() {
        let entry = Entry::decode_length_delimited(&mut encoded).ok().filter(is_valid);
        entries.push(entry.ok_or_else(|| malformed("an entry is not valid"))?);
        if entries.len() > MAX_ENTRIES {
            return Err(malformed("a listing is too long"));
        }
    }
    Ok(entries)
}

pub(super) fn is_valid(entry: &Entry) -> bool {
    let is_rest_valid = match entry.kind() {
        EntryKind::File => entry.target.is_empty() || is_plain_path(&entry.target),
        EntryKind::Directory | EntryKind::Symlink => entry.size == 0,
        EntryKind::Unspecified => false,
    };
    is_plain_path(&entry.path) && entry.mode <= 0o777 && is_rest_valid
}

/// Relative, with no `.`, `..` or empty name.
pub(super) fn is_plain_path(path: &[u8]) -> bool {
    !path.contains(&0) && names(path).all(|name| !matches!(name, b"" | b"." | b".."))
}

pub(super) fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

/// The path of its directory, which is empty for the root, and its own name.
pub(super) fn split(path: &[u8]) -> (&[u8], &OsStr) {
    match memchr::memrchr(b'/', path) {
        Some(slash) => (&path[..slash], OsStr::from_bytes(&path[slash + 1..])),
        None => (b"", OsStr::from_bytes(path)),
    }
}

pub(super) fn is_inside(path: &[u8], directory: &[u8]) -> bool {
    path.strip_prefix(directory).is_some_and(|rest| rest.starts_with(b"/"))
}

/// The order of a walk: depth first, and by name.
pub(super) fn walk_order(left: &[u8], right: &[u8]) -> Ordering {
    names(left).cmp(names(right))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_with_a_path_that_could_leave_its_root_is_refused() {
        let decodes = |path: &'static str, target: &'static str| {
            let entry =
                Entry { path: path.into(), target: target.into(), kind: EntryKind::File.into(), ..Entry::default() };
            decode(&encode(&[entry]).unwrap()).is_ok()
        };
        assert!(decodes("a/..b/c", "a/d"));
        for path in ["/a", "../a", "a/..", "a//b", "a/", "./a", "a\0"] {
            assert_eq!((decodes(path, ""), decodes("a", path)), (false, false), "{path:?}");
        }
    }

    #[test]
    fn a_directorys_entries_come_before_its_next_sibling() {
        assert_eq!(walk_order(b"a/z", b"a.b"), Ordering::Less);
    }
}
