//! Reads the kernel's text files about processes and cgroups.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
};

use rustix::process::Pid;

/// Every process of the container.
pub fn pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.filter_map(Pid::from_raw)
}

/// The current content of a small file that is kept open.
pub(super) fn reread(file: &File) -> Option<String> {
    let mut buffer = [0; 4096];
    let length = file.read_at(&mut buffer, 0).ok()?;
    Some(String::from_utf8_lossy(&buffer[..length]).into_owned())
}

/// The content of `/proc/PID/NAME`, unless the process has gone.
pub(super) fn proc_file(pid: Pid, name: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{}/{name}", pid.as_raw_pid())).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// The number after `name`, in a file with one name and number to a line.
pub(super) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? != name {
            return None;
        }
        words.next()?.parse().ok()
    })
}

/// Whether a signal such as SIGSTOP has stopped the process.
pub fn is_stopped(pid: Pid) -> bool {
    proc_file(pid, "status").is_some_and(|status| status.contains("\nState:\tT"))
}
