//! Walks directories, and sends them as parts along with the chunks that are not stored yet.

use std::{
    collections::{HashMap, HashSet},
    io::{self, Read},
    mem,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use fastcdc::v2020::StreamCDC;
use thimble_proto::{
    Result,
    internal::{Entry, EntryKind, Part, Root, transfer_reply::Found},
};

use super::{
    cache::{Cache, Fingerprinter},
    chunk::{self, ChunkId, Digest, PIECE_BYTES},
    jobs::{Jobs, Spawn},
    listing,
    reading::{self, NewPiece, Run, Seen, StoredPieces},
};
use crate::{
    Error, Operation,
    archive::permissions::{EnteredDirectories, ReadAccess},
    confine::{self, FinalLink, Identity, Kind, Meta, Scope, Walk},
    path::{self, show},
    reply::push_listed_path,
    stream::check_transfer_limit,
};

/// A larger file is a part of its own.
const MAX_SMALL_FILE: u64 = 256 << 10;
/// The sizes of a large file's pieces. An append stores the last piece again, so none is very large.
const MIN_PIECE: usize = 128 << 10;
const AVERAGE_PIECE: usize = 256 << 10;
const MAX_PIECE: usize = 512 << 10;
/// The weights of a run of small entries. Longer runs compress better, and an edit stores its whole run again.
const MIN_RUN: u64 = 128 << 10;
const MAX_RUN: u64 = 768 << 10;
/// Past the minimum, a run ends after about this much more.
const RUN_SPREAD: u64 = 384 << 10;
/// What an entry weighs beyond its path and content. This keeps a run within [`listing::MAX_ENTRIES`].
const ENTRY_WEIGHT: u64 = MAX_RUN / listing::MAX_ENTRIES as u64;
const MESSAGE_BYTES: usize = 256 << 10;
/// The gateway gives up on a daemon that is silent, and rereading stored files sends nothing.
const MAX_SILENCE: Duration = Duration::from_secs(10);

pub struct ScanOptions {
    /// The chunks that need not be sent.
    pub stored: HashSet<ChunkId>,
    /// Fails on what cannot be read, rather than leaving it out.
    pub must_be_whole: bool,
    /// Reads every file, whatever its times say.
    pub reread: bool,
    /// The inodes that a process has mapped for writing. Such writes need not change a file's times.
    pub mapped_inodes: HashSet<u64>,
    pub spawn: Spawn,
}

pub struct Scan {
    pub cache: Cache,
    /// The first of the paths that could not be read.
    pub left_out: Vec<String>,
    /// When any file last changed.
    pub last_change: SystemTime,
}

/// What the walk has made of some entries, in their order.
enum Output {
    Unchanged(Digest, Part),
    Run(Option<Digest>, Run),
    /// Of the large file that comes next.
    Piece(NewPiece),
    LargeFile(Option<Digest>, Entry),
}

pub struct Scanner<'a> {
    options: ScanOptions,
    started_at: SystemTime,
    stored_parts: HashMap<Digest, Part>,
    stored_pieces: StoredPieces,
    root: Root,
    top: PathBuf,
    /// The small entries since the last part, and their weight.
    run: Vec<Seen>,
    run_weight: u64,
    jobs: Jobs<Output>,
    /// The pieces so far of the part whose output is being taken.
    pieces: Vec<u8>,
    outbox: Outbox<'a>,
    scan: Scan,
}

impl<'a> Scanner<'a> {
    /// `started_at` is from before `mapped_inodes` was gathered.
    pub fn new(
        cache: &Cache,
        options: ScanOptions,
        started_at: SystemTime,
        send: &'a mut dyn FnMut(Found) -> Result<()>,
    ) -> Self {
        Self {
            started_at,
            stored_parts: if options.reread { HashMap::new() } else { cache.stored_parts(&options.stored) },
            stored_pieces: cache.stored_pieces(&options.stored).into(),
            root: Root::Unspecified,
            top: PathBuf::new(),
            run: Vec::new(),
            run_weight: 0,
            jobs: Jobs::new(options.spawn),
            pieces: Vec::new(),
            outbox: Outbox { send, found: Found::default(), bytes: 0, sent_at: Instant::now() },
            scan: Scan { cache: Cache::default(), left_out: Vec::new(), last_change: SystemTime::UNIX_EPOCH },
            options,
        }
    }

