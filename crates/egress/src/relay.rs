//! Copies between two sockets inside the kernel.

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering},
};

use tokio::net::TcpStream;

use super::flow::Flow;

/// Each direction ends by itself, so half-closed connections work.
pub async fn relay(sandbox: &TcpStream, server: &TcpStream, flow: &Flow) -> io::Result<()> {
    tokio::try_join!(pour(sandbox, server, &flow.sent), pour(server, sandbox, &flow.received)).map(drop)
}

#[cfg(target_os = "linux")]
async fn pour(from: &TcpStream, to: &TcpStream, count: &AtomicU64) -> io::Result<()> {
    use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
    use tokio::io::Interest;
    const PIPE: usize = 1 << 20;

    from.readable().await?;
    let (drain, fill) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let (flags, mut is_widened) = (SpliceFlags::MOVE | SpliceFlags::NONBLOCK, false);
    loop {
        let mut held = from.async_io(Interest::READABLE, || Ok(splice(from, None, &fill, None, PIPE, flags)?)).await?;
        if held == 0 {
            return Ok(rustix::net::shutdown(to, rustix::net::Shutdown::Write)?);
        }
        let total = count.fetch_add(held as u64, Ordering::Relaxed);
        while held > 0 {
            held -= to.async_io(Interest::WRITABLE, || Ok(splice(&drain, None, to, None, held, flags)?)).await?;
        }
        // A user may have only so many large pipes, so they are kept for large transfers.
        if total > PIPE as u64 && !std::mem::replace(&mut is_widened, true) {
            let _ = fcntl_setpipe_size(&fill, PIPE);
        }
    }
}

/// The proxy runs only in its image. This lets the same binary be built as the CLI elsewhere.
#[cfg(not(target_os = "linux"))]
async fn pour(_: &TcpStream, _: &TcpStream, _: &AtomicU64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
