//! One stream of a command's output: all of it up to a limit, and beyond that its head and its latest part.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use aws_lc_rs::digest;

const MAX_IN_MEMORY: usize = 4 << 10;

/// Keeps the first `HEAD` bytes, and after them a ring buffer of the latest `RING` bytes.
pub struct Log<const HEAD: u64 = { 4 << 20 }, const RING: u64 = { 60 << 20 }> {
    /// Holds the output until it outgrows [`MAX_IN_MEMORY`].
    memory: Vec<u8>,
    /// Holds the output from then on. It has no name, so commands cannot reach it.
    file: Option<File>,
    length: u64,
    hash: digest::Context,
    /// Why some of the output could not be stored.
    failure: Option<io::ErrorKind>,
}

impl<const HEAD: u64, const RING: u64> Default for Log<HEAD, RING> {
    fn default() -> Self {
        Self { memory: Vec::new(), file: None, length: 0, hash: digest::Context::new(&digest::SHA256), failure: None }
    }
}

impl<const HEAD: u64, const RING: u64> Log<HEAD, RING> {
    pub fn len(&self) -> u64 {
        self.length
    }

    pub fn stored_bytes(&self) -> u64 {
        self.length.min(HEAD + RING)
    }

    pub fn sha256(&self) -> String {
        hex::encode(self.hash.clone().finish())
    }

    pub fn append(&mut self, data: &[u8], directory: &Path) {
        if let Err(error) = self.store(data, directory) {
            self.failure.get_or_insert(error.kind());
        }
        self.hash.update(data);
        self.length += data.len() as u64;
    }

    fn store(&mut self, mut data: &[u8], directory: &Path) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None if self.memory.len() + data.len() <= MAX_IN_MEMORY => {
                self.memory.extend_from_slice(data);
                return Ok(());
            }
            None => {
                let file = tempfile::tempfile_in(directory)?;
                file.write_all_at(&std::mem::take(&mut self.memory), 0)?;
                self.file.insert(file)
            }
        };
        let mut offset = self.length;
        while !data.is_empty() {
            let (position, room) = Self::file_position(offset);
            let (now, later) = data.split_at(data.len().min(to_usize(room)));
            file.write_all_at(now, position)?;
            offset += now.len() as u64;
            data = later;
        }
        Ok(())
    }

    /// Where an offset is in the file, and how many bytes follow it there in one piece.
    fn file_position(offset: u64) -> (u64, u64) {
        match offset.checked_sub(HEAD) {
            None => (offset, HEAD - offset),
            Some(past) => (HEAD + past % RING, RING - past % RING),
        }
    }

    /// Reads up to `max_bytes` from `offset`, or from the next byte that is still kept. Returns the offset at which the
    /// data starts, and the data.
    pub fn read(&self, offset: u64, max_bytes: usize) -> io::Result<(u64, Vec<u8>)> {
        if let Some(failure) = self.failure {
            return Err(io::Error::new(failure, format!("the output could not be stored: {failure}")));
        }
        let oldest_in_ring = self.length.saturating_sub(RING);
        let next_kept = if offset < HEAD { offset } else { offset.max(oldest_in_ring) };
        let offset = next_kept.min(self.length);
        let (position, room) = Self::file_position(offset);
        let available = room.min(self.length - offset);
        let mut data = vec![0; max_bytes.min(to_usize(available))];
        if let Some(file) = &self.file {
            file.read_exact_at(&mut data, position)?;
        } else {
            let start = to_usize(offset);
            data = self.memory[start..start + data.len()].to_vec();
        }
        Ok((offset, data))
    }

    /// The whole output if it fits in `max_bytes`, and otherwise its head and tail around a marker. Also returns
    /// whether it was cut.
    pub fn excerpt(&self, max_bytes: usize) -> io::Result<(Vec<u8>, bool)> {
        if to_usize(self.length) <= max_bytes {
            return Ok((self.range(0, self.length)?, false));
        }
        let head_bytes = (max_bytes / 2) as u64;
        let tail_bytes = (max_bytes - max_bytes / 2) as u64;
        let marker = format!("\n[... {} bytes cut ...]\n", self.length - head_bytes - tail_bytes);
        let head = self.range(0, head_bytes)?;
        let tail = self.range(self.length - tail_bytes, self.length)?;
        Ok(([head, marker.into_bytes(), tail].concat(), true))
    }

    fn range(&self, mut from: u64, to: u64) -> io::Result<Vec<u8>> {
        let mut all = Vec::new();
        while from < to {
            let (offset, data) = self.read(from, to_usize(to - from))?;
            from = offset + data.len() as u64;
            all.extend_from_slice(&data);
        }
        Ok(all)
    }
}

fn to_usize(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn keeps_the_head_and_the_latest_part(
            writes in vec(vec(any::<u8>(), 0..5000), 0..12),
            max_bytes in 0..8000usize,
        ) {
            let mut log = Log::<5000, 7000>::default();
            for data in &writes {
                log.append(data, &std::env::temp_dir());
            }
            let all = writes.concat();
            let kept = if all.len() <= 12_000 {
                all.clone()
            } else {
                [&all[..5000], &all[all.len() - 7000..]].concat()
            };
            prop_assert_eq!(log.range(0, log.len()).unwrap(), kept);

            let (excerpt, cut) = log.excerpt(max_bytes).unwrap();
            prop_assert_eq!(cut, all.len() > max_bytes);
            let half = all.len().min(max_bytes) / 2;
            prop_assert!(excerpt.starts_with(&all[..half]) && excerpt.ends_with(&all[all.len() - half..]));
        }
    }
}
