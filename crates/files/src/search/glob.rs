//! Glob.

use std::path::Path;

use thimble_proto::v1::{FileInfo, FileKind, GlobRequest, GlobResponse};

use super::pattern::{GlobOptions, Pattern};
use crate::{
    Files, Guard, Operation, Result,
    confine::{Entry, FinalLink, Walk},
    inspect::describe_entry,
    limits, path,
    reply::{Page, listed_paths},
};

impl Files {
    pub fn glob(&self, guard: &dyn Guard, request: &GlobRequest) -> Result<GlobResponse> {
        let top = self.absolute(&request.path)?;
        let glob_options = GlobOptions { any_depth: request.any_depth, include_hidden: request.include_hidden };
        let pattern = Pattern::new(&request.pattern, &top, glob_options)?;
        let scope = self.scope(guard)?;
        let dir = scope.resolve(&top, FinalLink::Follow, Operation::Read)?.open_directory()?;
        let base = if request.relative_paths { Path::new("") } else { &top };
        let display_path = |relative: &Path| path::join(base, relative);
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
            let info = describe_entry(&scope, &entry.dir, &entry.name, &display_path(&entry.relative));
            let Some(info) = info.filter(is_wanted) else { continue };
            if !page.push(info) {
                break;
            }
        }
        let unreadable = listed_paths(walk.unreadable.iter().map(|relative| display_path(relative)));
        Ok(GlobResponse { matches: page.items, truncated: page.truncated, unreadable })
    }
}

/// The next entry that matches. Directories in which nothing can match are not entered.
pub(super) fn next_match(walk: &mut Walk, pattern: &Pattern) -> Option<Entry> {
    loop {
        let entry = walk.next()?;
        let path_match = pattern.match_path(&entry.relative);
        if !path_match.may_match_below {
            walk.skip_directory();
        }
        if path_match.matches {
            return Some(entry);
        }
    }
}
