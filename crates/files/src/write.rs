//! Write and Upload.

use std::{
    fs::Permissions,
    io::{Read, Seek, Write},
    os::unix::fs::PermissionsExt,
};

use thimble_proto::v1::{UploadRequest, UploadResponse, WriteRequest, WriteResponse};

use crate::{
    Error, Files, Guard, Operation, Result,
    confine::{FileMode, FinalLink, IfExists, Kind, Meta, ResolvedPath, Scope, StagedFile},
    error::At,
    path::show,
    stream::{Sha256, for_each_chunk, hash_chunks},
};

impl Files {
    pub fn write(&self, guard: &dyn Guard, request: &WriteRequest) -> Result<WriteResponse> {
        let upload = UploadRequest {
            path: request.path.clone(),
            append: request.append,
            mode: request.mode,
            expected_sha256: request.expected_sha256.clone(),
            create_only: request.create_only,
            ..UploadRequest::default()
        };
        let UploadResponse { size, sha256, created } = self.upload(guard, &upload, request.content.as_ref())?;
        Ok(WriteResponse { size, sha256, created })
    }

    /// `content` yields the data of every message, the first included: `request.data` is not looked at. If `content`
    /// fails, nothing changes.
    pub fn upload(&self, guard: &dyn Guard, request: &UploadRequest, content: impl Read) -> Result<UploadResponse> {
        let path = self.absolute(&request.path)?;
        let mode = request.mode.map(valid_mode).transpose()?;
        let scope = self.scope(guard)?;
        let resolved = scope.resolve(&path, FinalLink::Follow, Operation::Write)?;
        check_target(&scope, &resolved, request)?;
        let first_mode = match (mode, resolved.meta) {
            (Some(requested), _) => FileMode::Exactly(requested),
            (None, Some(old)) => FileMode::Exactly(old.mode),
            (None, None) => FileMode::LessUmask(0o666),
        };
        let mut staged = StagedFile::new(&scope, &resolved.dir, first_mode).at(&path)?;
        let (mut size, hash) = hash_chunks(content, &path, Error::interrupted, |chunk| staged.write(chunk).at(&path))?;

        // The content may have taken minutes to arrive, so the path is followed and checked afresh.
        let _write_lock = self.write_lock.lock();
        let mut resolved = scope.resolve(&path, FinalLink::Follow, Operation::Write)?;
        check_target(&scope, &resolved, request)?;
        if !request.expected_sha256.is_empty() {
            let (file, meta) = resolved.open_file()?;
            Sha256::of_file(&file, &meta, &path)?.verify(&request.expected_sha256, &path)?;
            resolved.expect_unchanged(&meta)?;
        }
        if request.append && resolved.meta.is_some() {
            size = append(&scope, &resolved, &staged, mode)?;
        } else {
            if mode.is_none()
                && let Some(old) = resolved.meta
            {
                staged.file().set_permissions(Permissions::from_mode(old.mode)).at(&path)?;
            }
            resolved.make_parents()?;
            let if_exists = if request.create_only || request.append { IfExists::Fail } else { IfExists::Replace };
            staged.persist(&resolved.dir, &resolved.name, if_exists).at(&path)?;
        }
        Ok(UploadResponse { size, sha256: hash.hex(), created: resolved.meta.is_none() })
    }
}

pub(crate) fn valid_mode(mode: u32) -> Result<u32> {
    if mode > 0o7777 {
        return Err(Error::Invalid(format!("{mode} is not a mode; give permission bits, such as 420 for octal 644")));
    }
    Ok(mode)
}

fn check_target(scope: &Scope, resolved: &ResolvedPath, request: &UploadRequest) -> Result<()> {
    if !request.expected_sha256.is_empty() {
        // The error for a mismatch gives the file's hash, so the caller must be allowed to read the file.
        scope.check(Operation::Read, &resolved.real_path, &resolved.display_path)?;
        resolved.require_exists()?;
    }
    match resolved.kind() {
        Some(_) if request.create_only => Err(Error::AlreadyExists { path: show(&resolved.display_path) }),
        None | Some(Kind::File) => Ok(()),
        Some(_) => Err(Error::NotAFile { path: show(&resolved.display_path) }),
    }
}

/// Appends in place, which costs only the new bytes and keeps what commands append meanwhile. Returns the new size.
fn append(scope: &Scope, resolved: &ResolvedPath, staged: &StagedFile, mode: Option<u32>) -> Result<u64> {
    let path = &resolved.display_path;
    let (mut file, before) = resolved.dir.open_to_append(&resolved.name).at(path)?;
    let mut addition = staged.file();
    addition.rewind().at(path)?;
    let mut written = 0;
    let outcome = for_each_chunk(addition, path, Error::from_io, |mut chunk| {
        scope.reserve(chunk.len()).at(path)?;
        while !chunk.is_empty() {
            let count = file.write(chunk).at(path)?;
            written += count as u64;
            chunk = &chunk[count..];
        }
        Ok(())
    });
    let size = Meta::of(&file).at(path)?.size();
    // A failed append is rolled back, unless another process has appended too and would lose its bytes.
    if outcome.is_err() && size == before.size() + written {
        file.set_len(before.size()).at(path)?;
    }
    outcome?;
    if let Some(mode) = mode {
        file.set_permissions(Permissions::from_mode(mode)).at(path)?;
    }
    Ok(size)
}
