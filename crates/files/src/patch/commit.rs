//! Making a plan's changes, all or none. Each old file is kept under another name until the last change is made, so
//! that undoing needs no room on the disk. Paths are followed again at each step, because a large patch could not hold
//! all its directories open.

use std::{
    collections::HashSet,
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::plan::{Change, Changes, Version, patch_failed};
use crate::{
    Error, Operation, Result,
    confine::{FinalLink, IfExists, Kind, ResolvedPath, Scope, StagedFile, Stamp, TempEntry, Walk},
    error::At,
    path::{self, show},
    tree::remove_temporary,
};

pub(super) fn commit(scope: &Scope, changes: &Changes) -> Result<()> {
    let mut journal = Journal { scope, steps: Vec::new(), backups: HashSet::new() };
    // Deletions go first: a file may give way to a directory, or a directory to a file.
    let (deletions, writes): (Vec<_>, Vec<_>) = changes.iter().partition(|(_, change)| change.after.is_none());
    let outcome =
        deletions.into_iter().chain(writes).try_for_each(|(real_path, change)| journal.apply(real_path, change));
    if outcome.is_ok() {
        journal.remove_backups();
    } else {
        journal.undo();
    }
    outcome
}

/// Removes the directories below `base` that deletions left empty. Git does the same, since a patch cannot name a
/// directory.
pub(super) fn remove_emptied_directories(scope: &Scope, changes: &Changes, base: &Path) {
    for (real_path, _) in changes.iter().filter(|(_, change)| change.after.is_none()) {
        for directory in real_path.ancestors().skip(1).take_while(|parent| parent.starts_with(base) && *parent != base)
        {
            let Ok(resolved) = resolve_again(scope, directory, directory, Operation::Delete) else { break };
            if resolved.dir.remove(&resolved.name, Kind::Directory).is_err() {
                break;
            }
        }
    }
}

/// Follows a real path again, and fails if it now leads somewhere else.
fn resolve_again(scope: &Scope, real_path: &Path, display_path: &Path, access: Operation) -> Result<ResolvedPath> {
    let resolved = scope.resolve_as(real_path, display_path, FinalLink::NoFollow, access)?;
    if resolved.real_path == real_path { Ok(resolved) } else { Err(Error::Changed { path: show(display_path) }) }
}

/// The changes made so far, so that they can be undone.
struct Journal<'a> {
    scope: &'a Scope<'a>,
    steps: Vec<Step>,
    /// The real paths of the backups: the old files, under temporary names.
    backups: HashSet<PathBuf>,
}

struct Step {
    real_path: PathBuf,
    /// What the guard allowed there.
    access: Operation,
    kind: Kind,
    /// The temporary name of what was there. `None` if nothing was.
    backup_name: Option<OsString>,
}

