//! Copies of text files, named by their hashes.

use std::{
    collections::HashSet,
    io::{self, Write},
    sync::Arc,
};

use crate::{
    confine::{Dir, Kind},
    stream::{Sha256, load},
};

pub(super) struct Store {
    pub dir: Arc<Dir>,
}

/// How much of its limit the store uses.
pub(super) struct StoreUsage {
    limit: u64,
    used: u64,
    /// The size of all new content since the last garbage collection, whether or not it found room. About as much old
    /// content may have become garbage.
    new_bytes: u64,
}

impl StoreUsage {
    /// A garbage collection is due at once, to count what an earlier run of the daemon left in the store.
    pub fn new(limit: u64) -> Self {
        Self { limit, used: 0, new_bytes: u64::MAX }
    }

    pub fn is_collection_due(&self) -> bool {
        self.new_bytes > self.limit / 8
    }

    pub fn request_collection(&mut self) {
        self.new_bytes = u64::MAX;
    }
}

/// What a file takes on a typical disk.
fn footprint(size: u64) -> u64 {
    size.next_multiple_of(4096)
}

impl Store {
    /// Stores a copy of the content. Does nothing if there is no room, under the limit or on the disk.
    pub fn try_insert(&self, hash: Sha256, content: &[u8], usage: &mut StoreUsage) {
        let name = hash.hex();
        let size = content.len() as u64;
        match self.dir.stat(name.as_ref()) {
            Ok(stored) if stored.size() == size => return,
            // A crash cut it short.
            Ok(_) => drop(self.dir.remove(name.as_ref(), Kind::File)),
            Err(_) => {}
        }
        usage.new_bytes = usage.new_bytes.saturating_add(footprint(size));
        if usage.used + footprint(size) <= usage.limit {
            match self.dir.create_file(name.as_ref(), 0o600).and_then(|mut file| file.write_all(content)) {
                Ok(()) => usage.used += footprint(size),
                Err(_) => drop(self.dir.remove(name.as_ref(), Kind::File)),
            }
        }
    }

    /// `None` unless the content is there and intact.
    pub fn get(&self, hash: Sha256) -> Option<Vec<u8>> {
        let (file, meta) = self.dir.open_file(hash.hex().as_ref()).ok()?;
        load(&file, &meta, self.dir.path()).ok().filter(|content| Sha256::of(content) == hash)
    }

    pub fn keep_only(&self, live: &HashSet<Sha256>, usage: &mut StoreUsage) -> io::Result<()> {
        let mut used = 0;
        for (name, kind) in self.dir.entries()? {
            let mut hash = Sha256([0; 32]);
            let is_live = hex::decode_to_slice(name.as_encoded_bytes(), &mut hash.0).is_ok() && live.contains(&hash);
            if is_live || self.dir.remove(&name, kind).is_err() {
                used += self.dir.stat(&name).map_or(0, |meta| footprint(meta.size()));
            }
        }
        usage.used = used;
        usage.new_bytes = 0;
        Ok(())
    }
}
