//! Saves and restores the workspace and home, for suspension, checkpoints and snapshots.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use thimble_files::PackOptions;
use thimble_policy::{HOME, WORKSPACE};
use thimble_proto::{
    Reason, Replies,
    internal::{ArchiveRequest, Chunk, FreezeResponse, RestoreRequest, Root},
    pod::{KEPT_DIR, STATE_DIR},
    streams::{self, Upload},
};
use tokio::{runtime::Handle, time::timeout};
use tonic::Streaming;

use crate::{
    activity::Work,
    process::tree,
    sandbox::{Sandbox, blocking, fault},
    sys,
};

/// How long commands may go on when they are in the way, and how long file transfers may after that.
const COMMAND_PATIENCE: Duration = Duration::from_secs(3);
const TRANSFER_PATIENCE: Duration = Duration::from_secs(20);

fn marker() -> PathBuf {
    Path::new(STATE_DIR).join("restored")
}

pub fn is_restored() -> bool {
    marker().symlink_metadata().is_ok()
}

/// It is there while a snapshot replaces the files, and stays if that fails. On a volume claim it outlives the pod.
fn torn_marker() -> PathBuf {
    Path::new(KEPT_DIR).join("torn")
}

pub fn is_torn() -> bool {
    torn_marker().is_dir()
}

fn directory(root: Root) -> tonic::Result<&'static Path> {
    match root {
        Root::Workspace => Ok(Path::new(WORKSPACE)),
        Root::Home => Ok(Path::new(HOME)),
        Root::Kept => Ok(Path::new(KEPT_DIR)),
        Root::Unspecified => Err(fault("no such root")),
    }
}

/// What finished commands left running is stopped rather than killed, so that it can go on if saving fails.
pub async fn freeze(sandbox: &Sandbox, idle: Duration) -> tonic::Result<FreezeResponse> {
    if !sandbox.activity.freeze_if_idle(idle) {
        return Ok(FreezeResponse::default());
    }
    let _ = timeout(COMMAND_PATIENCE, sandbox.activity.changes_ended()).await;
    let stopped_processes = tree::all().count().try_into().unwrap_or(u32::MAX);
    sandbox.processes.cancel_all();
    timeout(TRANSFER_PATIENCE, sandbox.activity.changes_ended())
        .await
        .map_err(|_| Reason::Interrupted.because("An upload is still under way."))?;
    sys::signal_all(libc::SIGSTOP);
    Ok(FreezeResponse { frozen: true, stopped_processes })
}

pub fn thaw(sandbox: &Sandbox) {
    if sandbox.activity.is_frozen() {
        sys::signal_all(libc::SIGCONT);
        sandbox.activity.thaw();
    }
}

pub fn archive(sandbox: &Sandbox, request: ArchiveRequest) -> tonic::Result<Replies<Chunk>> {
    let (root, activity) = (directory(request.root())?, sandbox.activity.clone());
    activity.check_whole()?;
    Ok(streams::download(
        |data| Chunk { data },
        move |out| {
            if request.complete {
                grant_owner(root, 0o400, 0o500).map_err(fault)?;
            }
            let options =
                PackOptions { keep_hard_links: true, must_be_whole: request.must_be_whole, ..Default::default() };
            thimble_files::pack(root, out, options)?;
            // A restore may have begun meanwhile.
            activity.check_whole().map(|()| None)
        },
    ))
}

pub async fn restore(sandbox: Arc<Sandbox>, mut requests: Streaming<RestoreRequest>) -> tonic::Result<()> {
    let first = streams::first(&mut requests).await?;
    let only_one = sandbox.restoring.clone().lock_owned().await;
    if first.once && is_restored() {
        return Ok(());
    }
    // A pod's first files are no change: they are what the store already has. Nothing else is sent until they are there.
    let busy = sandbox.activity.begin(if first.once { Work::Looking } else { Work::Replacing })?;
    sandbox.processes.cancel_all();
    sys::signal_all(libc::SIGKILL);
    blocking(move || {
        let (_held, mut start) = ((only_one, busy), first);
        if !start.once {
            fs::create_dir_all(torn_marker()).map_err(fault)?;
        }
        loop {
            let root = directory(start.root())?;
            empty(root).map_err(fault)?;
            thimble_files::restore(Upload::new(&start, &mut requests, |part| (part.data.clone(), part.done)), root)?;
            if !start.more {
                break;
            }
            start = Handle::current().block_on(streams::first(&mut requests))?;
        }
        if start.root() == Root::Kept {
            sandbox.processes.reload().map_err(fault)?;
        }
        fs::create_dir_all(marker()).map_err(fault)?;
        let _ = fs::remove_dir_all(torn_marker());
        sandbox.activity.note_whole();
        Ok(())
    })
    .await
}

fn empty(root: &Path) -> io::Result<()> {
    grant_owner(root, 0, 0o700)?;
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() { fs::remove_dir_all(entry.path()) } else { fs::remove_file(entry.path()) }?;
    }
    Ok(())
}

/// Adds permission bits to the files and directories that lack them.
fn grant_owner(root: &Path, to_files: u32, to_directories: u32) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        let (mode, wanted) = (found.permissions().mode(), if found.is_dir() { to_directories } else { to_files });
        if mode & wanted != wanted && (found.is_dir() || found.is_file()) {
            fs::set_permissions(&path, Permissions::from_mode(mode | wanted))?;
        }
        if found.is_dir() {
            pending.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
    Ok(())
}
