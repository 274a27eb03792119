//! Asks the kernel about itself. gVisor lacks several things that the daemon relies on in Linux.

use std::{mem::MaybeUninit, sync::LazyLock};

/// Whether the sandbox's kernel is gVisor.
pub fn is_gvisor() -> bool {
    static IS_GVISOR: LazyLock<bool> =
        LazyLock::new(|| std::fs::read_to_string("/proc/version").is_ok_and(|version| names_gvisor(&version)));
    *IS_GVISOR
}

/// Newer releases name themselves. Older ones are known by their made-up build date.
fn names_gvisor(version: &str) -> bool {
    let release = version.split(' ').nth(2).unwrap_or_default();
    release.ends_with("-gvisor") || version.trim_end().ends_with(" #1 SMP Sun Jan 10 15:06:54 PST 2016")
}

/// How many threads the kernel runs. Under gVisor, these are the pod's.
pub fn thread_count() -> u64 {
    let mut info = MaybeUninit::<libc::sysinfo>::zeroed();
    // SAFETY: the pointer is to a local. All zeroes is a valid `sysinfo`, and so is what the kernel writes.
    let info = unsafe {
        libc::sysinfo(info.as_mut_ptr());
        info.assume_init()
    };
    info.procs.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gvisor_is_known_by_its_release_or_its_build_date() {
        for (version, expected) in [
            ("Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016\n", true),
            ("Linux version 4.19.0-gvisor #1 SMP\n", true),
            ("Linux version 4.4.0 (a@b) (gcc 5.3.1) #1 SMP Mon Apr 18 18:33:37 UTC 2016\n", false),
            ("Linux version 6.12.0 (builder@ci-gvisor) (gcc 14.2.0) #1 SMP\n", false),
            ("", false),
        ] {
            assert_eq!(names_gvisor(version), expected, "{version}");
        }
    }
}
