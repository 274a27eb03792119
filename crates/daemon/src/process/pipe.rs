//! The daemon's end of a pipe or terminal.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use rustix::{
    fs::{Mode, OFlags},
    pipe::{PipeFlags, pipe_with},
    pty::{self, OpenptFlags},
    termios::{Winsize, tcsetwinsize},
};
use thimble_proto::v1::TerminalSize;
use tokio::io::{Interest, unix::AsyncFd};

use crate::sys;

const READ_SIZE: usize = 64 << 10;

/// Each public constructor returns the daemon's end, and then the child's.
pub struct Pipe(AsyncFd<OwnedFd>);

impl Pipe {
    pub fn from_child() -> io::Result<(Arc<Self>, OwnedFd)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        Ok((Self::new(reader, Interest::READABLE)?, writer))
    }

    pub fn to_child() -> io::Result<(Arc<Self>, OwnedFd)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        Ok((Self::new(writer, Interest::WRITABLE)?, reader))
    }

    pub fn terminal(size: TerminalSize) -> io::Result<(Arc<Self>, OwnedFd)> {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        pty::unlockpt(&master)?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let slave_path = pty::ptsname(&master, Vec::new())?;
        let slave = rustix::fs::open(slave_path, flags, Mode::empty())?;
        let pipe = Self::new(master, Interest::READABLE | Interest::WRITABLE)?;
        pipe.resize(size)?;
        Ok((pipe, slave))
    }

    fn new(fd: OwnedFd, interest: Interest) -> io::Result<Arc<Self>> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        let registered = sys::register(fd, interest)?;
        Ok(Arc::new(Self(registered)))
    }

    pub fn resize(&self, size: TerminalSize) -> io::Result<()> {
        let cells = |count, default| u16::try_from(count).ok().filter(|&count| count > 0).unwrap_or(default);
        let size =
            Winsize { ws_row: cells(size.rows, 24), ws_col: cells(size.columns, 80), ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(&self.0, size)?)
    }

    /// Waits for data. Returns none at end of file, or on an error, which is how a terminal reports its end.
    pub async fn read(&self) -> Vec<u8> {
        self.0.async_io(Interest::READABLE, read_some).await.unwrap_or_default()
    }

    /// Like [`Self::read`], but returns `None` rather than wait.
    pub fn read_now(&self) -> Option<Vec<u8>> {
        match read_some(self.0.get_ref()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            outcome => Some(outcome.unwrap_or_default()),
        }
    }

    pub async fn write_all(&self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let mut ready = self.0.writable().await?;
            // A terminal that has hung up stays ready for ever, and takes nothing.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|fd| Ok(rustix::io::write(fd, data)?)) {
                data = &data[written?..];
            }
        }
        Ok(())
    }
}

fn read_some(fd: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut data = Vec::with_capacity(READ_SIZE);
    rustix::io::read(fd.as_fd(), rustix::buffer::spare_capacity(&mut data))?;
    Ok(data)
}
