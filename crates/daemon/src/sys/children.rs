//! Starts, marks, signals and reaps children.

use std::{
    ffi::{CString, c_char, c_int, c_long, c_void},
    fs::File,
    io::{self, Write},
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    ptr,
    sync::{
        LazyLock,
        atomic::{AtomicI32, Ordering},
    },
    time::Duration,
};

use rustix::process::Pid;

use super::is_gvisor;

const TAG_BASE: u64 = 1 << 62;
/// The seccomp filter lets a tag be set only by a call that passes this in an unused argument.
pub(super) static TAG_PASSWORD: LazyLock<u64> =
    LazyLock::new(|| std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()));
/// The child between `clone` and `execve`, during which the main thread is suspended.
static CHILD_BEFORE_EXEC: AtomicI32 = AtomicI32::new(0);

/// A child inherits the daemon's peak memory use, which writing `5` to this file resets. It has to be opened before the
/// daemon makes itself non-dumpable.
pub(super) static CLEAR_REFS: LazyLock<Option<File>> =
    LazyLock::new(|| File::options().write(true).open("/proc/self/clear_refs").ok());

/// Where a program finds [`Spawn::script`].
pub const SCRIPT_FD: c_int = 3;
/// Keeps the daemon responsive when commands use all of the CPU.
const NICENESS: c_int = 5;
/// The limit on open files of each process. Container runtimes commonly allow a million, or a billion.
const OPEN_FILES: u64 = 16384;

pub struct Spawn<'a> {
    pub program: CString,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub cwd: BorrowedFd<'a>,
    pub stdio: [BorrowedFd<'a>; 3],
    pub script: Option<BorrowedFd<'a>>,
    /// Whether stdin is a terminal, which then becomes the controlling one.
    pub terminal: bool,
    /// The Landlock rulesets that bind the program.
    pub rulesets: &'a [OwnedFd],
    pub tag: u64,
    pub max_processes: u64,
    pub max_file_bytes: u64,
}

/// What the child needs between `clone` and `execve`, prepared beforehand because it must not allocate.
struct ChildArguments<'a> {
    spawn: &'a Spawn<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    tag_limit: u32,
    password: u64,
    /// Set by the child if it could not start the program.
    errno: c_int,
}

/// Starts a program in a session of its own. `vfork` semantics spare the copy of the page tables, which would be a
/// large part of a short command's time.
pub fn spawn(spawn: &Spawn<'_>) -> io::Result<Pid> {
    let mut arguments = ChildArguments {
        spawn,
        argv: null_terminated(&spawn.argv),
        env: null_terminated(&spawn.env),
        tag_limit: tag_limit(),
        password: *TAG_PASSWORD,
        errno: 0,
    };
    if let Some(mut clear_refs) = CLEAR_REFS.as_ref() {
        let _ = clear_refs.write(b"5");
    }
    let mut stack = [MaybeUninit::<u128>::uninit(); 1024];
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT_SETTID | libc::SIGCHLD;
    let pid;
    let error;
    // SAFETY: CLONE_VFORK suspends this thread until the child execs or exits, so `stack` and `arguments` outlive its
    // use of them. Signals are blocked meanwhile, so that none of our handlers runs on the child's stack.
    unsafe {
        let mut all = MaybeUninit::uninit();
        let mut before = MaybeUninit::uninit();
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let top = stack.as_mut_ptr_range().end.cast();
        pid = libc::clone(child_main, top, flags, (&raw mut arguments).cast(), CHILD_BEFORE_EXEC.as_ptr());
        error = io::Error::last_os_error();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
    }
    CHILD_BEFORE_EXEC.store(0, Ordering::Relaxed);
    if arguments.errno != 0 {
        return Err(io::Error::from_raw_os_error(arguments.errno));
    }
    Pid::from_raw(pid.max(0)).ok_or(error)
}

/// The array of pointers that `execve` takes.
fn null_terminated(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

extern "C" fn child_main(arguments: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its own `ChildArguments`, and is suspended until this returns or execs.
    let arguments = unsafe { &mut *arguments.cast::<ChildArguments<'_>>() };
    exec_program(arguments);
    arguments.errno = io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO);
    127
}

/// Returns only on failure, with the cause in `errno`. It shares the daemon's memory, so it must not allocate.
fn exec_program(arguments: &ChildArguments<'_>) -> Option<()> {
    fn ok(result: impl Into<c_long>) -> Option<()> {
        (result.into() >= 0).then_some(())
    }
    let spawn = arguments.spawn;
    let fixed_limit = |value| libc::rlimit { rlim_cur: value, rlim_max: value };
    // SAFETY: these are plain system calls, on descriptors and on buffers that `arguments` keeps alive.
    unsafe {
        ok(libc::setsid())?;
        ok(libc::fchdir(spawn.cwd.as_raw_fd()))?;
        for ruleset in spawn.rulesets {
            ok(libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0))?;
        }
        for (target, source) in (0..).zip(spawn.stdio) {
            ok(libc::dup2(source.as_raw_fd(), target))?;
        }
        if let Some(script) = spawn.script {
            ok(libc::dup2(script.as_raw_fd(), SCRIPT_FD))?;
        }
        if spawn.terminal {
            ok(libc::ioctl(0, libc::TIOCSCTTY, 0))?;
        }
        // These fail only where a stricter limit is already in force, or the kernel has no such limit.
        let tag = fixed_limit(TAG_BASE + spawn.tag);
        libc::syscall(libc::SYS_prlimit64, 0, arguments.tag_limit, &raw const tag, 0usize, arguments.password);
        libc::setrlimit(libc::RLIMIT_NPROC, &fixed_limit(spawn.max_processes));
        libc::setrlimit(libc::RLIMIT_FSIZE, &fixed_limit(spawn.max_file_bytes));
        libc::setrlimit(libc::RLIMIT_NOFILE, &fixed_limit(OPEN_FILES));
        libc::setrlimit(libc::RLIMIT_CORE, &fixed_limit(0));
        libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS);
        schedule_as(libc::SCHED_OTHER);
        super::signals::reset();
        ok(libc::execve(spawn.program.as_ptr(), arguments.argv.as_ptr(), arguments.env.as_ptr()))
    }
}