impl Journal<'_> {
    fn apply(&mut self, real_path: &Path, change: &Change) -> Result<()> {
        let access = if change.after.is_some() { Operation::Write } else { Operation::Delete };
        let mut resolved = resolve_again(self.scope, real_path, &change.display_path, access)?;
        // The ctime is left out of the comparison: replacing one hard link of a file changes it for the others.
        let comparable = |stamp| Stamp { changed_nanos: 0, ..stamp };
        let found = resolved.meta.filter(|meta| meta.kind != Kind::Directory).map(|meta| comparable(meta.stamp));
        let expected = change.before.as_ref().map(|(_, stamp)| comparable(*stamp));
        if found != expected {
            return Err(Error::Changed { path: show(&change.display_path) });
        }
        match resolved.kind() {
            Some(Kind::Directory) if !self.is_emptied(&resolved)? => {
                return Err(patch_failed(&change.path_in_patch, "it is a directory"));
            }
            Some(kind) => self.back_up(&resolved, kind, access)?,
            None => {}
        }
        let Some(version) = &change.after else { return Ok(()) };

        let parents: Vec<_> = resolved.missing_parents().map(Path::to_owned).collect();
        for parent in parents.into_iter().rev() {
            self.steps.push(Step { real_path: parent, access, kind: Kind::Directory, backup_name: None });
        }
        resolved.make_parents()?;
        let if_exists = if change.before.is_some() { IfExists::Replace } else { IfExists::Fail };
        persist(self.scope, &resolved, version, if_exists)?;
        if change.before.is_none() {
            self.steps.push(Step { real_path: resolved.real_path, access, kind: Kind::File, backup_name: None });
        }
        Ok(())
    }

    /// Whether a directory holds no files but those that this patch has deleted, and may be deleted itself.
    fn is_emptied(&self, resolved: &ResolvedPath) -> Result<bool> {
        self.scope.check(Operation::Delete, &resolved.real_path, &resolved.display_path)?;
        let unguarded = Scope::unrestricted()?;
        let mut walk = Walk::new(&unguarded, resolved.open_directory()?, Operation::Delete);
        let emptied = walk.all(|entry| match entry.kind {
            Kind::Directory => self.scope.allows(Operation::Delete, &entry.real_path()),
            _ => self.backups.contains(&entry.real_path()),
        });
        Ok(emptied && !walk.saw_denied && walk.unreadable.is_empty())
    }

    /// Keeps what is at the path under a temporary name. A file that is to be replaced is hard-linked where possible,
    /// so that its path never goes missing. Anything else is renamed.
    fn back_up(&mut self, resolved: &ResolvedPath, kind: Kind, access: Operation) -> Result<()> {
        let backup_name = TempEntry::random_name();
        let should_link = access != Operation::Delete && kind == Kind::File;
        let is_linked = should_link && resolved.dir.hard_link(&resolved.name, &resolved.dir, &backup_name).is_ok();
        if !is_linked {
            resolved
                .dir
                .rename(&resolved.name, &resolved.dir, &backup_name, IfExists::Fail)
                .at(&resolved.display_path)?;
        }
        self.backups.insert(resolved.dir.path().join(&backup_name));
        self.steps.push(Step { real_path: resolved.real_path.clone(), access, kind, backup_name: Some(backup_name) });
        Ok(())
    }

    /// The steps, last first, that another process has not moved out of reach.
    fn steps_in_reverse(&self) -> impl Iterator<Item = (&Step, ResolvedPath)> {
        self.steps.iter().rev().filter_map(|step| {
            let resolved = resolve_again(self.scope, &step.real_path, &step.real_path, step.access).ok()?;
            Some((step, resolved))
        })
    }

    fn remove_backups(&self) {
        for (step, resolved) in self.steps_in_reverse() {
            if let Some(backup_name) = &step.backup_name {
                remove_temporary(&resolved.dir, backup_name, step.kind);
            }
        }
    }

    fn undo(&self) {
        for (step, resolved) in
            self.steps_in_reverse().filter(|(_, resolved)| resolved.missing_parents().next().is_none())
        {
            let Some(backup_name) = &step.backup_name else {
                let _ = resolved.dir.remove(&resolved.name, step.kind);
                continue;
            };
            if resolved.dir.rename(backup_name, &resolved.dir, &resolved.name, IfExists::Replace).is_ok() {
                // If both names were still links to one file, the rename did nothing and the backup is left.
                let _ = resolved.dir.remove(backup_name, Kind::File);
            }
        }
    }
}

fn persist(scope: &Scope, resolved: &ResolvedPath, version: &Version, if_exists: IfExists) -> Result<()> {
    let display_path = &resolved.display_path;
    let Some(mode) = version.mode else {
        let target = path::from_bytes(&version.content);
        path::validate(target)?;
        let link = TempEntry::link(&resolved.dir, target).at(display_path)?;
        return link.persist(&resolved.dir, &resolved.name, if_exists).at(display_path);
    };
    let mut staged = StagedFile::new(scope, &resolved.dir, mode).at(display_path)?;
    staged.write(&version.content).at(display_path)?;
    staged.persist(&resolved.dir, &resolved.name, if_exists).at(display_path)
}
