//! Copies between two sockets inside the kernel.

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering},
};

use tokio::net::TcpStream;

use super::flow::Flow;

/// Each direction ends by itself, so half-closed connections work.
pub async fn relay(sandbox: &TcpStream, server: &TcpStream, flow: &Flow) -> io::Result<()> {
    let upload = copy_one_way(sandbox, server, &flow.sent);
    let download = copy_one_way(server, sandbox, &flow.received);
    tokio::try_join!(upload, download)?;
    Ok(())
}

/// Copies until `from` ends, and adds the bytes to `count`. `splice` needs a pipe at one end, so they pass through one.
#[cfg(target_os = "linux")]
async fn copy_one_way(from: &TcpStream, to: &TcpStream, count: &AtomicU64) -> io::Result<()> {
    use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
    use tokio::io::Interest;
    const LARGE_PIPE_SIZE: usize = 1 << 20;

    // A direction that stays silent takes no pipe.
    from.readable().await?;
    let (pipe_reader, pipe_writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    let mut is_pipe_enlarged = false;
    loop {
        let fill_pipe = || Ok(splice(from, None, &pipe_writer, None, LARGE_PIPE_SIZE, flags)?);
        let mut in_pipe = from.async_io(Interest::READABLE, fill_pipe).await?;
        if in_pipe == 0 {
            rustix::net::shutdown(to, rustix::net::Shutdown::Write)?;
            return Ok(());
        }
        let copied_before = count.fetch_add(in_pipe as u64, Ordering::Relaxed);
        while in_pipe > 0 {
            let drain_pipe = || Ok(splice(&pipe_reader, None, to, None, in_pipe, flags)?);
            let written = to.async_io(Interest::WRITABLE, drain_pipe).await?;
            in_pipe -= written;
        }
        // The kernel limits the total size of a user's pipes, so only large transfers get a large one.
        if copied_before > LARGE_PIPE_SIZE as u64 && !is_pipe_enlarged {
            is_pipe_enlarged = true;
            let _ = fcntl_setpipe_size(&pipe_writer, LARGE_PIPE_SIZE);
        }
    }
}

/// The proxy runs only on Linux. This lets the workspace compile on other systems.
#[cfg(not(target_os = "linux"))]
async fn copy_one_way(_: &TcpStream, _: &TcpStream, _: &AtomicU64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
