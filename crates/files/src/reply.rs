//! Building replies within their bounds.

use std::path::Path;

use prost::Message;
use thimble_proto::v1::{ChangeKind, FileChange};

use crate::{limits, path::show, stream::Sha256};

/// A list in a reply, limited both in its number of items and in their encoded size.
pub(crate) struct Page<T> {
    pub items: Vec<T>,
    /// Whether an item did not fit. No later item is taken either.
    pub truncated: bool,
    max_items: usize,
    bytes_left: usize,
}

impl<T: Message> Page<T> {
    /// A `max_items` of zero means as many as fit.
    pub fn new(max_items: u32, max_bytes: usize) -> Self {
        let max_items = if max_items == 0 { usize::MAX } else { max_items as usize };
        Self { items: Vec::new(), truncated: false, max_items, bytes_left: max_bytes }
    }

    /// Returns false once the page is full.
    pub fn push(&mut self, item: T) -> bool {
        let size = encoded_size(&item);
        self.truncated |= self.items.len() == self.max_items || size > self.bytes_left;
        if !self.truncated {
            self.bytes_left -= size;
            self.items.push(item);
        }
        !self.truncated
    }
}

/// The item's size on the wire, with the tag and length that precede it in a repeated field.
pub(crate) fn encoded_size(item: &impl Message) -> usize {
    item.encoded_len() + 5
}

/// Adds to a list of paths that is only for the caller's information, unless the list is full.
pub(crate) fn push_listed_path(list: &mut Vec<String>, path: &Path) {
    if list.len() < limits::LISTED_PATHS {
        let mut text = if path.as_os_str().is_empty() { ".".to_owned() } else { show(path) };
        text.truncate(text.floor_char_boundary(limits::PATH_BYTES));
        list.push(text);
    }
}

/// The first [`limits::LISTED_PATHS`] of the paths, as a reply lists them.
pub(crate) fn listed_paths(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<String> {
    let mut list = Vec::new();
    for path in paths {
        push_listed_path(&mut list, path.as_ref());
    }
    list
}

pub(crate) fn file_change(path: &Path, before: Option<Sha256>, after: Option<Sha256>) -> FileChange {
    let kind = match (before, after) {
        (None, _) => ChangeKind::Created,
        (_, None) => ChangeKind::Deleted,
        _ => ChangeKind::Modified,
    };
    let hex = |hash: Option<Sha256>| hash.map(|hash| hash.hex()).unwrap_or_default();
    FileChange { path: show(path), kind: kind.into(), sha256_before: hex(before), sha256_after: hex(after) }
}
