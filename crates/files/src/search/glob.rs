//! Glob.

use std::path::Path;

use thimble_proto::v1::{FileInfo, FileKind, GlobRequest, GlobResponse};

use super::pattern::{Dialect, Pattern};
use crate::{
    Files, Guard, Operation, Result,
    confine::{Entry, Last, Walk},
    inspect::describe_entry,
    limits, path,
    reply::{Page, noted},
};

impl Files {
    pub fn glob(&self, guard: &dyn Guard, request: &GlobRequest) -> Result<GlobResponse> {
        let top = self.absolute(&request.path)?;
        let dialect = Dialect { any_depth: request.any_depth, include_hidden: request.include_hidden };
        let pattern = Pattern::new(&request.pattern, &top, dialect)?;
        let scope = self.scope(guard)?;
        let dir = scope.resolve(&top, Last::Follow, Operation::Read)?.open_directory()?;
        let base = if request.relative_paths { Path::new("") } else { &top };
        let shown = |relative: &Path| path::join(base, relative);
        let is_wanted = |info: &FileInfo| {
            let is = |kind| info.kind() == kind || info.target_kind() == kind;
            if pattern.only_directories {
                is(FileKind::Directory)
            } else {
                request.include_directories || is(FileKind::File)
            }
        };

        let mut walk = Walk::reading(&scope, dir, request.skip_ignored, &self.workspace);
        let mut page = Page::new(request.max_matches, limits::REPLY_BYTES);
        while let Some(entry) = next_match(&mut walk, &pattern) {
            let info = describe_entry(&scope, &entry.dir, &entry.name, &shown(&entry.relative));
            if info.filter(is_wanted).is_some_and(|info| !page.push(info)) {
                break;
            }
        }
        let unreadable = noted(walk.unreadable.iter().map(|relative| shown(relative)));
        Ok(GlobResponse { matches: page.items, truncated: page.truncated, unreadable })
    }
}

pub(super) fn next_match(walk: &mut Walk, pattern: &Pattern) -> Option<Entry> {
    loop {
        let entry = walk.next()?;
        let verdict = pattern.judge(&entry.relative);
        if !verdict.may_match_below {
            walk.skip_directory();
        }
        if verdict.matches {
            return Some(entry);
        }
    }
}
