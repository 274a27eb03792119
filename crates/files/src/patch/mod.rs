//! Patches in the unified and git formats: reading them, applying them, and writing them.
//!
//! `parse` turns text into [`parse::FilePatch`]es, `plan` works out in memory what every file becomes, and `commit`
//! writes that to disk, all or nothing. `render` writes the format that `parse` reads.

mod binary;
mod commit;
mod hunks;
mod names;
mod parse;
mod plan;
pub(crate) mod render;

use std::collections::BTreeSet;

use thimble_proto::v1::{ApplyPatchRequest, ApplyPatchResponse};

pub(crate) use self::binary::BlobId;
use self::plan::Plan;
use crate::{Files, Guard, Operation, Result, confine::FinalLink, path::show};

/// The modes that git knows.
pub(crate) mod git_mode {
    pub const FILE: u32 = 0o100_644;
    pub const EXECUTABLE: u32 = 0o100_755;
    pub const LINK: u32 = 0o120_000;
}

impl Files {
    pub fn apply_patch(&self, guard: &dyn Guard, request: &ApplyPatchRequest) -> Result<ApplyPatchResponse> {
        let patches = parse::parse(&request.patch)?;
        let base = self.absolute(&request.directory)?;
        let scope = self.scope(guard)?;
        let _write_lock = self.write_lock.lock();
        let mut plan = Plan::new(&scope, &base);
        for patch in &patches {
            plan.add(patch)?;
        }
        let changes = plan.finish();
        commit::commit(&scope, &changes)?;
        if let Ok(base) = scope.resolve(&base, FinalLink::Follow, Operation::Read) {
            commit::remove_emptied_directories(&scope, &changes, &base.real_path);
        }
        Ok(ApplyPatchResponse { files: plan::report(&changes) })
    }
}

/// What a patch would do to which paths, sorted and without repeats. The paths are as the patch names them: unless
/// absolute, they are relative to the request's `directory`.
pub fn patch_targets(patch: &[u8]) -> Result<Vec<(Operation, String)>> {
    let mut targets = BTreeSet::new();
    for patch in parse::parse(patch)? {
        if let Some(old) = &patch.old_path {
            targets.insert((Operation::Read, show(old)));
            if patch.removes_old() {
                targets.insert((Operation::Delete, show(old)));
            }
        }
        if let Some(new) = &patch.new_path {
            targets.insert((Operation::Write, show(new)));
        }
    }
    Ok(targets.into_iter().collect())
}
