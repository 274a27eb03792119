//! Keeps the signals that commands send from reaching the daemon.
//!
//! Being PID 1 is not enough. Handlers can be nested until their stack overflows, and a fatal signal that arrives while
//! the main thread blocks it, as it does to start a child, is given to another thread and ends the process. Blocking
//! them in every thread would let real-time signals queue up, and slow each SIGCHLD.

use std::{ffi::c_int, mem::MaybeUninit, ptr};

const LAST_SIGNAL: c_int = 64;

/// Ignores all but SIGCHLD. Call it after the first thread is started, for which the C library installs a handler.
pub fn ignore_signals() {
    for signal in 1..=LAST_SIGNAL {
        if signal != libc::SIGCHLD {
            set_disposition(signal, libc::SIG_IGN);
        }
    }
}

/// Gives a child the signals that a program expects. It does not allocate.
pub(super) fn reset() {
    for signal in 1..=LAST_SIGNAL {
        set_disposition(signal, libc::SIG_DFL);
    }
    let mut none = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
    }
}

/// Makes the system call directly, because the C library's wrapper refuses the signals that it reserves for cancelling
/// threads and changing users.
fn set_disposition(signal: c_int, disposition: libc::sighandler_t) {
    // The kernel's `sigaction`: the handler, then flags, restorer and mask.
    let action = [disposition, 0, 0, 0];
    // SAFETY: the kernel only reads `action`, whose handler is no function.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &raw const action, 0usize, size_of::<u64>()) };
}
