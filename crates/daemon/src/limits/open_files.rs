//! The files that processes hold open for writing. gVisor does not count what a process writes to a disk or keeps in
//! shared memory, so there these show which command is filling either.

use std::{
    collections::HashMap,
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
    time::SystemTime,
};

use rustix::process::Pid;

use super::procfs::proc_file;

/// Bounds the time spent on one process. Descriptors are handed out lowest first.
const MAX_DESCRIPTORS: usize = 1024;

#[derive(Clone, Copy)]
pub struct OpenFile {
    /// The device and inode.
    pub identity: (u64, u64),
    pub size: u64,
    pub modified: SystemTime,
    pub appends: bool,
}

/// The regular files that the process can write through a descriptor, among those whose path is `wanted`.
pub fn written_by(pid: Pid, wanted: fn(&Path) -> bool) -> impl Iterator<Item = OpenFile> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid())).into_iter().flatten().flatten();
    descriptors.take(MAX_DESCRIPTORS).filter_map(move |descriptor| {
        let link = descriptor.path();
        if !wanted(&fs::read_link(&link).ok()?) {
            return None;
        }
        let info = proc_file(pid, &format!("fdinfo/{}", descriptor.file_name().display()))?;
        let flags = open_flags(&info).filter(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)?;
        let found = fs::metadata(link).ok().filter(Metadata::is_file)?;
        Some(OpenFile {
            identity: (found.dev(), found.ino()),
            size: found.len(),
            modified: found.modified().ok()?,
            appends: flags & libc::O_APPEND != 0,
        })
    })
}

fn open_flags(fdinfo: &str) -> Option<i32> {
    let octal = fdinfo.lines().find_map(|line| line.strip_prefix("flags:"))?;
    i32::from_str_radix(octal.trim(), 8).ok()
}

/// How much each command's open files have grown over a series of looks at them.
pub struct Growth {
    begun: SystemTime,
    is_first_look: bool,
    /// The largest size at which each file has been seen.
    sizes: HashMap<(u64, u64), u64>,
    pub by_tag: HashMap<u64, u64>,
}

impl Growth {
    pub fn new(begun: SystemTime) -> Self {
        Self { begun, is_first_look: true, sizes: HashMap::new(), by_tag: HashMap::new() }
    }

    /// Takes every file that is open now, with the tag of the command that holds it.
    pub fn look(&mut self, files: impl IntoIterator<Item = (u64, OpenFile)>) {
        for (tag, file) in files {
            // A loop that writes many files may show each of them once only, so all of such a file counts.
            let is_new = !self.is_first_look && !file.appends && file.modified >= self.begun;
            let known = self.sizes.entry(file.identity).or_insert(if is_new { 0 } else { file.size });
            *self.by_tag.entry(tag).or_default() += file.size.saturating_sub(*known);
            *known = file.size.max(*known);
        }
        self.is_first_look = false;
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, time::Duration};

    use super::*;

    #[test]
    fn a_command_is_charged_for_what_its_files_grew_by_and_not_for_their_size() {
        let begun = SystemTime::UNIX_EPOCH + Duration::from_secs(100);
        let file = |inode, size| OpenFile { identity: (1, inode), size, modified: begun, appends: false };
        let log = |inode, size| OpenFile { appends: true, ..file(inode, size) };
        let old = |inode, size| OpenFile { modified: SystemTime::UNIX_EPOCH, ..file(inode, size) };
        for (case, looks, expected) in [
            ("one file that grows", vec![vec![file(1, 500)], vec![file(1, 600)], vec![file(1, 900)]], 400),
            ("a large file that stays as it is", vec![vec![file(1, 500)], vec![file(1, 500)]], 0),
            ("many short-lived files", vec![vec![], vec![file(1, 30)], vec![file(2, 40)]], 70),
            ("a file that two processes hold", vec![vec![], vec![file(1, 30), file(1, 30)]], 30),
            ("a log that is opened for each line", vec![vec![], vec![log(1, 500)], vec![], vec![log(1, 501)]], 1),
            ("an old file that is opened and not written", vec![vec![], vec![old(1, 500)]], 0),
            ("a file that is rewritten", vec![vec![file(1, 500)], vec![file(1, 10)], vec![file(1, 500)]], 0),
        ] {
            let mut growth = Growth::new(begun);
            for files in looks {
                growth.look(files.into_iter().map(|file| (7, file)));
            }
            assert_eq!(growth.by_tag, HashMap::from([(7, expected)]), "{case}");
        }
    }

    #[test]
    fn only_wanted_files_that_are_open_for_writing_are_listed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("listed-by-this-test");
        let mut log = fs::File::options().create(true).append(true).open(&path).unwrap();
        log.write_all(b"12345").unwrap();
        let _reader = fs::File::open(&path).unwrap();
        let _unwanted = fs::File::create(directory.path().join("other")).unwrap();
        let listed = written_by(rustix::process::getpid(), |path| path.ends_with("listed-by-this-test"));
        assert_eq!(listed.map(|file| (file.size, file.appends)).collect::<Vec<_>>(), [(5, true)]);
    }
}
