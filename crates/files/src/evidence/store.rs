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

pub(super) struct Store(pub Arc<Dir>);

/// How much of its limit the store uses.
pub(super) struct Space {
    limit: u64,
    used: u64,
    /// What has been offered since the last collection, which is about how much may have become garbage.
    offered: u64,
}

impl Space {
    /// The first collection finds out what an earlier run left.
    pub fn new(limit: u64) -> Self {
        Self { limit, used: 0, offered: u64::MAX }
    }

    pub fn is_due(&self) -> bool {
        self.offered > self.limit / 8
    }

    pub fn suspect_garbage(&mut self) {
        self.offered = u64::MAX;
    }
}

/// What a file takes on a typical disk.
fn footprint(size: u64) -> u64 {
    size.next_multiple_of(4096)
}

impl Store {
    /// Does nothing if there is no room, under the limit or on the disk.
    pub fn offer(&self, hash: Sha256, content: &[u8], space: &mut Space) {
        let name = hash.hex();
        let size = content.len() as u64;
        match self.0.stat(name.as_ref()) {
            Ok(stored) if stored.size() == size => return,
            // A crash cut it short.
            Ok(_) => drop(self.0.remove(name.as_ref(), Kind::File)),
            Err(_) => {}
        }
        space.offered = space.offered.saturating_add(footprint(size));
        if space.used + footprint(size) <= space.limit {
            match self.0.create_file(name.as_ref(), 0o600).and_then(|mut file| file.write_all(content)) {
                Ok(()) => space.used += footprint(size),
                Err(_) => drop(self.0.remove(name.as_ref(), Kind::File)),
            }
        }
    }

    /// `None` unless the content is there and intact.
    pub fn get(&self, hash: Sha256) -> Option<Vec<u8>> {
        let (file, meta) = self.0.open_file(hash.hex().as_ref()).ok()?;
        load(&file, &meta, self.0.path()).ok().filter(|content| Sha256::of(content) == hash)
    }

    pub fn keep_only(&self, live: &HashSet<Sha256>, space: &mut Space) -> io::Result<()> {
        let mut used = 0;
        for (name, kind) in self.0.entries()? {
            let mut hash = Sha256([0; 32]);
            let is_live = hex::decode_to_slice(name.as_encoded_bytes(), &mut hash.0).is_ok() && live.contains(&hash);
            if is_live || self.0.remove(&name, kind).is_err() {
                used += self.0.stat(&name).map_or(0, |meta| footprint(meta.size()));
            }
        }
        (space.used, space.offered) = (used, 0);
        Ok(())
    }
}
