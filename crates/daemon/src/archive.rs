//! Readies the sandbox for a save or a restore, and moves its files as tar, which is archive format 1.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use futures::Stream;
use thimble_files::{PackOptions, chunked::directory_of};
use thimble_proto::{
    Reason, Replies, Result,
    internal::{ArchiveRequest, Chunk, FreezeResponse, RestoreRequest, Root},
    streams::{self, Upload},
};
use tokio::{
    runtime::Handle,
    time::{sleep, timeout},
};

use crate::{
    activity::{Work, WorkGuard},
    fault::{blocking, fault},
    notices,
    process::tree,
    restore_markers,
    sandbox::{Call, Sandbox},
    sys,
};

/// How long a freeze lets running commands go on before it cancels them.
const COMMAND_GRACE: Duration = Duration::from_secs(3);
/// How long a freeze or a restore then waits for the remaining writes, such as uploads, before it fails.
const WRITERS_TIMEOUT: Duration = Duration::from_secs(20);

/// Closes the sandbox to work so that its files can be saved, unless it has had work within `idle`.
///
/// Background processes of finished commands are stopped rather than killed, so that they can go on if saving fails.
pub async fn freeze(sandbox: &Sandbox, idle: Duration) -> Result<FreezeResponse> {
    if !sandbox.activity.freeze_if_idle(idle) {
        return Ok(FreezeResponse::default());
    }
    let _ = timeout(COMMAND_GRACE, sandbox.activity.writers_ended()).await;
    let stopped_processes = tree::all().count().try_into().unwrap_or(u32::MAX);
    sandbox.processes.cancel_all();
    timeout(WRITERS_TIMEOUT, sandbox.activity.writers_ended())
        .await
        .map_err(|_| Reason::Interrupted.because("An upload is still under way."))?;
    sys::signal_all(libc::SIGSTOP);
    sandbox.processes.notices.save_for_next_pod();
    Ok(FreezeResponse { frozen: true, stopped_processes })
}

/// Undoes a [`freeze`].
pub fn thaw(sandbox: &Sandbox) {
    if sandbox.activity.is_frozen() {
        sys::signal_all(libc::SIGCONT);
        notices::delete_saved();
        sandbox.activity.thaw();
    }
}

/// Streams one of the roots as tar.
pub fn archive(sandbox: &Sandbox, request: ArchiveRequest) -> Result<Replies<Chunk>> {
    let root = Path::new(directory_of(request.root())?);
    sandbox.activity.check_restore_complete()?;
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
            restores.check_not_restored()?;
            let unreadable = packed?.unreadable;
            let left_out: Vec<_> = unreadable.iter().map(|path| format!("{}/{path}", root.display())).collect();
            if !request.list_left_out || left_out.is_empty() {
                return Ok(None);
            }
            Ok(Some(Chunk { left_out, ..Chunk::default() }))
        },
    ))
}

/// Returns once nothing but a restore can change the files.
pub async fn make_way_for_restore(sandbox: &Sandbox, is_first_files: bool) -> Result<WorkGuard> {
    // A pod's first files do not count as a change, since the store already has them. They need no exclusive access
    // either: the gateway sends nothing else until they are there.
    let work_guard = sandbox.activity.begin(if is_first_files { Work::Reading } else { Work::Restoring })?;
    sandbox.processes.cancel_all();
    let stopped = async {
        // A process that has been killed can still finish the write that it is in.
        while tree::all().next().is_some() {
            sys::signal_all(libc::SIGKILL);
            sleep(Duration::from_millis(2)).await;
        }
        sandbox.activity.other_writers_ended().await;
    };
    timeout(WRITERS_TIMEOUT, stopped)
        .await
        .map_err(|_| Reason::Interrupted.because("No file was replaced, because an earlier write has not ended."))?;
    Ok(work_guard)
}

/// From here until [`finish_restore`], the files are neither the old ones nor the new.
pub fn begin_replacing(sandbox: &Sandbox) -> Result<()> {
    restore_markers::mark_incomplete().map_err(fault)?;
    sandbox.activity.set_restore_incomplete(true);
    Ok(())
}

pub fn finish_restore(call: &Call, has_restored_kept: bool) -> Result<()> {
    let sandbox = &call.sandbox;
    if has_restored_kept {
        sandbox.processes.reload().map_err(fault)?;
        sandbox.processes.notices.load_saved();
    }
    restore_markers::mark_restored(call.context.durable).map_err(fault)?;
    sandbox.activity.set_restore_incomplete(false);
    sandbox.journal.unsettle();
    Ok(())
}

/// Replaces each root that the stream names with the tar that follows. With `once`, these are the pod's first files,
/// and nothing is done if it already has them.
pub async fn restore(
    call: Call,
    mut requests: impl Stream<Item = Result<RestoreRequest>> + Send + Unpin + 'static,
) -> Result<()> {
    let sandbox = call.sandbox.clone();
    let first = streams::first(&mut requests).await?;
    let transfer_lock = sandbox.transfer_lock.clone().lock_owned().await;
    if first.once && restore_markers::is_restored() {
        return Ok(());
    }
    let work_guard = make_way_for_restore(&sandbox, first.once).await?;
    blocking(move || {
        // Both guards move to this thread, which goes on even if the caller hangs up.
        // The lock is dropped last, so that the next restore does not find this one still at work.
        let _transfer_lock = transfer_lock;
        let _work_guard = work_guard;
        // The first request of each root names it, and says whether another root follows.
        let mut header = first;
        if !header.once {
            begin_replacing(&sandbox)?;
        }
        loop {
            let root = Path::new(directory_of(header.root())?);
            remove_contents(root).map_err(fault)?;
            let tar = Upload::new(&header, &mut requests, |part| (part.data.clone(), part.done));
            thimble_files::restore(tar, root)?;
            if !header.more {
                break;
            }
            header = Handle::current().block_on(streams::first(&mut requests))?;
        }
        finish_restore(&call, header.root() == Root::Kept)
    })
    .await
}

pub fn remove_contents(root: &Path) -> io::Result<()> {
    make_directories_writable(root)?;
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Gives the owner every right to each directory, without which its entries could not be removed.
fn make_directories_writable(root: &Path) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let Some(found) = path.symlink_metadata().ok().filter(fs::Metadata::is_dir) else { continue };
        let mode = found.permissions().mode();
        if mode & 0o700 != 0o700 {
            fs::set_permissions(&path, Permissions::from_mode(mode | 0o700))?;
        }
        if let Ok(entries) = fs::read_dir(&path) {
            pending.extend(entries.flatten().map(|entry| entry.path()));
        }
    }
    Ok(())
}
