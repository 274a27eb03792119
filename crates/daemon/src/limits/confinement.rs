//! Binds the programs that a command starts to the policy's write rules, with Landlock.
//!
//! Landlock can only grant whole directories and single files. To protect something inside a writable directory, its
//! neighbours are granted one by one, so commands cannot add or remove names in the directories that lead to it.

use std::{
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
};
use parking_lot::Mutex;
use rustix::fs::{FileType, Mode, OFlags};
use thimble_policy::{FileRules, HOME, Operation, Verdict, WORKSPACE, WriteScope};
use thimble_proto::Result;

use crate::fault::fault;

/// No command can replace these, so a ruleset that names nothing else stays valid and can be cached.
const MOUNT_POINTS: [&str; 4] = [WORKSPACE, HOME, "/tmp", "/dev"];

static HAS_LANDLOCK: LazyLock<bool> = LazyLock::new(|| empty_ruleset().is_ok());

#[derive(Default)]
pub struct Confinement {
    /// The latest rules whose rulesets could be cached, with those rulesets.
    last: Mutex<Option<(Arc<FileRules>, Arc<Vec<OwnedFd>>)>>,
}

impl Confinement {
    /// One ruleset for each policy that limits writing, or `None` if the kernel has no Landlock.
    pub fn rulesets(&self, rules: &Arc<FileRules>) -> Result<Option<Arc<Vec<OwnedFd>>>> {
        if !*HAS_LANDLOCK {
            return Ok(None);
        }
        let mut last = self.last.lock();
        if let Some((cached_rules, rulesets)) = &*last
            && Arc::ptr_eq(cached_rules, rules)
        {
            return Ok(Some(rulesets.clone()));
        }
        let scopes = rules.write_scopes();
        let rulesets: io::Result<Vec<_>> = scopes.iter().map(|scope| ruleset(scope, rules)).collect();
        let rulesets = Arc::new(rulesets.map_err(fault)?);
        let is_fixed =
            |path: &PathBuf| path.starts_with("/dev") || MOUNT_POINTS.iter().any(|fixed| path == Path::new(fixed));
        if scopes.iter().all(|scope| scope.except.is_empty() && scope.allow.iter().all(is_fixed)) {
            *last = Some((rules.clone(), rulesets.clone()));
        }
        Ok(Some(rulesets))
    }
}

/// Requires version 3 of Landlock's ABI. Version 1 forbids all moves between directories, and version 2 cannot stop
/// truncation.
fn empty_ruleset() -> Result<RulesetCreated, landlock::RulesetError> {
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_write(ABI::V3))?
        .create()
}

/// Landlock can grant only what exists, so this creates the directories that the scope allows and that are missing.
fn create_missing_directories(scope: &WriteScope, rules: &FileRules) {
    let may_write = |path: &Path| rules.verdict(Operation::Write, path) != Verdict::Deny;
    for path in scope.allow.iter().filter(|path| path.symlink_metadata().is_err()) {
        // A rule that allows the path but nothing under it names a file.
        let is_single_file = may_write(path) && !may_write(&path.join("x"));
        let nearest_existing = path.ancestors().find(|ancestor| ancestor.exists());
        let passes_no_link =
            nearest_existing.is_some_and(|ancestor| ancestor.canonicalize().is_ok_and(|real| real == ancestor));
        if !is_single_file && passes_no_link {
            let _ = fs::create_dir_all(path);
        }
    }
}

fn ruleset(scope: &WriteScope, rules: &FileRules) -> io::Result<OwnedFd> {
    let mut ruleset = empty_ruleset().map_err(io::Error::other)?;
    create_missing_directories(scope, rules);
    let mut pending: Vec<_> = scope.allow.iter().cloned().chain(["/dev".into()]).collect();
    while let Some(path) = pending.pop() {
        if scope.except.contains(&path) {
            continue;
        }
        let Some((file, kind)) = open_without_links(&path) else { continue };
        if scope.except.iter().any(|protected| protected.starts_with(&path)) {
            if let Ok(entries) = fs::read_dir(&path) {
                pending.extend(entries.flatten().map(|entry| entry.path()));
            }
            continue;
        }
        let rights = AccessFs::from_write(ABI::V3);
        let rights = if kind == FileType::Directory { rights } else { rights & AccessFs::from_file(ABI::V3) };
        ruleset = ruleset.add_rule(PathBeneath::new(file, rights)).map_err(io::Error::other)?;
    }
    Option::from(ruleset).ok_or_else(|| io::Error::other("Landlock gave no ruleset"))
}

/// Opens a path only if no link leads there, or a command could point a granted name at anything.
fn open_without_links(path: &Path) -> Option<(OwnedFd, FileType)> {
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let found = rustix::fs::fstat(&file).ok()?;
    let kind = FileType::from_raw_mode(found.st_mode);
    // A second name of a file could be that of a protected one.
    let has_hard_links = kind != FileType::Directory && found.st_nlink > 1;
    if kind == FileType::Symlink || has_hard_links {
        return None;
    }
    let real_path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
    (real_path == path).then_some((file, kind))
}
