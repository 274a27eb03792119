//! Has the kernel hold each `connect` until the daemon has looked at it.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_notif, seccomp_notif_resp, sock_filter};

/// A seccomp listener, from which the held calls are read.
pub struct ConnectListener(OwnedFd);

/// A thread that waits in `connect`.
#[derive(Clone, Copy)]
pub struct PendingConnect {
    id: u64,
    pub thread: u32,
    pub socket: u64,
    /// Where the `sockaddr` is in that thread's memory.
    pub address_at: u64,
}

impl ConnectListener {
    /// Covers this thread, and the threads and processes that it starts from now on. Needs Linux 5.19, before which a
    /// signal could break a call off at any time while it is held.
    #[expect(clippy::cast_possible_truncation, reason = "opcodes, the call's number and descriptors are small")]
    pub fn install() -> io::Result<Self> {
        let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
        // The architecture needs no check: the filter of `protect_self` stops the calls of any other.
        // Loads the call's number, and notifies the listener if it is `connect`. Any other call skips that step.
        let mut steps = [
            step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_connect.unsigned_abs() as u32, 1),
            step(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
            step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        // SAFETY: the kernel copies the program, and returns a new descriptor that nothing else owns.
        unsafe {
            match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) {
                ..0 => Err(io::Error::last_os_error()),
                listener => Ok(Self(OwnedFd::from_raw_fd(listener as _))),
            }
        }
    }

    /// Waits for a call. `None` if its thread was killed or signalled first.
    pub fn next(&self) -> Option<PendingConnect> {
        let mut call = MaybeUninit::<seccomp_notif>::zeroed();
        // SAFETY: the request fills a `seccomp_notif`.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, call.as_mut_ptr()) };
        // SAFETY: all zeroes is a valid `seccomp_notif`, and so is what the kernel writes.
        let call = unsafe { call.assume_init() };
        let [socket, address_at, ..] = call.data.args;
        (result == 0).then_some(PendingConnect { id: call.id, thread: call.pid, socket, address_at })
    }

    /// Lets the call go on.
    #[expect(clippy::cast_possible_truncation, reason = "the flag is 1")]
    pub fn allow(&self, call: PendingConnect) {
        self.respond(call, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
    }

    /// Fails the call as if there were no route.
    pub fn refuse(&self, call: PendingConnect) {
        self.respond(call, -libc::ENETUNREACH, 0);
    }

    fn respond(&self, call: PendingConnect, error: i32, flags: u32) {
        let answer = seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: the request reads a `seccomp_notif_resp`. It fails only if the thread is gone.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
    }
}
