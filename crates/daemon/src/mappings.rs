//! Finds the files whose times cannot be trusted to show a change.
//!
//! A write to mapped memory changes a file's times only when it first dirties a page. Databases write that way.

use std::{collections::HashSet, fs, io};

use thimble_policy::WORKSPACE;

use crate::{process::tree, sys};

/// The magic numbers of ext4, XFS, Btrfs and ZFS, which always note that first write.
const TRUSTED_FILE_SYSTEMS: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1];

pub struct Mappings {
    /// The inodes that some process has mapped as shared.
    pub inodes: HashSet<u64>,
    /// Whether every other file's times are certain to show a write.
    pub is_complete: bool,
}

pub fn find() -> Mappings {
    let file_system = rustix::fs::statfs(WORKSPACE).ok().and_then(|found| u32::try_from(found.f_type).ok());
    let is_trusted = !sys::is_gvisor() && file_system.is_some_and(|magic| TRUSTED_FILE_SYSTEMS.contains(&magic));
    let mut mappings = Mappings { inodes: HashSet::new(), is_complete: is_trusted };
    for pid in tree::all() {
        match fs::read(format!("/proc/{}/maps", pid.as_raw_pid())) {
            Ok(maps) => mappings.inodes.extend(String::from_utf8_lossy(&maps).lines().filter_map(shared_inode)),
            // A process can hide its maps.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => mappings.is_complete = false,
            Err(_) => {}
        }
    }
    mappings
}

/// One that is read-only counts too, since `mprotect` can change that.
fn shared_inode(line: &str) -> Option<u64> {
    let mut fields = line.split_whitespace();
    let is_shared = fields.nth(1)?.ends_with('s');
    fields.nth(2).filter(|_| is_shared)?.parse().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_shared_mapping_names_its_inode() {
        let inode = |rights| super::shared_inode(&format!("7f00-7f01 {rights} 00000000 fe:00 4711   /workspace/a b"));
        assert_eq!(["rw-s", "r--s", "rw-p"].map(inode), [Some(4711), Some(4711), None]);
    }
}
