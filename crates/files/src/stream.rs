//! Moving and hashing content in pieces, so that memory stays flat.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use aws_lc_rs::digest::{Context, SHA256};

use crate::{Error, Result, confine::Meta, error::At, limits};

/// Hands `source` to `each` in full chunks, and returns how many bytes it had. `convert_error` converts a failed read:
/// pass [`Error::from_io`] for a file, and [`Error::interrupted`] for the caller's stream.
pub(crate) fn for_each_chunk(
    mut source: impl Read,
    path: &Path,
    convert_error: impl Fn(&Path, io::Error) -> Error,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u64> {
    let mut chunk = Vec::with_capacity(limits::CHUNK_BYTES);
    let mut total = 0;
    loop {
        chunk.clear();
        let mut piece = source.by_ref().take(limits::CHUNK_BYTES as u64);
        let count = piece.read_to_end(&mut chunk).map_err(|error| convert_error(path, error))?;
        total += count as u64;
        check_transfer_limit(total, path)?;
        if !chunk.is_empty() {
            each(&chunk)?;
        }
        if chunk.len() < limits::CHUNK_BYTES {
            return Ok(total);
        }
    }
}

pub(crate) fn check_transfer_limit(bytes: u64, path: &Path) -> Result<()> {
    if bytes > limits::TRANSFER_BYTES { Err(Error::too_large(path, limits::TRANSFER_BYTES, "bytes")) } else { Ok(()) }
}

/// Like [`for_each_chunk`], and also returns the hash of what passed.
pub(crate) fn hash_chunks(
    source: impl Read,
    path: &Path,
    convert_error: impl Fn(&Path, io::Error) -> Error,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<(u64, Sha256)> {
    let mut context = Context::new(&SHA256);
    let size = for_each_chunk(source, path, convert_error, |chunk| {
        context.update(chunk);
        each(chunk)
    })?;
    Ok((size, Sha256(finish(context))))
}

/// The file's first `meta.size()` bytes, so that one which grows cannot exceed the limit.
pub(crate) fn load(file: &File, meta: &Meta, path: &Path) -> Result<Vec<u8>> {
    let size = usize::try_from(meta.size()).unwrap_or(usize::MAX);
    check_load_limit(size, path)?;
    let mut content = Vec::with_capacity(size);
    file.take(meta.size()).read_to_end(&mut content).at(path)?;
    Ok(content)
}

pub(crate) fn check_load_limit(bytes: usize, path: &Path) -> Result<()> {
    if bytes > limits::LOADED_BYTES { Err(Error::too_large(path, limits::LOADED_BYTES, "bytes")) } else { Ok(()) }
}

/// The digest as an array. `N` must be the output length of the context's algorithm.
pub(crate) fn finish<const N: usize>(context: Context) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(context.finish().as_ref());
    bytes
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sha256(pub [u8; 32]);

impl Sha256 {
    pub fn of(content: &[u8]) -> Self {
        let mut hasher = Context::new(&SHA256);
        hasher.update(content);
        Self(finish(hasher))
    }

    pub fn of_file(file: &File, meta: &Meta, path: &Path) -> Result<Self> {
        check_transfer_limit(meta.size(), path)?;
        let (_, hash) = hash_chunks(file.take(meta.size()), path, Error::from_io, |_| Ok(()))?;
        Ok(hash)
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    pub fn verify(&self, expected: &str, path: &Path) -> Result<()> {
        if expected.len() != 2 * self.0.len() || !expected.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::Invalid("expected_sha256 must be 64 hexadecimal digits, as a read returns it".into()));
        }
        let actual = self.hex();
        if actual.eq_ignore_ascii_case(expected) {
            return Ok(());
        }
        Err(Error::HashMismatch { path: crate::path::show(path), expected: expected.to_owned(), actual })
    }
}