/// Makes this thread wait for a free core or the end of a time slice, rather than preempt a command at each write and
/// at its exit. On a busy node it then handles all of a short command's output and its exit in one wake-up.
pub fn yield_to_commands() {
    schedule_as(libc::SCHED_BATCH);
}

fn schedule_as(policy: c_int) {
    // SAFETY: the kernel only reads the priority, which is zero for these policies.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &0) };
}

/// The child that the main thread is waiting on. A command that stopped it there would stop the daemon.
pub fn child_before_exec() -> Option<Pid> {
    Pid::from_raw(CHILD_BEFORE_EXEC.load(Ordering::Relaxed))
}

/// A command's tag is kept in a limit that the kernel does not enforce and every descendant inherits, even one that
/// calls `setsid` and loses its parent. Nothing uses `RLIMIT_LOCKS`, but gVisor lets nobody set it.
pub(super) fn tag_limit() -> u32 {
    if is_gvisor() { libc::RLIMIT_RSS as _ } else { libc::RLIMIT_LOCKS as _ }
}

/// The tag of the command that a process descends from.
pub fn tag_of(pid: Pid) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: with no new limit, this only fills `limit`.
    let result = unsafe { libc::prlimit(pid.as_raw_pid(), tag_limit() as _, ptr::null(), &raw mut limit) };
    if result != 0 {
        // In a sandbox that runs as root, a process can become another user. Its limits are then only in /proc.
        let is_other_user = io::Error::last_os_error().raw_os_error() == Some(libc::EPERM);
        return is_other_user.then(|| tag_from_proc(pid))?;
    }
    if limit.rlim_max == libc::RLIM_INFINITY {
        return None;
    }
    limit.rlim_max.checked_sub(TAG_BASE)
}

fn tag_from_proc(pid: Pid) -> Option<u64> {
    let name = if is_gvisor() { "Max resident set" } else { "Max file locks" };
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_pid())).ok()?;
    let soft_and_hard = limits.lines().find_map(|line| line.strip_prefix(name))?;
    let hard: u64 = soft_and_hard.split_whitespace().nth(1)?.parse().ok()?;
    hard.checked_sub(TAG_BASE)
}

/// Sends any signal, the real-time ones too, to a process group.
pub fn signal_group(leader: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: no memory is passed.
    let result = unsafe { libc::killpg(leader.as_raw_pid(), signal) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Signals every process of the sandbox but the daemon.
pub fn signal_all(signal: i32) {
    // SAFETY: no memory is passed. As PID 1, -1 reaches this container alone.
    unsafe { libc::kill(-1, signal) };
}

#[derive(Clone, Copy, Default)]
pub struct Exit {
    pub code: i32,
    pub signal: i32,
    pub cpu: Duration,
    pub peak_memory_bytes: u64,
}

pub enum Reaped {
    Child(Pid, Exit),
    NoneYet,
    NoChildren,
}

pub fn reap() -> Reaped {
    let mut status = 0;
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: both pointers are to locals.
    let pid = unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG, usage.as_mut_ptr()) };
    // SAFETY: all zeroes is a valid `rusage`, and so is what the kernel writes.
    let usage = unsafe { usage.assume_init() };
    if pid < 0 {
        return Reaped::NoChildren;
    }
    let Some(pid) = Pid::from_raw(pid) else { return Reaped::NoneYet };
    let duration = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec.unsigned_abs()) + Duration::from_micros(time.tv_usec.unsigned_abs())
    };
    let signal = if libc::WIFSIGNALED(status) { libc::WTERMSIG(status) } else { 0 };
    let exit = Exit {
        code: if signal == 0 { libc::WEXITSTATUS(status) } else { 128 + signal },
        signal,
        cpu: duration(usage.ru_utime) + duration(usage.ru_stime),
        peak_memory_bytes: if is_daemons_peak(usage.ru_maxrss) { 0 } else { usage.ru_maxrss.unsigned_abs() * 1024 },
    };
    Reaped::Child(pid, exit)
}

/// Whether a child's peak memory use may be only what it inherited. gVisor cannot reset the daemon's, and puts it at
/// hundreds of mebibytes, as it counts the whole stack of each thread.
fn is_daemons_peak(kibibytes: c_long) -> bool {
    if !is_gvisor() {
        return false;
    }
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is to a local. All zeroes is a valid `rusage`, and so is what the kernel writes.
    let own = unsafe {
        libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr());
        usage.assume_init()
    };
    kibibytes <= own.ru_maxrss
}
