//! Saves and restores the workspace and home, for suspension, checkpoints and snapshots.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use futures::Stream;
use thimble_files::PackOptions;
use thimble_policy::{HOME, WORKSPACE};
use thimble_proto::{
    Reason, Replies, Result,
    internal::{ArchiveRequest, Chunk, FreezeResponse, RestoreRequest, Root},
    pod::{KEPT_DIR, STATE_DIR},
    streams::{self, Upload},
};
use tokio::{
    runtime::Handle,
    time::{sleep, timeout},
};

use crate::{
    activity::Work,
    notices,
    process::tree,
    sandbox::{Call, Sandbox, blocking, fault},
    sys,
};

/// How long commands may go on when they are in the way, and how long file transfers may after that.
const COMMAND_PATIENCE: Duration = Duration::from_secs(3);
const TRANSFER_PATIENCE: Duration = Duration::from_secs(20);

fn marker() -> PathBuf {
    Path::new(STATE_DIR).join("restored")
}

/// On a volume claim, so that a later pod does not put the first files over the work that has been done since.
fn volume_marker() -> PathBuf {
    Path::new(KEPT_DIR).join("restored")
}

pub fn is_restored() -> bool {
    marker().symlink_metadata().is_ok() || volume_marker().is_dir()
}

/// It is there while a snapshot replaces the files, and stays if that fails. On a volume claim it outlives the pod.
fn torn_marker() -> PathBuf {
    Path::new(KEPT_DIR).join("torn")
}

pub fn is_torn() -> bool {
    torn_marker().is_dir()
}

fn directory(root: Root) -> Result<&'static Path> {
    match root {
        Root::Workspace => Ok(Path::new(WORKSPACE)),
        Root::Home => Ok(Path::new(HOME)),
        Root::Kept => Ok(Path::new(KEPT_DIR)),
        Root::Unspecified => Err(fault("no such root")),
    }
}

/// What finished commands left running is stopped rather than killed, so that it can go on if saving fails.
pub async fn freeze(sandbox: &Sandbox, idle: Duration) -> Result<FreezeResponse> {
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
    sandbox.processes.notices.keep_for_next_pod();
    Ok(FreezeResponse { frozen: true, stopped_processes })
}

pub fn thaw(sandbox: &Sandbox) {
    if sandbox.activity.is_frozen() {
        sys::signal_all(libc::SIGCONT);
        notices::forget_kept();
        sandbox.activity.thaw();
    }
}

pub fn archive(sandbox: &Sandbox, request: ArchiveRequest) -> Result<Replies<Chunk>> {
    let root = directory(request.root())?;
    sandbox.activity.check_whole()?;
    let restores = sandbox.activity.watch_restores();
    let options = PackOptions {
        keep_hard_links: true,
        must_be_whole: request.must_be_whole,
        override_modes: request.complete,
        ..PackOptions::default()
    };
    Ok(streams::download(
        |data| Chunk { data, left_out: Vec::new() },
        move |out| {
            let packed = thimble_files::pack(root, out, options);
            restores.check_none()?;
            let left_out: Vec<_> = packed?.unreadable.iter().map(|path| format!("{}/{path}", root.display())).collect();
            Ok((request.list_left_out && !left_out.is_empty()).then(|| Chunk { left_out, ..Chunk::default() }))
        },
    ))
}

/// Returns once nothing but a restore can change the files.
async fn stop_writers(sandbox: &Sandbox) -> Result<()> {
    sandbox.processes.cancel_all();
    let stopped = async {
        // A process that has been killed can still finish the write that it is in.
        while tree::all().next().is_some() {
            sys::signal_all(libc::SIGKILL);
            sleep(Duration::from_millis(2)).await;
        }
        sandbox.activity.other_changes_ended().await;
    };
    timeout(TRANSFER_PATIENCE, stopped)
        .await
        .map_err(|_| Reason::Interrupted.because("No file was replaced, because an earlier write has not ended."))
}

pub async fn restore(
    call: Call,
    mut requests: impl Stream<Item = Result<RestoreRequest>> + Send + Unpin + 'static,
) -> Result<()> {
    let sandbox = call.sandbox;
    let first = streams::first(&mut requests).await?;
    let only_one = sandbox.restoring.clone().lock_owned().await;
    if first.once && is_restored() {
        return Ok(());
    }
    // A pod's first files are no change: they are what the store already has. Nothing else is sent until they are there.
    let busy = sandbox.activity.begin(if first.once { Work::Looking } else { Work::Replacing })?;
    stop_writers(&sandbox).await?;
    blocking(move || {
        let (_held, mut start) = ((only_one, busy), first);
        if !start.once {
            fs::create_dir_all(torn_marker()).map_err(fault)?;
            sandbox.activity.set_torn(true);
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
            sandbox.processes.notices.take_over();
        }
        if call.context.durable {
            fs::create_dir_all(volume_marker()).map_err(fault)?;
        }
        fs::create_dir_all(marker()).map_err(fault)?;
        let _ = fs::remove_dir_all(torn_marker());
        sandbox.activity.set_torn(false);
        Ok(())
    })
    .await
}

fn empty(root: &Path) -> io::Result<()> {
    open_directories(root)?;
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() { fs::remove_dir_all(entry.path()) } else { fs::remove_file(entry.path()) }?;
    }
    Ok(())
}

/// Gives the owner every right to each directory, without which its entries could not be removed.
fn open_directories(root: &Path) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let Some(found) = path.symlink_metadata().ok().filter(fs::Metadata::is_dir) else { continue };
        let mode = found.permissions().mode();
        if mode & 0o700 != 0o700 {
            fs::set_permissions(&path, Permissions::from_mode(mode | 0o700))?;
        }
        pending.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
    }
    Ok(())
}
