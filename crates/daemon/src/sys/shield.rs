//! Shields the daemon from the commands, which run as its own user.

use std::{collections::BTreeMap, io, sync::LazyLock};

use rustix::process::DumpableBehavior;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen as Width, SeccompCmpOp as Op, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::children::{PEAK_RESET, TAG_LIMIT, TAG_PASSWORD};

/// Being PID 1 keeps SIGKILL away, being non-dumpable keeps tracers away, and a seccomp filter, which children
/// inherit, keeps them from changing the daemon's limits and scheduling or their own tags.
pub fn protect_self() -> io::Result<()> {
    LazyLock::force(&PEAK_RESET);
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_no_new_privs(true)?;
    seccompiler::apply_filter(&filter().map_err(io::Error::other)?).map_err(io::Error::other)
}

fn filter() -> Result<BpfProgram, seccompiler::BackendError> {
    let int = |index, op, value: u32| SeccompCondition::new(index, Width::Dword, op, value.into());
    let long = |index, op, value| SeccompCondition::new(index, Width::Qword, op, value);
    let rule = |conditions: &[SeccompCondition]| SeccompRule::new(conditions.to_vec());
    let sets_limit = long(2, Op::Ne, 0)?;
    let mut refused = BTreeMap::from([
        (
            libc::SYS_prlimit64,
            vec![
                rule(&[sets_limit.clone(), int(0, Op::Ne, 0)?])?,
                rule(&[sets_limit, int(1, Op::Eq, TAG_LIMIT)?, long(4, Op::Ne, *TAG_PASSWORD)?])?,
            ],
        ),
        (libc::SYS_setrlimit, vec![rule(&[int(0, Op::Eq, TAG_LIMIT)?])?]),
        // The first argument says whether the second is a process (0 here, 1 below), a group or a user.
        (libc::SYS_setpriority, vec![rule(&[int(0, Op::Ne, 0)?])?, rule(&[int(1, Op::Eq, 1)?])?]),
        (libc::SYS_ioprio_set, vec![rule(&[int(0, Op::Ne, 1)?])?, rule(&[int(1, Op::Eq, 1)?])?]),
    ]);
    for call in
        [libc::SYS_sched_setaffinity, libc::SYS_sched_setscheduler, libc::SYS_sched_setparam, libc::SYS_sched_setattr]
    {
        refused.insert(call, vec![rule(&[int(0, Op::Eq, 1)?])?]);
    }
    let refusal = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    SeccompFilter::new(refused, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?.try_into()
}
