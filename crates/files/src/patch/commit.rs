//! Making a plan's changes, all or none. Each old file is kept under another name until the last change is made, so
//! that undoing needs no room on the disk. Paths are followed again at each step, because a large patch could not hold
//! all its directories open.

use std::{
    collections::HashSet,
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::plan::{Change, Changes, Version, failed};
use crate::{
    Error, Operation, Result,
    confine::{Existing, Kind, Last, Place, Scope, Staged, Stamp, Temporary, Walk},
    error::At,
    path::{self, show},
    tree::discard,
};

pub(super) fn commit(scope: &Scope, changes: &Changes) -> Result<()> {
    let mut journal = Journal { scope, steps: Vec::new(), kept: HashSet::new() };
    // Deletions go first: a file may give way to a directory, or a directory to a file.
    let (deletions, writes): (Vec<_>, Vec<_>) = changes.iter().partition(|(_, change)| change.after.is_none());
    let outcome = deletions.into_iter().chain(writes).try_for_each(|(real, change)| journal.make(real, change));
    if outcome.is_ok() {
        journal.drop_old_files();
    } else {
        journal.undo();
    }
    outcome
}

/// As git does, since a patch cannot speak of directories.
pub(super) fn remove_emptied_directories(scope: &Scope, changes: &Changes, base: &Path) {
    for (real, _) in changes.iter().filter(|(_, change)| change.after.is_none()) {
        for directory in real.ancestors().skip(1).take_while(|parent| parent.starts_with(base) && *parent != base) {
            let place = revisit(scope, directory, directory, Operation::Delete);
            if !place.is_ok_and(|place| place.dir.remove(&place.name, Kind::Directory).is_ok()) {
                break;
            }
        }
    }
}

fn revisit(scope: &Scope, real: &Path, shown: &Path, access: Operation) -> Result<Place> {
    let place = scope.resolve_as(real, shown, Last::Keep, access)?;
    if place.real == real { Ok(place) } else { Err(Error::Changed { path: show(shown) }) }
}

struct Journal<'a> {
    scope: &'a Scope<'a>,
    steps: Vec<Step>,
    /// The real paths of the old files under their other names.
    kept: HashSet<PathBuf>,
}

struct Step {
    real: PathBuf,
    /// What the guard allowed there.
    access: Operation,
    kind: Kind,
    /// The other name of what was there. `None` if nothing was.
    old_name: Option<OsString>,
}

impl Journal<'_> {
    fn make(&mut self, real: &Path, change: &Change) -> Result<()> {
        let access = if change.after.is_some() { Operation::Write } else { Operation::Delete };
        let mut place = revisit(self.scope, real, &change.shown, access)?;
        // Replacing one hard link of a file changes the inode's time for its other names.
        let comparable = |stamp| Stamp { changed_nanos: 0, ..stamp };
        let found = place.meta.filter(|meta| meta.kind != Kind::Directory).map(|meta| comparable(meta.stamp));
        if found != change.before.as_ref().map(|(_, stamp)| comparable(*stamp)) {
            return Err(Error::Changed { path: show(&change.shown) });
        }
        match place.kind() {
            Some(Kind::Directory) if !self.is_emptied(&place)? => {
                return Err(failed(&change.named, "it is a directory"));
            }
            Some(kind) => self.keep_old(&place, kind, access)?,
            None => {}
        }
        let Some(version) = &change.after else { return Ok(()) };

        let parents: Vec<_> = place.missing_parents().map(Path::to_owned).collect();
        self.steps.extend(parents.into_iter().rev().map(|real| Step {
            real,
            access,
            kind: Kind::Directory,
            old_name: None,
        }));
        place.make_parents()?;
        let existing = if change.before.is_some() { Existing::Replace } else { Existing::Refuse };
        put(self.scope, &place, version, existing)?;
        if change.before.is_none() {
            self.steps.push(Step { real: place.real, access, kind: Kind::File, old_name: None });
        }
        Ok(())
    }

    /// Whether a directory holds no files but those that this patch has deleted, and may be deleted itself.
    fn is_emptied(&self, place: &Place) -> Result<bool> {
        self.scope.check(Operation::Delete, &place.real, &place.shown)?;
        let unguarded = Scope::unrestricted()?;
        let mut walk = Walk::new(&unguarded, place.open_directory()?, Operation::Delete);
        let emptied = walk.all(|entry| match entry.kind {
            Kind::Directory => self.scope.allows(Operation::Delete, &entry.real()),
            _ => self.kept.contains(&entry.real()),
        });
        Ok(emptied && !walk.met_denied && walk.unreadable.is_empty())
    }

    /// A file that is to be replaced gets a second name where it can, so that its own is never missing.
    fn keep_old(&mut self, place: &Place, kind: Kind, access: Operation) -> Result<()> {
        let old_name = Temporary::fresh_name();
        if access == Operation::Delete
            || kind != Kind::File
            || place.dir.hard_link(&place.name, &place.dir, &old_name).is_err()
        {
            place.dir.rename(&place.name, &place.dir, &old_name, Existing::Refuse).at(&place.shown)?;
        }
        self.kept.insert(place.dir.path().join(&old_name));
        self.steps.push(Step { real: place.real.clone(), access, kind, old_name: Some(old_name) });
        Ok(())
    }

    /// The steps, last first, that another process has not moved out of reach.
    fn retrace(&self) -> impl Iterator<Item = (&Step, Place)> {
        let revisit = |step: &Step| revisit(self.scope, &step.real, &step.real, step.access).ok();
        self.steps.iter().rev().filter_map(move |step| Some((step, revisit(step)?)))
    }

    fn drop_old_files(&self) {
        for (step, place) in self.retrace() {
            if let Some(old_name) = &step.old_name {
                discard(&place.dir, old_name, step.kind);
            }
        }
    }

    fn undo(&self) {
        for (step, place) in self.retrace().filter(|(_, place)| place.missing_parents().next().is_none()) {
            let _ = match &step.old_name {
                None => place.dir.remove(&place.name, step.kind),
                // Renaming does nothing if both names are still the same file.
                Some(old_name) => (place.dir.rename(old_name, &place.dir, &place.name, Existing::Replace))
                    .and_then(|()| place.dir.remove(old_name, Kind::File)),
            };
        }
    }
}

fn put(scope: &Scope, place: &Place, version: &Version, existing: Existing) -> Result<()> {
    let shown = &place.shown;
    let Some(mode) = version.mode else {
        let target = path::from_bytes(&version.content);
        path::validate(target)?;
        return Temporary::link(&place.dir, target)
            .and_then(|link| link.put(&place.dir, &place.name, existing))
            .at(shown);
    };
    let mut staged = Staged::new(scope, &place.dir, mode).at(shown)?;
    staged.write(&version.content).at(shown)?;
    staged.put(&place.dir, &place.name, existing).at(shown)
}
