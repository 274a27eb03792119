//! Reads the kernel's text files about processes and cgroups.

use rustix::process::Pid;

/// The content of `/proc/PID/NAME`, unless the process has gone.
pub(super) fn proc_file(pid: Pid, name: &str) -> Option<String> {
    let bytes = std::fs::read(format!("/proc/{}/{name}", pid.as_raw_pid())).ok()?;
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
