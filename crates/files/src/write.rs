//! Write and Upload.

use std::{
    fs::Permissions,
    io::{Read, Seek, Write},
    os::unix::fs::PermissionsExt,
};

use thimble_proto::v1::{UploadRequest, UploadResponse, WriteRequest, WriteResponse};

use crate::{
    Error, Files, Guard, Operation, Result,
    confine::{Existing, FileMode, Kind, Last, Meta, Place, Scope, Staged},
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
        let place = scope.resolve(&path, Last::Follow, Operation::Write)?;
        check_target(&scope, &place, request)?;
        let first_mode = mode.or(place.meta.map(|old| old.mode)).map_or(FileMode::LessUmask(0o666), FileMode::Exactly);
        let mut staged = Staged::new(&scope, &place.dir, first_mode).at(&path)?;
        let (mut size, hash) = hash_chunks(content, &path, Error::interrupted, |chunk| staged.write(chunk).at(&path))?;

        // The content may have taken minutes to arrive, so the path is followed and checked afresh.
        let _changing = self.changing.lock();
        let mut place = scope.resolve(&path, Last::Follow, Operation::Write)?;
        check_target(&scope, &place, request)?;
        if !request.expected_sha256.is_empty() {
            let (file, meta) = place.open_file()?;
            Sha256::of_file(&file, &meta, &path)?.must_be(&request.expected_sha256, &path)?;
            place.expect_unchanged(&meta)?;
        }
        if request.append && place.meta.is_some() {
            size = append(&scope, &place, &staged, mode)?;
        } else {
            if let (None, Some(old)) = (mode, place.meta) {
                staged.file().set_permissions(Permissions::from_mode(old.mode)).at(&path)?;
            }
            place.make_parents()?;
            let existing = if request.create_only || request.append { Existing::Refuse } else { Existing::Replace };
            staged.put(&place.dir, &place.name, existing).at(&path)?;
        }
        Ok(UploadResponse { size, sha256: hash.hex(), created: place.meta.is_none() })
    }
}

pub(crate) fn valid_mode(mode: u32) -> Result<u32> {
    if mode > 0o7777 {
        return Err(Error::Invalid(format!("{mode} is not a mode; give permission bits, such as 420 for octal 644")));
    }
    Ok(mode)
}

fn check_target(scope: &Scope, place: &Place, request: &UploadRequest) -> Result<()> {
    if !request.expected_sha256.is_empty() {
        // A mismatch tells the caller the file's hash.
        scope.check(Operation::Read, &place.real, &place.shown)?;
        place.existing()?;
    }
    match place.kind() {
        Some(_) if request.create_only => Err(Error::AlreadyExists { path: show(&place.shown) }),
        None | Some(Kind::File) => Ok(()),
        Some(_) => Err(Error::NotAFile { path: show(&place.shown) }),
    }
}

/// Appends in place, which costs only the new bytes and keeps what commands append meanwhile. Returns the new size.
fn append(scope: &Scope, place: &Place, staged: &Staged, mode: Option<u32>) -> Result<u64> {
    let path = &place.shown;
    let (mut file, before) = place.dir.open_to_append(&place.name).at(path)?;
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
    // Taking back a failed append must not take another process's bytes with it.
    if outcome.is_err() && size == before.size() + written {
        file.set_len(before.size()).at(path)?;
    }
    outcome?;
    if let Some(mode) = mode {
        file.set_permissions(Permissions::from_mode(mode)).at(path)?;
    }
    Ok(size)
}