    pub fn scan_root(&mut self, root: Root, top: &Path) -> Result<()> {
        self.root = root;
        top.clone_into(&mut self.top);
        let scope = Scope::unrestricted()?;
        let resolved = scope.resolve(top, FinalLink::Follow, Operation::Read)?;
        let mut entered = EnteredDirectories::default();
        if let Some(meta) = &resolved.meta {
            entered.enter(Path::new(""), ReadAccess::grant(&resolved.dir, &resolved.name, meta));
        }
        // For each file with several hard links, the first of its paths.
        let mut first_paths = HashMap::new();
        let mut bytes = 0;
        let mut walk = Walk::new(&scope, resolved.open_directory()?, Operation::Read);
        for found in &mut walk {
            entered.move_to(&found.relative);
            let meta = match found.dir.stat(&found.name) {
                Ok(meta) => meta,
                Err(error) => {
                    self.leave_out_unless_gone(&found.relative, &error)?;
                    continue;
                }
            };
            let Some(entry) = entry_of(&found, &meta, &mut first_paths) else { continue };
            if entry.target.is_empty() {
                bytes += entry.size;
                check_transfer_limit(bytes, top)?;
            }
            let around = entered.clone();
            if meta.kind == Kind::Directory {
                entered.enter(&found.relative, ReadAccess::grant(&found.dir, &found.name, &meta));
            }
            self.add(Seen { entry, meta, dir: found.dir, _entered: around })?;
        }
        self.end_run()?;
        while let Some(output) = self.jobs.take()? {
            self.send(output)?;
        }
        walk.unreadable.iter().try_for_each(|directory| self.leave_out(directory))
    }

    pub fn finish(mut self) -> Result<Scan> {
        self.outbox.flush()?;
        Ok(self.scan)
    }

    fn add(&mut self, seen: Seen) -> Result<()> {
        self.scan.last_change = self.scan.last_change.max(seen.meta.stamp.changed_at());
        if seen.entry.size > MAX_SMALL_FILE {
            self.end_run()?;
            return self.add_large_file(&seen);
        }
        let weight = ENTRY_WEIGHT + seen.entry.size + seen.entry.path.len() as u64;
        self.run_weight += weight;
        let ends_run = self.run_weight >= MAX_RUN || self.run_weight >= MIN_RUN && is_boundary(&seen.entry, weight);
        self.run.push(seen);
        if ends_run { self.end_run() } else { Ok(()) }
    }

    fn end_run(&mut self) -> Result<()> {
        let run = mem::take(&mut self.run);
        self.run_weight = 0;
        if run.is_empty() {
            return Ok(());
        }
        let fingerprint = self.reliable_fingerprint(&run);
        if !self.add_if_unchanged(fingerprint) {
            let stored = self.stored_pieces.clone();
            self.jobs.start(move || Ok(Output::Run(fingerprint, reading::read_run(run, &stored)?)));
        }
        self.send_excess()
    }

    fn add_large_file(&mut self, seen: &Seen) -> Result<()> {
        let fingerprint = self.reliable_fingerprint(std::slice::from_ref(seen));
        if self.add_if_unchanged(fingerprint) {
            return self.send_excess();
        }
        let relative = path::from_bytes(&seen.entry.path);
        let (file, meta) = match seen.open() {
            Ok(opened) => opened,
            Err(error) => return self.leave_out_unless_gone(relative, &error),
        };
        check_transfer_limit(meta.size(), &self.top)?;
        let mut size = 0;
        for cut in StreamCDC::new(file.take(meta.size()), MIN_PIECE, AVERAGE_PIECE, MAX_PIECE) {
            let content = cut.map_err(|error| Error::from_io(&self.top.join(relative), error.into()))?.data;
            size += content.len() as u64;
            let stored = self.stored_pieces.clone();
            self.jobs.start(move || reading::make_piece(&content, chunk::digest(&content), &stored).map(Output::Piece));
            self.send_excess()?;
        }
        let entry =
            Entry { size, mode: meta.mode & 0o777, modified_nanos: meta.stamp.modified_nanos, ..seen.entry.clone() };
        self.jobs.add_result(Output::LargeFile(fingerprint.filter(|_| meta.stamp == seen.meta.stamp), entry));
        self.send_excess()
    }

    /// `None` if a write could leave the fingerprint as it is.
    fn reliable_fingerprint(&self, entries: &[Seen]) -> Option<Digest> {
        let mut fingerprinter = Fingerprinter::new(self.root);
        for seen in entries {
            if self.options.mapped_inodes.contains(&seen.meta.identity.inode) {
                return None;
            }
            fingerprinter.add(&seen.entry, Some(seen.meta.stamp));
        }
        let fingerprint = fingerprinter.finish();
        fingerprint.is_reliable(self.started_at).then_some(fingerprint.hash)
    }

    fn add_if_unchanged(&mut self, fingerprint: Option<Digest>) -> bool {
        let Some((fingerprint, part)) = fingerprint.and_then(|hash| self.stored_parts.remove_entry(&hash)) else {
            return false;
        };
        self.jobs.add_result(Output::Unchanged(fingerprint, part));
        true
    }

    fn send_excess(&mut self) -> Result<()> {
        while let Some(output) = self.jobs.take_excess()? {
            self.send(output)?;
        }
        Ok(())
    }

