//! What differs between two archives. Only the listings that they do not share are read.

use std::{cmp::Ordering, collections::HashSet, vec};

use bytes::Bytes;
use thimble_proto::{
    Reason, Result,
    internal::{Entry, EntryKind, Part, Root},
    v1::{ChangeKind, ChangedPaths},
};

use super::{
    Chunks, FILE_ROOTS, Fetch, chunk::ChunkId, directory_of, listing, malformed, next_chunk, summary::Summary,
};
use crate::{limits, path};

/// The paths of one side's entries, together. A few stored bytes can decompress to a great many.
const MAX_LISTED_BYTES: usize = 1 << 30;
const MAX_REMOVED_BYTES: usize = 32 << 20;

pub struct Difference {
    pub roots: Vec<RootDifference>,
    pub changes: ChangedPaths,
}

/// What turns one root of the old archive into that of the new.
pub struct RootDifference {
    pub root: Root,
    /// None of these lies inside another.
    pub removed: Vec<Bytes>,
    /// The parts to write from, each with the places of those entries in its listing, or none for all.
    pub written: Vec<(Part, Vec<u32>)>,
}

/// Compares the workspace and home.
pub fn compare(old: &[Part], new: &[Part], fetch: Fetch<'_>) -> Result<Difference> {
    let mut summary = Summary::default();
    let mut roots = Vec::new();
    for root in FILE_ROOTS {
        let old_side = Side::new(unshared(old, new, root), fetch)?;
        let new_side = Side::new(unshared(new, old, root), fetch)?;
        roots.push(compare_root(root, old_side, new_side, &mut summary)?);
    }
    Ok(Difference { roots, changes: summary.changes })
}

fn unshared<'a>(parts: &'a [Part], others: &[Part], root: Root) -> Vec<&'a Part> {
    let shared: HashSet<_> = others.iter().filter(|part| part.root() == root).map(|part| &part.listing).collect();
    parts.iter().filter(|part| part.root() == root && !shared.contains(&part.listing)).collect()
}

fn compare_root(root: Root, mut old: Side<'_>, mut new: Side<'_>, summary: &mut Summary) -> Result<RootDifference> {
    let top = directory_of(root)?;
    let mut note = |entry: &Entry, kind| {
        let slash = if entry.kind() == EntryKind::Directory { "/" } else { "" };
        summary.add(format!("{top}/{}{slash}", path::show(path::from_bytes(&entry.path))), kind);
    };
    let mut removed = Removed::default();
    let mut selected = vec![Vec::new(); new.parts.len()];
    loop {
        let order = match (&old.current, &new.current) {
            (None, None) => break,
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (Some(before), Some(after)) => listing::walk_order(&before.path, &after.path),
        };
        let (part, index) = new.position;
        let before = if order.is_le() { old.advance()? } else { None };
        let after = if order.is_ge() { new.advance()? } else { None };
        if before == after {
            continue;
        }
        if after.is_some() {
            selected[part].push(index);
        }
        match (&before, &after) {
            (Some(before), None) => {
                removed.add(&before.path)?;
                note(before, ChangeKind::Deleted);
            }
            (None, Some(after)) => note(after, ChangeKind::Created),
            (Some(before), Some(after)) if before.kind != after.kind => {
                removed.add(&before.path)?;
                note(after, ChangeKind::Modified);
            }
            // A directory's time changes with its entries, and those are listed themselves.
            (Some(before), Some(after)) if after.kind() != EntryKind::Directory || before.mode != after.mode => {
                note(after, ChangeKind::Modified);
            }
            _ => {}
        }
    }
    let parts = new.parts.into_iter().zip(selected).zip(new.entry_counts);
    let needed = parts.filter(|((_, only), _)| !only.is_empty());
    let written =
        needed.map(|((part, only), count)| (part.clone(), if only.len() == count { Vec::new() } else { only }));
    Ok(RootDifference { root, removed: removed.paths, written: written.collect() })
}

#[derive(Default)]
struct Removed {
    paths: Vec<Bytes>,
    bytes: usize,
}

impl Removed {
    fn add(&mut self, path: &[u8]) -> Result<()> {
        if self.paths.last().is_some_and(|last| listing::is_inside(path, last)) {
            return Ok(());
        }
        self.bytes += path.len() + size_of::<Bytes>();
        if self.bytes > MAX_REMOVED_BYTES {
            return Err(Reason::TooLarge.because("Too many files were deleted to list them."));
        }
        // A slice would keep its whole listing in memory.
        self.paths.push(Bytes::copy_from_slice(path));
        Ok(())
    }
}

/// The entries of some parts, one listing at a time.
struct Side<'a> {
    parts: Vec<&'a Part>,
    listings: Chunks<'a>,
    /// Of each listing that has been read.
    entry_counts: Vec<usize>,
    rest_of_listing: vec::IntoIter<Entry>,
    current: Option<Entry>,
    /// The places of the current entry's part among `parts`, and of the entry in that part.
    position: (usize, u32),
    entries_seen: usize,
    bytes_seen: usize,
}

impl<'a> Side<'a> {
    fn new<'f: 'a>(parts: Vec<&'a Part>, fetch: Fetch<'f>) -> Result<Self> {
        let mut side = Self {
            listings: fetch(parts.iter().flat_map(|part| ChunkId::all_in(&part.listing)).collect()),
            parts,
            entry_counts: Vec::new(),
            rest_of_listing: vec::IntoIter::default(),
            current: None,
            position: (0, 0),
            entries_seen: 0,
            bytes_seen: 0,
        };
        side.advance()?;
        Ok(side)
    }

    /// Moves on to the next entry, and returns the one that was current.
    fn advance(&mut self) -> Result<Option<Entry>> {
        self.position.1 += 1;
        while self.rest_of_listing.len() == 0 && self.entry_counts.len() < self.parts.len() {
            let entries = listing::decode(&next_chunk(&mut self.listings)?)?;
            self.position = (self.entry_counts.len(), 0);
            self.entry_counts.push(entries.len());
            self.rest_of_listing = entries.into_iter();
        }
        let previous = std::mem::replace(&mut self.current, self.rest_of_listing.next());
        let Some(current) = &self.current else { return Ok(previous) };
        self.entries_seen += 1;
        self.bytes_seen += prost::Message::encoded_len(current);
        if self.entries_seen > limits::TREE_ENTRIES || self.bytes_seen > MAX_LISTED_BYTES {
            return Err(Reason::TooLarge.because("Too many files changed to list them."));
        }
        if previous.as_ref().is_some_and(|previous| listing::walk_order(&previous.path, &current.path).is_ge()) {
            return Err(malformed("its entries are out of order"));
        }
        Ok(previous)
    }
}
