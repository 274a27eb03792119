//! Shields the daemon from the commands, which run as its own user.

use std::{collections::BTreeMap, io, ops::RangeInclusive, sync::LazyLock};

use rustix::process::DumpableBehavior;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen as Width, SeccompCmpOp as Op, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use super::children::{CLEAR_REFS, TAG_PASSWORD, tag_limit};

const DAEMON_PID: u32 = 1;
/// The daemon ignores or handles every other signal.
const UNCATCHABLE_SIGNALS: [u32; 2] = [libc::SIGKILL.unsigned_abs(), libc::SIGSTOP.unsigned_abs()];
/// The same on every architecture that Thimble is built for. The `libc` crate lacks it.
const F_SETSIG: u32 = 10;

/// The rules of each system call. A call matches if all the conditions of one of its rules hold, or if it has no rule.
type Calls = BTreeMap<i64, Vec<SeccompRule>>;

/// Being PID 1 keeps SIGKILL away, being non-dumpable keeps tracers away, and a seccomp filter, which children
/// inherit, keeps them from changing the daemon's limits and scheduling or their own tags.
pub fn protect_self() -> io::Result<()> {
    LazyLock::force(&CLEAR_REFS);
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_no_new_privs(true)?;
    answer_with(libc::EPERM, meddling_calls())
}

/// Does for gVisor what Linux does for any PID 1: keeps SIGKILL and SIGSTOP from the threads with ids up to `last_id`.
/// Call it on the thread that starts commands.
///
/// No filter is needed for `kill(-1)`, which gVisor keeps from PID 1, nor for the daemon's process group, which a
/// command cannot join from its own session.
pub fn shield_threads(last_id: u32) -> io::Result<()> {
    // A descriptor hides its process from the filter. Programs fall back on `kill`, as on any older kernel.
    answer_with(libc::ENOSYS, Ok(Calls::from([(libc::SYS_pidfd_send_signal, Vec::new())])))?;
    // In a PID namespace that a command makes, these ids are its own processes', so it must learn of the failure.
    answer_with(libc::EPERM, uncatchable_signals_to(DAEMON_PID + 1..=last_id))?;
    answer_with(libc::EPERM, uncatchable_signals_on_io())?;
    // These succeed and do nothing, as on Linux. Of two filters that match a call, the later one gives the answer.
    answer_with(0, uncatchable_signals_to(DAEMON_PID..=DAEMON_PID))?;
    answer_with(0, changes_of_own_tag())
}

/// Has the kernel skip these calls and return `errno`, for this thread and all that it starts from now on.
fn answer_with(errno: i32, calls: Result<Calls, BackendError>) -> io::Result<()> {
    let compile = || -> Result<BpfProgram, BackendError> {
        let answer = SeccompAction::Errno(errno.unsigned_abs());
        let architecture = std::env::consts::ARCH.try_into()?;
        SeccompFilter::new(calls?, SeccompAction::Allow, answer, architecture)?.try_into()
    };
    let program = compile().map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(io::Error::other)
}

/// A condition on the 32-bit argument at `index`.
fn int(index: u8, op: Op, value: u32) -> Result<SeccompCondition, BackendError> {
    SeccompCondition::new(index, Width::Dword, op, value.into())
}

/// A condition on the 64-bit argument at `index`.
fn long(index: u8, op: Op, value: u64) -> Result<SeccompCondition, BackendError> {
    SeccompCondition::new(index, Width::Qword, op, value)
}

fn rule(conditions: &[SeccompCondition]) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(conditions.to_vec())
}

fn meddling_calls() -> Result<Calls, BackendError> {
    // prlimit64(pid, resource, new_limit, old_limit), with the password as a fifth argument.
    let sets_limit = long(2, Op::Ne, 0)?;
    let limits_another_process = rule(&[sets_limit.clone(), int(0, Op::Ne, 0)?])?;
    let sets_tag_without_password = rule(&[sets_limit, int(1, Op::Eq, tag_limit())?, long(4, Op::Ne, *TAG_PASSWORD)?])?;
    // setrlimit(resource, limit)
    let sets_tag = rule(&[int(0, Op::Eq, tag_limit())?])?;
    // setpriority(which, who, ..) and ioprio_set(which, who, ..). `which` says whether `who` is a process, a group or a
    // user. For a process it is 0 in the first call, and 1 in the second.
    let which_is_not = |process| rule(&[int(0, Op::Ne, process)?]);
    let who_is_daemon = rule(&[int(1, Op::Eq, DAEMON_PID)?])?;

    let mut calls = Calls::from([
        (libc::SYS_prlimit64, vec![limits_another_process, sets_tag_without_password]),
        (libc::SYS_setrlimit, vec![sets_tag]),
        (libc::SYS_setpriority, vec![which_is_not(0)?, who_is_daemon.clone()]),
        (libc::SYS_ioprio_set, vec![which_is_not(1)?, who_is_daemon]),
    ]);
    // The first argument of each is a PID.
    let scheduling_calls =
        [libc::SYS_sched_setaffinity, libc::SYS_sched_setscheduler, libc::SYS_sched_setparam, libc::SYS_sched_setattr];
    for call in scheduling_calls {
        calls.insert(call, vec![rule(&[int(0, Op::Eq, DAEMON_PID)?])?]);
    }
    Ok(calls)
}

fn uncatchable_signals_to(ids: RangeInclusive<u32>) -> Result<Calls, BackendError> {
    // The first argument of each is the id of a process or a thread. The number is the index of the signal.
    let senders = [
        (libc::SYS_kill, 1),
        (libc::SYS_tkill, 1),
        (libc::SYS_rt_sigqueueinfo, 1),
        (libc::SYS_tgkill, 2),
        (libc::SYS_rt_tgsigqueueinfo, 2),
    ];
    let mut calls = Calls::new();
    for (call, signal_index) in senders {
        for signal in UNCATCHABLE_SIGNALS {
            let conditions =
                [int(0, Op::Ge, *ids.start())?, int(0, Op::Le, *ids.end())?, int(signal_index, Op::Eq, signal)?];
            calls.entry(call).or_default().push(rule(&conditions)?);
        }
    }
    Ok(calls)
}

/// `fcntl(fd, F_SETSIG, signal)` picks the signal that any chosen process gets when the descriptor is ready.
fn uncatchable_signals_on_io() -> Result<Calls, BackendError> {
    let rules = UNCATCHABLE_SIGNALS.iter().map(|&signal| rule(&[int(1, Op::Eq, F_SETSIG)?, int(2, Op::Eq, signal)?]));
    Ok(Calls::from([(libc::SYS_fcntl, rules.collect::<Result<_, _>>()?)]))
}

/// Under gVisor the tag is in the limit that `ulimit -m` sets. No kernel enforces it, but scripts expect to set it.
fn changes_of_own_tag() -> Result<Calls, BackendError> {
    let own_process = int(0, Op::Eq, 0)?;
    let wants_no_old_limit = long(3, Op::Eq, 0)?;
    let lacks_password = long(4, Op::Ne, *TAG_PASSWORD)?;
    let by_prlimit = rule(&[own_process, int(1, Op::Eq, tag_limit())?, wants_no_old_limit, lacks_password])?;
    let by_setrlimit = rule(&[int(0, Op::Eq, tag_limit())?])?;
    Ok(Calls::from([(libc::SYS_prlimit64, vec![by_prlimit]), (libc::SYS_setrlimit, vec![by_setrlimit])]))
}
