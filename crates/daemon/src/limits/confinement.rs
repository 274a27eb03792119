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

use crate::sandbox::fault;

/// Mount points, which no command can replace.
const FIXED: [&str; 4] = [WORKSPACE, HOME, "/tmp", "/dev"];

static AVAILABLE: LazyLock<bool> = LazyLock::new(|| empty_ruleset().is_ok());

#[derive(Default)]
pub struct Confinement {
    last: Mutex<Option<(Arc<FileRules>, Arc<Vec<OwnedFd>>)>>,
}

impl Confinement {
    /// One ruleset for each policy that limits writing, or `None` if the kernel has no Landlock.
    pub fn rulesets(&self, rules: &Arc<FileRules>) -> Result<Option<Arc<Vec<OwnedFd>>>> {
        if !*AVAILABLE {
            return Ok(None);
        }
        let mut last = self.last.lock();
        if let Some((_, rulesets)) = last.as_ref().filter(|(known, _)| Arc::ptr_eq(known, rules)) {
            return Ok(Some(rulesets.clone()));
        }
        let scopes = rules.write_scopes();
        let rulesets =
            Arc::new(scopes.iter().map(|scope| ruleset(scope, rules)).collect::<io::Result<Vec<_>>>().map_err(fault)?);
        let is_fixed = |path: &PathBuf| path.starts_with("/dev") || FIXED.iter().any(|fixed| path == Path::new(fixed));
        if scopes.iter().all(|scope| scope.except.is_empty() && scope.allow.iter().all(is_fixed)) {
            *last = Some((rules.clone(), rulesets.clone()));
        }
        Ok(Some(rulesets))
    }
}

/// The first version of Landlock forbids all moves between directories, and the second cannot stop truncation.
fn empty_ruleset() -> Result<RulesetCreated, landlock::RulesetError> {
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_write(ABI::V3))?
        .create()
}

fn ruleset(scope: &WriteScope, rules: &FileRules) -> io::Result<OwnedFd> {
    let mut ruleset = empty_ruleset().map_err(io::Error::other)?;
    let may_write = |path: &Path| rules.verdict(Operation::Write, path) != Verdict::Deny;
    for path in scope.allow.iter().filter(|path| path.symlink_metadata().is_err()) {
        let is_single_file = may_write(path) && !may_write(&path.join("x"));
        let is_direct = path
            .ancestors()
            .find(|known| known.exists())
            .is_some_and(|known| known.canonicalize().is_ok_and(|real| real == known));
        if !is_single_file && is_direct {
            let _ = fs::create_dir_all(path);
        }
    }
    let mut pending: Vec<_> = scope.allow.iter().cloned().chain(["/dev".into()]).collect();
    while let Some(path) = pending.pop() {
        if scope.except.contains(&path) {
            continue;
        }
        let Some((file, kind)) = open_exactly(&path) else { continue };
        if scope.except.iter().any(|protected| protected.starts_with(&path)) {
            pending.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
            continue;
        }
        let rights = AccessFs::from_write(ABI::V3);
        let rights = if kind == FileType::Directory { rights } else { rights & AccessFs::from_file(ABI::V3) };
        ruleset = ruleset.add_rule(PathBeneath::new(file, rights)).map_err(io::Error::other)?;
    }
    Option::from(ruleset).ok_or_else(|| io::Error::other("Landlock gave no ruleset"))
}

/// Opens a path only if no link leads there, or a command could point a granted name at anything.
fn open_exactly(path: &Path) -> Option<(OwnedFd, FileType)> {
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let found = rustix::fs::fstat(&file).ok()?;
    let kind = FileType::from_raw_mode(found.st_mode);
    // A second name of a file could be that of a protected one.
    let is_alias = kind == FileType::Symlink || kind != FileType::Directory && found.st_nlink > 1;
    (!is_alias && fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()? == path).then_some((file, kind))
}
