//! Bounds what the tar parser reads, and tells a broken stream from a bad archive.

use std::{
    cell::Cell,
    io::{self, Read},
    path::Path,
};

use crate::{Error, path::show};

/// The parser holds long names and extended headers in memory whatever their size, so it is given only so many bytes.
#[derive(Default)]
pub(super) struct Meter {
    allowance: Cell<u64>,
    pub ended: Cell<bool>,
    broke: Cell<bool>,
}

impl Meter {
    pub fn allow(&self, bytes: u64) {
        self.allowance.set(bytes);
    }

    pub fn blame(&self, path: &Path, error: io::Error) -> Error {
        if self.broke.get() {
            return Error::interrupted(path, error);
        }
        // The parser's message may quote the archive.
        let cause =
            if self.ended.get() { "it is cut short".into() } else { error.to_string().escape_debug().to_string() };
        Error::Invalid(format!(
            "the archive for {:?} is not valid: {cause:.300}; send a whole, uncompressed tar",
            show(path)
        ))
    }
}

pub(super) struct Metered<'a, R> {
    pub inner: R,
    pub meter: &'a Meter,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let allowance = self.meter.allowance.get();
        if allowance == 0 {
            return Err(io::Error::other("a header or the padding is too long"));
        }
        let count = self.inner.by_ref().take(allowance).read(buffer).inspect_err(|_| self.meter.broke.set(true))?;
        self.meter.allow(allowance - count as u64);
        self.meter.ended.set(count == 0 && !buffer.is_empty());
        Ok(count)
    }
}
