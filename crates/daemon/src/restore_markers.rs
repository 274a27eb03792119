//! Empty directories that record how far the session's files have been restored, so that a restarted daemon knows.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use thimble_proto::pod::{KEPT_DIR, STATE_DIR};

/// Lasts as long as the pod.
fn restored_in_pod() -> PathBuf {
    Path::new(STATE_DIR).join("restored")
}

/// Lasts as long as the volume claim, so that a later pod does not restore the first files over newer work.
fn restored_on_volume() -> PathBuf {
    Path::new(KEPT_DIR).join("restored")
}

/// Exists while a snapshot replaces the files, and stays if that fails. On a volume claim it outlives the pod.
fn incomplete() -> PathBuf {
    Path::new(KEPT_DIR).join("torn")
}

pub fn is_restored() -> bool {
    restored_in_pod().symlink_metadata().is_ok() || restored_on_volume().is_dir()
}

/// Whether a restore began to replace the files, and has not finished.
pub fn is_incomplete() -> bool {
    incomplete().is_dir()
}

pub fn mark_incomplete() -> io::Result<()> {
    fs::create_dir_all(incomplete())
}

pub fn mark_restored(on_volume_claim: bool) -> io::Result<()> {
    if on_volume_claim {
        fs::create_dir_all(restored_on_volume())?;
    }
    fs::create_dir_all(restored_in_pod())?;
    let _ = fs::remove_dir_all(incomplete());
    Ok(())
}
