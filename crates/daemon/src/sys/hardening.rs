//! Shields the daemon from the commands, which run as its own user.

use std::{collections::BTreeMap, io, sync::LazyLock};

use rustix::process::DumpableBehavior;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen as Width, SeccompCmpOp as Op, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::children::{CLEAR_REFS, TAG_LIMIT, TAG_PASSWORD};

const DAEMON_PID: u32 = 1;

/// Being PID 1 keeps SIGKILL away, being non-dumpable keeps tracers away, and a seccomp filter, which children
/// inherit, keeps them from changing the daemon's limits and scheduling or their own tags.
pub fn protect_self() -> io::Result<()> {
    LazyLock::force(&CLEAR_REFS);
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_no_new_privs(true)?;
    let program = filter().map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(io::Error::other)
}

fn filter() -> Result<BpfProgram, seccompiler::BackendError> {
    // Conditions on the argument at `index`. A call is refused if all the conditions of one of its rules hold.
    let int = |index, op, value: u32| SeccompCondition::new(index, Width::Dword, op, value.into());
    let long = |index, op, value| SeccompCondition::new(index, Width::Qword, op, value);
    let rule = |conditions: &[SeccompCondition]| SeccompRule::new(conditions.to_vec());
    // prlimit64(pid, resource, new_limit, old_limit), with the password as a fifth argument.
    let sets_limit = long(2, Op::Ne, 0)?;
    let limits_another_process = rule(&[sets_limit.clone(), int(0, Op::Ne, 0)?])?;
    let sets_tag_without_password = rule(&[sets_limit, int(1, Op::Eq, TAG_LIMIT)?, long(4, Op::Ne, *TAG_PASSWORD)?])?;
    // setrlimit(resource, limit)
    let sets_tag = rule(&[int(0, Op::Eq, TAG_LIMIT)?])?;
    // setpriority(which, who, ..) and ioprio_set(which, who, ..). `which` says whether `who` is a process, a group or a
    // user. For a process it is 0 in the first call, and 1 in the second.
    let which_is_not = |process| rule(&[int(0, Op::Ne, process)?]);
    let who_is_daemon = rule(&[int(1, Op::Eq, DAEMON_PID)?])?;

    let mut refused = BTreeMap::from([
        (libc::SYS_prlimit64, vec![limits_another_process, sets_tag_without_password]),
        (libc::SYS_setrlimit, vec![sets_tag]),
        (libc::SYS_setpriority, vec![which_is_not(0)?, who_is_daemon.clone()]),
        (libc::SYS_ioprio_set, vec![which_is_not(1)?, who_is_daemon]),
    ]);
    // The first argument of each is a PID.
    let scheduling_calls =
        [libc::SYS_sched_setaffinity, libc::SYS_sched_setscheduler, libc::SYS_sched_setparam, libc::SYS_sched_setattr];
    for call in scheduling_calls {
        refused.insert(call, vec![rule(&[int(0, Op::Eq, DAEMON_PID)?])?]);
    }
    let refusal = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(refused, SeccompAction::Allow, refusal, architecture)?.try_into()
}
