//! The system calls that need `unsafe`.
#![allow(unsafe_code)]

mod children;
mod connects;
mod hardening;
mod kernel;
mod signals;

use std::{io, os::fd::OwnedFd};

use tokio::io::{Interest, unix::AsyncFd};

pub use self::{
    children::*,
    connects::{ConnectListener, PendingConnect},
    hardening::{protect_self, shield_threads},
    kernel::{is_gvisor, thread_count},
    signals::ignore_signals,
};

/// Registers a descriptor with Tokio's reactor.
pub fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// Has the allocator keep freed buffers. Otherwise each piece of a transfer is handed back to the kernel, and faulted
/// in again for the next.
pub fn keep_transfer_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set options of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
        // With a heap for each thread, each would keep that much.
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Hands freed memory back to the kernel, since what the daemon keeps counts against the session.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
