//! Writing a directory as tar.

use std::{
    collections::HashMap,
    io::{self, BufWriter, Read, Write},
    mem::ManuallyDrop,
    path::{Path, PathBuf},
};

use tar::{Builder, EntryType, Header};
use thimble_proto::v1::Transfer;

use super::{
    Outcome, PackOptions, Packed,
    permissions::{EnteredDirectories, ReadAccess, open_overriding_mode},
    secrets::is_secret,
};
use crate::{
    Error, Operation, Result,
    confine::{Entry, FinalLink, Identity, Kind, Meta, Scope, Walk},
    limits,
    path::show,
    reply::push_listed_path,
    stream::check_transfer_limit,
};

/// `project` is the outermost directory whose `.gitignore` counts outside a repository.
pub(super) fn pack(scope: &Scope, top: &Path, project: &Path, out: impl Write, options: PackOptions) -> Result<Packed> {
    let resolved = scope.resolve(top, FinalLink::Follow, Operation::Read)?;
    let mut entered = EnteredDirectories::default();
    if options.override_modes
        && let Some(meta) = &resolved.meta
    {
        entered.enter(Path::new(""), ReadAccess::grant(&resolved.dir, &resolved.name, meta));
    }
    let dir = resolved.open_directory()?;
    let mut out = BufWriter::with_capacity(limits::CHUNK_BYTES, out);
    // Dropping a builder writes the end-of-archive marker, which would make a failed archive look whole. It owns
    // nothing, so never dropping it leaks nothing.
    let mut builder = ManuallyDrop::new(Builder::new(&mut out));
    let mut transfer = Transfer::default();
    let mut unreadable = Vec::new();
    let mut head = Vec::with_capacity(limits::CHUNK_BYTES);
    // For each file with several hard links, the path under which its content was written.
    let mut first_names = HashMap::new();
    let left_out = |relative: &Path| Error::LeftOut { path: show(top.join(relative)) };
    let mut walk = Walk::reading(scope, dir, options.skip_ignored, project);
    for entry in &mut walk {
        entered.move_to(&entry.relative);
        let outcome = match entry.kind {
            Kind::File => add_file(&mut builder, &entry, &mut head, &mut first_names, options),
            Kind::Directory | Kind::Link => add_without_content(&mut builder, &entry, &mut entered, options),
            Kind::Other => Ok(Outcome::Skipped),
        };
        let outcome = outcome.map_err(|error| convert_error(&top.join(&entry.relative), error))?;
        // A socket or a pipe has no content to lose, and neither has what was deleted meanwhile.
        let is_there = || !entry.dir.stat(&entry.name).is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        let is_unreadable = matches!(outcome, Outcome::Skipped) && entry.kind != Kind::Other && is_there();
        if is_unreadable && options.must_be_whole {
            return Err(left_out(&entry.relative));
        }
        if is_unreadable {
            push_listed_path(&mut unreadable, &entry.relative);
        }
        outcome.count(&entry.relative, &mut transfer);
        check_transfer_limit(transfer.bytes, top)?;
    }
    for directory in &walk.unreadable {
        if options.must_be_whole {
            return Err(left_out(directory));
        }
        push_listed_path(&mut unreadable, directory);
        Outcome::Skipped.count(directory, &mut transfer);
    }
    builder.finish().and_then(|()| out.flush()).map_err(|error| Error::interrupted(top, error))?;
    Ok(Packed { transfer, unreadable })
}

fn convert_error(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::Changed { path: show(path) },
        io::ErrorKind::FileTooLarge => Error::too_large(path, limits::TRANSFER_BYTES, "bytes"),
        _ => Error::interrupted(path, error),
    }
}

fn header_of(kind: EntryType, meta: &Meta, size: u64) -> Header {
    header(kind, meta.mode, meta.stamp.modified_nanos, size)
}

pub(crate) fn header(kind: EntryType, mode: u32, modified_nanos: i64, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(mode & 0o777);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime((modified_nanos / 1_000_000_000).try_into().unwrap_or_default());
    header
}

fn add_file(
    builder: &mut Builder<impl Write>,
    entry: &Entry,
    head: &mut Vec<u8>,
    first_names: &mut HashMap<Identity, PathBuf>,
    options: PackOptions,
) -> io::Result<Outcome> {
    let opened = if options.override_modes {
        open_overriding_mode(&entry.dir, &entry.name)
    } else {
        entry.dir.open_file(&entry.name)
    };
    let Ok((file, meta)) = opened else { return Ok(Outcome::Skipped) };
    if meta.size() > limits::TRANSFER_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    if meta.has_hard_links
        && let Some(first) = first_names.get(&meta.identity)
    {
        builder.append_link(&mut header_of(EntryType::Link, &meta, 0), &entry.relative, first)?;
        return Ok(Outcome::Transferred { bytes: 0 });
    }
    let mut rest = file.take(meta.size());
    head.clear();
    if rest.by_ref().take(limits::CHUNK_BYTES as u64).read_to_end(head).is_err() {
        return Ok(Outcome::Skipped);
    }
    if options.skip_secrets && is_secret(&entry.relative, head) {
        return Ok(Outcome::Secret);
    }
    let mut header = header_of(EntryType::Regular, &meta, meta.size());
    builder.append_data(&mut header, &entry.relative, head.as_slice().chain(&mut rest))?;
    // The file shrank while it was read, so the entry is shorter than its header says.
    if rest.limit() > 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if options.keep_hard_links && meta.has_hard_links {
        first_names.insert(meta.identity, entry.relative.clone());
    }
    Ok(Outcome::Transferred { bytes: meta.size() })
}

fn add_without_content(
    builder: &mut Builder<impl Write>,
    entry: &Entry,
    entered: &mut EnteredDirectories,
    options: PackOptions,
) -> io::Result<Outcome> {
    let Ok(meta) = entry.dir.stat(&entry.name) else { return Ok(Outcome::Skipped) };
    if entry.kind == Kind::Directory {
        builder.append_data(&mut header_of(EntryType::Directory, &meta, 0), &entry.relative, io::empty())?;
        if options.override_modes {
            entered.enter(&entry.relative, ReadAccess::grant(&entry.dir, &entry.name, &meta));
        }
        return Ok(Outcome::Directory);
    }
    let Ok(target) = entry.dir.read_link(&entry.name) else { return Ok(Outcome::Skipped) };
    builder.append_link(&mut header_of(EntryType::Symlink, &meta, 0), &entry.relative, target)?;
    Ok(Outcome::Transferred { bytes: 0 })
}
