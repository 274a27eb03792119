//! Bounds what the tar parser reads, and tells a broken stream from a bad archive.

use std::{
    cell::Cell,
    io::{self, Read},
    path::Path,
};

use crate::{Error, path::show};

/// The parser holds long names and extended headers in memory whatever their size, so it is given only so many bytes.
#[derive(Default)]
pub(crate) struct ReadLimit {
    allowance: Cell<u64>,
    pub reached_eof: Cell<bool>,
    stream_failed: Cell<bool>,
}

impl ReadLimit {
    pub fn allow(&self, bytes: u64) {
        self.allowance.set(bytes);
    }

    /// Converts a failure while reading the archive: either the caller's stream broke, or the archive is not valid.
    pub fn convert_error(&self, path: &Path, error: io::Error) -> Error {
        if self.stream_failed.get() {
            return Error::interrupted(path, error);
        }
        // The parser's message may quote the archive.
        let cause = if self.reached_eof.get() {
            "it is cut short".into()
        } else {
            error.to_string().escape_debug().to_string()
        };
        Error::Invalid(format!(
            "the archive for {:?} is not valid: {cause:.300}; send a whole, uncompressed tar",
            show(path)
        ))
    }
}

pub(crate) struct LimitedReader<'a, R> {
    pub inner: R,
    pub read_limit: &'a ReadLimit,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let allowance = self.read_limit.allowance.get();
        if allowance == 0 {
            return Err(io::Error::other("a header or the padding is too long"));
        }
        let outcome = self.inner.by_ref().take(allowance).read(buffer);
        if outcome.is_err() {
            self.read_limit.stream_failed.set(true);
        }
        let count = outcome?;
        self.read_limit.allow(allowance - count as u64);
        self.read_limit.reached_eof.set(count == 0 && !buffer.is_empty());
        Ok(count)
    }
}
