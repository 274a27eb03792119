//! Starts a command, once for each request id.

use std::{
    ffi::CString,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::Path,
    sync::Arc,
};

use rustix::fs::{Mode, OFlags};
use thimble_files::{Guard, Operation};
use thimble_proto::{Reason, Result, internal::RunRequest};
use tokio::sync::oneshot;

use super::{Pipe, Process, program::Program, supervise::Supervisor};
use crate::{
    activity::Work,
    sandbox::{Call, blocking},
    sys::{self, Exit, Spawn},
};

/// What the supervisor needs of a child that has started.
pub struct Child {
    pub exit: oneshot::Receiver<Exit>,
    /// Stdout and stderr.
    pub outputs: [Option<Arc<Pipe>>; 2],
    pub stdin: Option<Arc<Pipe>>,
}

/// Returns the process, and whether an earlier call started it.
pub async fn start(call: Call, request: RunRequest) -> Result<(Arc<Process>, bool)> {
    let sandbox = call.sandbox.clone();
    if let Some(process) = sandbox.processes.earlier(&request)? {
        return Ok((process, true));
    }
    let busy = sandbox.activity.begin(Work::Changing)?;
    let observation = if request.report_changes {
        let observer = sandbox.clone();
        let observation = blocking(move || observer.files.observe().map_err(Into::into)).await?;
        if let Some(process) = sandbox.processes.earlier(&request)? {
            return Ok((process, true));
        }
        // A freeze or a restore that began meanwhile could not see this command.
        sandbox.activity.check_open(Work::Changing)?;
        Some(observation)
    } else {
        None
    };

    // Nothing waits from here on, so a second call with this id finds the process.
    check_redirections(&call, &request)?;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let cwd = rustix::fs::open(&request.cwd, flags, Mode::empty())
        .map_err(|error| Reason::FileNotFound.because(format!("cwd: cannot enter {:?}: {error}.", request.cwd)))?;
    let program = Program::of(&request)?;
    let rulesets = sandbox.confinement.rulesets(&call.rules)?;
    if request.require_confinement && rulesets.is_none() {
        return Err(Reason::NoConfinement.because("The policy requires Landlock, which this node's kernel lacks."));
    }
    let process = sandbox.processes.add(&request, &call.context)?;
    let name = program.argv.first().cloned().unwrap_or_default();
    let oom_kills = sandbox.memory.kills();
    let child = spawn(&call, &request, &process, program, &cwd, rulesets.as_deref().map_or(&[], Vec::as_slice));
    let supervisor =
        Supervisor { call, process: process.clone(), observation, confined: rulesets.is_some(), oom_kills, busy };
    supervisor.begin(request, child.map_err(|error| (name, error)));
    Ok((process, false))
}

/// The policy judged these paths by their text. Landlock closes the window after this check, where there is Landlock.
fn check_redirections(call: &Call, request: &RunRequest) -> Result<()> {
    for redirection in request.redirections.iter().filter(|redirection| !redirection.path.starts_with("/dev/")) {
        let path = Path::new(&redirection.path);
        // The file API never enters /proc, where a command may read.
        let real = call.sandbox.files.real_path(path).ok().or_else(|| {
            path.ancestors().find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)))
        });
        let access = if redirection.write { Operation::Write } else { Operation::Read };
        if real.is_some_and(|real| real != Path::new("/dev/null") && !call.allows(access, real.components().as_path()))
        {
            let message =
                format!("{:?} is a link to a place that the policy's file rules do not allow.", redirection.path);
            return Err(Reason::PolicyDenied.because(message));
        }
    }
    Ok(())
}

fn spawn(
    call: &Call,
    request: &RunRequest,
    process: &Process,
    program: Program,
    cwd: &OwnedFd,
    rulesets: &[OwnedFd],
) -> io::Result<Child> {
    let (stdin, outputs, ends) = plumbing(request)?;
    let path = program.locate(Path::new(&request.cwd)).ok_or(io::ErrorKind::NotFound)?;
    let mut spawn = Spawn {
        program: CString::new(path.into_os_string().into_vec())?,
        env: program.env_strings()?,
        argv: program.argv.into_iter().map(CString::new).collect::<Result<_, _>>()?,
        cwd: cwd.as_fd(),
        stdio: ends.each_ref().map(AsFd::as_fd),
        script: program.script.as_ref().map(AsFd::as_fd),
        terminal: request.terminal.is_some(),
        rulesets,
        tag: process.tag,
        // The limit counts every thread of the pod's own user, the daemon's too.
        max_processes: u64::from(call.context.processes) + sys::DAEMON_THREADS,
        max_file_bytes: call.context.disk_bytes,
    };
    let (pid, exit) = match call.sandbox.children.spawn(&spawn) {
        // A script with no #! line, which a shell would read itself.
        Err(error) if error.raw_os_error() == Some(libc::ENOEXEC) => {
            let script = std::mem::replace(&mut spawn.program, c"/bin/sh".into());
            spawn.argv.splice(..1, [c"sh".into(), script]);
            call.sandbox.children.spawn(&spawn)
        }
        outcome => outcome,
    }?;
    process.pid.get_or_init(|| pid);
    if request.terminal.is_some() {
        process.terminal.lock().clone_from(&stdin);
    }
    Ok(Child { exit, outputs, stdin })
}

/// The daemon's ends of stdin and of the outputs, and the child's ends of all three.
type Plumbing = (Option<Arc<Pipe>>, [Option<Arc<Pipe>>; 2], [OwnedFd; 3]);

fn plumbing(request: &RunRequest) -> io::Result<Plumbing> {
    if let Some(size) = request.terminal {
        let (master, slave) = Pipe::terminal(size)?;
        return Ok((Some(master.clone()), [Some(master), None], [slave.try_clone()?, slave.try_clone()?, slave]));
    }
    let (stdin, input) = if request.open_stdin || !request.stdin.is_empty() {
        Pipe::to_child().map(|(pipe, end)| (Some(pipe), end))?
    } else {
        (None, File::open("/dev/null")?.into())
    };
    let ((stdout, output), (stderr, errors)) = (Pipe::from_child()?, Pipe::from_child()?);
    Ok((stdin, [Some(stdout), Some(stderr)], [input, output, errors]))
}
