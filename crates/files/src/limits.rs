//! Every bound of the file API. `docs/files.md` says what happens at each.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: u64 = 1 << 30;

/// The size of the pieces in which streams are read and written.
pub const CHUNK_BYTES: usize = 256 * KIB;
/// The content or entries of one reply. With [`LISTED_PATHS`] it stays under gRPC's default of 4 MiB.
pub const REPLY_BYTES: usize = 3 * MIB;
/// How many paths a reply names as unreadable, skipped or secret.
pub const LISTED_PATHS: usize = 100;

/// The length of a path in a request, patch or archive.
pub const PATH_BYTES: usize = 4 * KIB;
/// How many links one path may pass through.
pub const LINKS: usize = 40;
/// How far below the root a directory may lie. Each level holds a descriptor.
pub const DEPTH: usize = 256;
/// The entries of one directory.
pub const DIRECTORY_ENTRIES: usize = 1_000_000;
/// The entries of one walk or archive.
pub const TREE_ENTRIES: usize = 5_000_000;
/// A walk gives up after this many directories that it cannot list.
pub const UNREADABLE_DIRECTORIES: usize = 1000;
/// The content that one call writes, hashes or scans.
pub const TRANSFER_BYTES: u64 = 256 * GIB;

/// A file that is edited or patched, or whose lines and hash a read reports; and a line that grep holds.
pub const LOADED_BYTES: usize = 64 * MIB;
/// The old and new content of all files of one patch.
pub const PATCH_BYTES: usize = 256 * MIB;
/// The files of one patch.
pub const PATCH_FILES: usize = 10_000;

/// The length of a grep pattern.
pub const PATTERN_BYTES: usize = 64 * KIB;
/// The compiled form of a grep pattern, and the cache of each thread that runs it.
pub const REGEX_BYTES: usize = 16 * MIB;
/// How many patterns the braces of a glob may stand for.
pub const GLOB_ALTERNATIVES: usize = 1024;
/// The part of a line that grep returns.
pub const GREP_LINE_BYTES: usize = 2 * KIB;
/// The lines of context on each side of a match.
pub const GREP_CONTEXT_LINES: usize = 100;
/// The threads of one grep, however many cores there are.
pub const GREP_THREADS: usize = 8;
/// A larger `.gitignore` is not read.
pub const GITIGNORE_BYTES: usize = MIB;

/// The long names and extended headers of one tar entry, and the padding that ends an archive.
pub const TAR_HEADER_BYTES: u64 = 4 * MIB as u64;

/// The marks of one sandbox.
pub const MARKS: usize = 64;
/// The length of a mark's name.
pub const MARK_NAME_BYTES: usize = 256;
/// The files that evidence covers.
pub const TRACKED_FILES: usize = 500_000;
/// The paths of those files, together.
pub const TRACKED_PATH_BYTES: usize = 64 * MIB;
/// A larger file is not hashed for evidence, and is reported as unreadable when it changes.
pub const TRACKED_FILE_BYTES: u64 = 4 * GIB;
/// A larger file is diffed as binary.
pub const TEXT_BYTES: usize = 16 * MIB;
/// The copies of text files that evidence keeps. Files that find no room are diffed as binary.
pub const STORE_BYTES: u64 = GIB;
/// The list of changed files in the evidence of one command.
pub const CHANGE_LIST_BYTES: usize = MIB;
