//! Gets the daemon into an image that does not have it.
//!
//! The pod's first container runs `hold`, with `install` as its postStart hook. The kubelet starts the sandbox only
//! after the hook, which is a second sooner than after an init container.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use thimble_proto::pod::{DATA_DIR, VOLUME_DIR};
use tokio::signal::unix::{SignalKind, signal};

/// Makes the directories that the sandbox mounts, and puts the daemon in one.
pub fn install() -> io::Result<()> {
    let data = Path::new(DATA_DIR);
    let volume = Path::new(VOLUME_DIR);
    let files = if volume.is_dir() { volume } else { data };
    let directories = [
        files.join("workspace"),
        files.join("home"),
        files.join("kept"),
        data.join("tmp"),
        data.join("state"),
        data.join("state/kept"),
        data.join("bin"),
    ];
    // If this container once failed to start, the kubelet went on to the sandbox and made its mounts as root. Those
    // are empty, as nothing could run without the daemon, and only an empty directory can be removed.
    for directory in directories.iter().rev() {
        let has_other_owner = directory.metadata().is_ok_and(|found| found.uid() != rustix::process::getuid().as_raw());
        if has_other_owner {
            let _ = fs::remove_dir(directory);
        }
    }
    for directory in directories {
        if !directory.is_dir() {
            fs::create_dir(&directory)?;
            // Without the set-group-ID bit that it inherits from the volume.
            fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;
        }
    }
    fs::copy(std::env::current_exe()?, data.join("partial"))?;
    fs::rename(data.join("partial"), data.join("bin/thimbled"))
}

/// Keeps the pod's first container running until the pod ends.
pub async fn hold() -> io::Result<()> {
    signal(SignalKind::terminate())?.recv().await;
    Ok(())
}
