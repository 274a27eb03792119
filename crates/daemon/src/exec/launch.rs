//! Starts a command, once for each request id.

use std::{
    ffi::CString,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{Mode, OFlags};
use thimble_files::{Guard, Operation};
use thimble_proto::{Reason, Result, internal::RunRequest};
use tokio::time::Instant;

use super::{
    program::Program,
    supervise::{Child, StartFailure, Supervisor},
};
use crate::{
    activity::Work,
    fault::blocking,
    journal::CallKind,
    process::{Pipe, Process},
    sandbox::Call,
    sys::Spawn,
    threads,
};

pub struct Started {
    pub process: Arc<Process>,
    /// An earlier call with the same request id started the process.
    pub replayed: bool,
}

pub async fn start(call: Call, request: RunRequest, kind: CallKind) -> Result<Started> {
    let sandbox = call.sandbox.clone();
    if let Some(process) = sandbox.processes.find_by_request_id(&request)? {
        return Ok(Started { process, replayed: true });
    }
    let work_guard = sandbox.activity.begin(Work::Writing)?;
    let journal_guard = sandbox.journal.begin(kind, &request.process_id, &request.display);
    let observation = if request.report_changes {
        let observer = sandbox.clone();
        let observation = blocking(move || observer.files.observe().map_err(Into::into)).await?;
        if let Some(process) = sandbox.processes.find_by_request_id(&request)? {
            return Ok(Started { process, replayed: true });
        }
        // A freeze or a restore that began meanwhile could not see this command.
        sandbox.activity.check_accepts(Work::Writing)?;
        Some(observation)
    } else {
        None
    };

    // There is no `await` from here on, so a second call with this id cannot run before the process is in the table.
    check_redirections(&call, &request)?;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let cwd = rustix::fs::open(&request.cwd, flags, Mode::empty())
        .map_err(|error| Reason::FileNotFound.because(format!("cwd: cannot enter {:?}: {error}.", request.cwd)))?;
    let program = Program::from_request(&request)?;
    let rulesets = sandbox.confinement.rulesets(&call.rules)?;
    if request.require_confinement && rulesets.is_none() {
        return Err(Reason::NoConfinement.because("The policy requires Landlock, which this node's kernel lacks."));
    }
    let process = sandbox.processes.add(&request, &call.context)?;
    let name = program.argv.first().cloned().unwrap_or_default();
    let oom_kills_before = sandbox.memory.oom_kills();
    let ruleset_fds = rulesets.as_deref().map_or(&[][..], Vec::as_slice);
    let started_at = Instant::now();
    let child = spawn(&call, &request, &process, program, &cwd, ruleset_fds);
    let supervisor = Supervisor {
        call,
        process: process.clone(),
        observation,
        confined: rulesets.is_some(),
        oom_kills_before,
        started_at,
        work_guard,
        journal_guard,
    };
    supervisor.begin(request, child.map_err(|error| StartFailure { name, error }));
    Ok(Started { process, replayed: false })
}

/// The policy judged the paths of redirections by their text, so this checks where their links lead. A link can still
/// be swapped after the check: Landlock covers that, where the kernel has it.
fn check_redirections(call: &Call, request: &RunRequest) -> Result<()> {
    for redirection in request.redirections.iter().filter(|redirection| !redirection.path.starts_with("/dev/")) {
        let path = Path::new(&redirection.path);
        // The file API never enters /proc, where a command may read.
        let real = call.sandbox.files.real_path(path).ok().or_else(|| canonicalize_existing_part(path));
        let Some(real) = real else { continue };
        let access = if redirection.write { Operation::Write } else { Operation::Read };
        if real != Path::new("/dev/null") && !call.allows(access, real.components().as_path()) {
            let message =
                format!("{:?} is a link to a place that the policy's file rules do not allow.", redirection.path);
            return Err(Reason::PolicyDenied.because(message));
        }
    }
    Ok(())
}

/// Resolves the links in as much of `path` as exists, and appends the rest.
fn canonicalize_existing_part(path: &Path) -> Option<PathBuf> {
    path.ancestors().find_map(|ancestor| {
        let real_ancestor = ancestor.canonicalize().ok()?;
        Some(real_ancestor.join(path.strip_prefix(ancestor).ok()?))
    })
}

fn spawn(
    call: &Call,
    request: &RunRequest,
    process: &Process,
    program: Program,
    cwd: &OwnedFd,
    rulesets: &[OwnedFd],
) -> io::Result<Child> {
    let Stdio { stdin, outputs, child_ends } = open_stdio(request)?;
    let path = program.locate(Path::new(&request.cwd)).ok_or(io::ErrorKind::NotFound)?;
    let mut spawn = Spawn {
        program: CString::new(path.into_os_string().into_vec())?,
        env: program.env_strings()?,
        argv: program.argv.into_iter().map(CString::new).collect::<Result<_, _>>()?,
        cwd: cwd.as_fd(),
        stdio: child_ends.each_ref().map(AsFd::as_fd),
        script: program.script.as_ref().map(AsFd::as_fd),
        terminal: request.terminal.is_some(),
        rulesets,
        tag: process.tag,
        // The limit counts every thread of the pod's own user, the daemon's too.
        max_processes: u64::from(call.context.processes) + threads::own_count(),
        max_file_bytes: call.context.disk_bytes,
    };
    let mut spawned = call.sandbox.children.spawn(&spawn);
    if spawned.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOEXEC)) {
        // The file is a script with no #! line. Run it with sh, as a shell would.
        let script = std::mem::replace(&mut spawn.program, c"/bin/sh".into());
        spawn.argv.splice(..1, [c"sh".into(), script]);
        spawned = call.sandbox.children.spawn(&spawn);
    }
    let (pid, exit) = spawned?;
    process.set_pid(pid);
    if request.terminal.is_some() {
        process.set_terminal(stdin.clone());
    }
    Ok(Child { exit, outputs, stdin })
}

/// Both ends of a child's standard streams.
struct Stdio {
    /// The daemon's end, if there is any input.
    stdin: Option<Arc<Pipe>>,
    /// The daemon's ends of stdout and stderr. A terminal carries both on the first.
    outputs: [Option<Arc<Pipe>>; 2],
    child_ends: [OwnedFd; 3],
}

fn open_stdio(request: &RunRequest) -> io::Result<Stdio> {
    if let Some(size) = request.terminal {
        let (master, slave) = Pipe::terminal(size)?;
        let child_ends = [slave.try_clone()?, slave.try_clone()?, slave];
        return Ok(Stdio { stdin: Some(master.clone()), outputs: [Some(master), None], child_ends });
    }
    let mut stdin = None;
    let child_stdin = if request.open_stdin || !request.stdin.is_empty() {
        let (pipe, child_end) = Pipe::to_child()?;
        stdin = Some(pipe);
        child_end
    } else {
        File::open("/dev/null")?.into()
    };
    let (stdout, child_stdout) = Pipe::from_child()?;
    let (stderr, child_stderr) = Pipe::from_child()?;
    Ok(Stdio { stdin, outputs: [Some(stdout), Some(stderr)], child_ends: [child_stdin, child_stdout, child_stderr] })
}
