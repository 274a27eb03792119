//! Whole directories as tar, for the daemon and for the client's own machine.

mod pack;
mod secrets;
mod unpack;

use std::{
    io::{Read, Write},
    path::Path,
};

use thimble_proto::v1::{
    DownloadDirectoryRequest, DownloadDirectoryResponse, Transfer, UploadDirectoryRequest, UploadDirectoryResponse,
};

use self::unpack::UnpackOptions;
use crate::{Files, Guard, Result, confine::Scope, error::At, reply::note};

/// What to leave out of an archive.
#[derive(Clone, Copy, Debug, Default)]
pub struct PackOptions {
    /// `.env` files and private keys, which the result then lists.
    pub skip_secrets: bool,
    /// `.git`, and what `.gitignore` files name.
    pub skip_ignored: bool,
}

impl Files {
    /// `archive` yields the data of every message, the first included: `request.data` is not looked at.
    pub fn upload_directory(
        &self,
        guard: &dyn Guard,
        request: &UploadDirectoryRequest,
        archive: impl Read,
    ) -> Result<UploadDirectoryResponse> {
        // In a sandbox a link may lead anywhere, as those of a virtualenv do: it is judged whenever it is followed.
        let options = UnpackOptions { skip_secrets: !request.include_secrets, skip_outward_links: false };
        let transfer = unpack::unpack(&self.scope(guard)?, archive, &self.absolute(&request.path)?, options)?;
        Ok(UploadDirectoryResponse { transfer: Some(transfer) })
    }

    /// Writes the archive to `out`, and returns the last message of the stream.
    pub fn download_directory(
        &self,
        guard: &dyn Guard,
        request: &DownloadDirectoryRequest,
        out: impl Write,
    ) -> Result<DownloadDirectoryResponse> {
        let options = PackOptions { skip_secrets: false, skip_ignored: request.skip_ignored };
        let transfer = pack::pack(&self.scope(guard)?, &self.absolute(&request.path)?, &self.workspace, out, options)?;
        Ok(DownloadDirectoryResponse { transfer: Some(transfer), ..DownloadDirectoryResponse::default() })
    }
}

/// Writes everything in a local directory as tar, secrets included.
pub fn pack(dir: &Path, out: impl Write) -> Result<Transfer> {
    pack_with(dir, out, PackOptions::default())
}

/// Writes a local directory as tar.
pub fn pack_with(dir: &Path, out: impl Write, options: PackOptions) -> Result<Transfer> {
    let dir = std::path::absolute(dir).at(dir)?;
    pack::pack(&Scope::unrestricted()?, &dir, &dir, out, options)
}

/// Unpacks an untrusted tar into a local directory, which is made if it is missing. Nothing is written outside it, and
/// links that could lead outside it are skipped.
pub fn unpack(archive: impl Read, dir: &Path) -> Result<Transfer> {
    let options = UnpackOptions { skip_secrets: false, skip_outward_links: true };
    unpack::unpack(&Scope::unrestricted()?, archive, &std::path::absolute(dir).at(dir)?, options)
}

/// What became of one entry.
enum Outcome {
    Directory,
    Carried { bytes: u64 },
    Secret,
    Skipped,
}

impl Outcome {
    fn count(&self, relative: &Path, transfer: &mut Transfer) {
        match self {
            Self::Directory => {}
            Self::Carried { bytes } => {
                transfer.files += 1;
                transfer.bytes += bytes;
            }
            Self::Secret => {
                transfer.secret_count += 1;
                note(&mut transfer.secrets, relative);
            }
            Self::Skipped => {
                transfer.skipped_count += 1;
                note(&mut transfer.skipped, relative);
            }
        }
    }
}