    fn send(&mut self, output: Output) -> Result<()> {
        match output {
            Output::Unchanged(fingerprint, part) => self.send_part(Some(fingerprint), part),
            Output::Piece(piece) => self.send_piece(piece),
            Output::Run(fingerprint, run) => {
                run.unreadable.iter().try_for_each(|relative| self.leave_out(path::from_bytes(relative)))?;
                if let Some(piece) = run.content {
                    self.send_piece(piece)?;
                }
                self.send_listing(fingerprint.filter(|_| run.is_as_seen), run.listing)
            }
            Output::LargeFile(fingerprint, entry) => {
                let digest = Bytes::copy_from_slice(&chunk::digest(&self.pieces));
                self.send_listing(fingerprint, listing::encode(&[Entry { digest, ..entry }])?)
            }
        }
    }

    fn send_piece(&mut self, NewPiece { piece, chunk }: NewPiece) -> Result<()> {
        piece.append_to(&mut self.pieces);
        let unsent = chunk.filter(|_| self.options.stored.insert(piece.id));
        let bytes = unsent.as_ref().map_or(0, Bytes::len);
        self.outbox.found.contents.extend(unsent);
        self.outbox.note_added(bytes)
    }

    fn send_listing(&mut self, fingerprint: Option<Digest>, listing: Bytes) -> Result<()> {
        let id = ChunkId::of(&listing);
        if self.options.stored.insert(id) {
            let bytes = listing.len();
            self.outbox.found.listings.push(listing);
            self.outbox.note_added(bytes)?;
        }
        let pieces = mem::take(&mut self.pieces).into();
        self.send_part(fingerprint, Part { root: self.root.into(), listing: Bytes::copy_from_slice(&id.0), pieces })
    }

    fn send_part(&mut self, fingerprint: Option<Digest>, part: Part) -> Result<()> {
        const PIECES_OF_MESSAGE: usize = MESSAGE_BYTES / PIECE_BYTES * PIECE_BYTES;
        let mut rest = part.clone();
        while rest.pieces.len() > PIECES_OF_MESSAGE {
            let first_pieces = Part { pieces: rest.pieces.split_to(PIECES_OF_MESSAGE), ..Part::default() };
            self.outbox.add_part(first_pieces)?;
        }
        self.scan.cache.0.push((fingerprint, part));
        self.outbox.add_part(rest)
    }

    /// What was deleted meanwhile has no content to lose.
    fn leave_out_unless_gone(&mut self, relative: &Path, error: &io::Error) -> Result<()> {
        if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { self.leave_out(relative) }
    }

    fn leave_out(&mut self, relative: &Path) -> Result<()> {
        let path = self.top.join(relative);
        if self.options.must_be_whole {
            return Err(Error::LeftOut { path: show(path) }.into());
        }
        push_listed_path(&mut self.scan.left_out, &path);
        Ok(())
    }
}

/// `None` for a socket or a pipe, which has no content to lose.
fn entry_of(found: &confine::Entry, meta: &Meta, first_paths: &mut HashMap<Identity, Bytes>) -> Option<Entry> {
    let kind = match meta.kind {
        Kind::File => EntryKind::File,
        Kind::Directory => EntryKind::Directory,
        Kind::Link => EntryKind::Symlink,
        Kind::Other => return None,
    };
    let mut entry = Entry {
        path: Bytes::copy_from_slice(path::as_bytes(&found.relative)),
        kind: kind.into(),
        mode: meta.mode & 0o777,
        modified_nanos: meta.stamp.modified_nanos,
        size: if kind == EntryKind::File { meta.size() } else { 0 },
        ..Entry::default()
    };
    // Each name has the content too, since the first may be deleted before it is read.
    if kind == EntryKind::File && meta.has_hard_links {
        let first_path = first_paths.entry(meta.identity).or_insert_with(|| entry.path.clone());
        if *first_path != entry.path {
            entry.target = first_path.clone();
        }
    }
    Some(entry)
}

/// Whether a run may end after this entry. It goes by the entry's last two names, so that a directory is cut in the
/// same places after it has moved, and heavier entries are likelier to end one.
fn is_boundary(entry: &Entry, weight: u64) -> bool {
    let last_names = memchr::memrchr_iter(b'/', &entry.path).nth(1).map_or(0, |slash| slash + 1);
    let draw = u64::from_le_bytes(chunk::digest(&entry.path[last_names..]).first_chunk().copied().unwrap_or_default());
    draw % RUN_SPREAD < weight
}

/// Gathers what was found into messages.
struct Outbox<'a> {
    send: &'a mut dyn FnMut(Found) -> Result<()>,
    found: Found,
    bytes: usize,
    sent_at: Instant,
}

impl Outbox<'_> {
    fn add_part(&mut self, part: Part) -> Result<()> {
        let bytes = part.listing.len() + part.pieces.len();
        self.found.parts.push(part);
        self.note_added(bytes)
    }

    fn note_added(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.bytes >= MESSAGE_BYTES || self.sent_at.elapsed() > MAX_SILENCE { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        (self.send)(mem::take(&mut self.found))?;
        self.bytes = 0;
        self.sent_at = Instant::now();
        Ok(())
    }
}
