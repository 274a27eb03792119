//! Whole directories as tar, for the daemon and for the client's own machine.

pub(crate) mod pack;
pub(crate) mod permissions;
pub(crate) mod read_limit;
mod secrets;
mod unpack;

use std::{
    io::{BufReader, Read, Write},
    path::Path,
};

use thimble_proto::v1::{
    DownloadDirectoryRequest, DownloadDirectoryResponse, Transfer, UploadDirectoryRequest, UploadDirectoryResponse,
};

use self::unpack::Purpose;
use crate::{Files, Guard, Result, confine::Scope, error::At, limits, reply::push_listed_path};

/// What goes into an archive.
#[derive(Clone, Copy, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct PackOptions {
    /// Leaves out `.env` files and private keys, which the result then lists.
    pub skip_secrets: bool,
    /// Leaves out `.git`, and what `.gitignore` files name.
    pub skip_ignored: bool,
    /// Writes a file's further names as hard links, rather than its content again.
    pub keep_hard_links: bool,
    /// Fails on a file or directory that cannot be read, rather than listing it as skipped.
    pub must_be_whole: bool,
    /// Reads files that their owner may not read, by changing the mode for a moment. The archive has the real mode.
    pub override_modes: bool,
}

/// What went into an archive, and what could not.
#[derive(Debug)]
pub struct Packed {
    pub transfer: Transfer,
    /// The first of the skipped paths that have content: not sockets, pipes, or what was deleted meanwhile.
    pub unreadable: Vec<String>,
}

impl Files {
    /// `archive` yields the data of every message, the first included: `request.data` is not looked at.
    pub fn upload_directory(
        &self,
        guard: &dyn Guard,
        request: &UploadDirectoryRequest,
        archive: impl Read,
    ) -> Result<UploadDirectoryResponse> {
        let purpose = Purpose::Upload { skip_secrets: !request.include_secrets };
        let scope = self.scope(guard)?;
        let top = self.absolute(&request.path)?;
        let transfer = unpack::unpack(&scope, archive, &top, purpose)?;
        Ok(UploadDirectoryResponse { transfer: Some(transfer) })
    }

    /// Writes the archive to `out`, and returns the last message of the stream.
    pub fn download_directory(
        &self,
        guard: &dyn Guard,
        request: &DownloadDirectoryRequest,
        out: impl Write,
    ) -> Result<DownloadDirectoryResponse> {
        let options = PackOptions { skip_ignored: request.skip_ignored, ..PackOptions::default() };
        let scope = self.scope(guard)?;
        let top = self.absolute(&request.path)?;
        let packed = pack::pack(&scope, &top, &self.workspace, out, options)?;
        Ok(DownloadDirectoryResponse { transfer: Some(packed.transfer), ..DownloadDirectoryResponse::default() })
    }
}

/// Writes a local directory as tar.
pub fn pack(dir: &Path, out: impl Write, options: PackOptions) -> Result<Packed> {
    let dir = std::path::absolute(dir).at(dir)?;
    pack::pack(&Scope::unrestricted()?, &dir, &dir, out, options)
}

/// Unpacks an untrusted tar into a local directory, which is made if it is missing. Nothing is written outside it, and
/// links that could lead outside it are skipped.
pub fn unpack(archive: impl Read, dir: &Path) -> Result<Transfer> {
    let archive = BufReader::with_capacity(limits::CHUNK_BYTES, archive);
    let scope = Scope::unrestricted()?;
    let top = std::path::absolute(dir).at(dir)?;
    unpack::unpack(&scope, archive, &top, Purpose::Download)
}

/// Puts a session's saved files back into an empty directory. No policy or limit may keep a session from its own files.
pub fn restore(archive: impl Read, dir: &Path) -> Result<Transfer> {
    unpack::unpack(&Scope::unrestricted()?, archive, dir, Purpose::Restore)
}

/// What became of one entry.
enum Outcome {
    Directory,
    Transferred { bytes: u64 },
    Secret,
    Skipped,
}

impl Outcome {
    fn count(&self, relative: &Path, transfer: &mut Transfer) {
        match self {
            Self::Directory => {}
            Self::Transferred { bytes } => {
                transfer.files += 1;
                transfer.bytes += bytes;
            }
            Self::Secret => {
                transfer.secret_count += 1;
                push_listed_path(&mut transfer.secrets, relative);
            }
            Self::Skipped => {
                transfer.skipped_count += 1;
                push_listed_path(&mut transfer.skipped, relative);
            }
        }
    }
}
