//! Turns a request into the program, arguments and environment of `execve`.

use std::{
    collections::BTreeMap,
    ffi::{CString, OsString},
    fs::{self, File},
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{LazyLock, OnceLock},
};

use rustix::fs::{Access, MemfdFlags, SealFlags};
use thimble_proto::{
    Reason, Result,
    internal::RunRequest,
    pod::{EGRESS_CA, STATE_DIR, TRUST_DIR},
};

use crate::{fault::fault, sys};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Linux refuses a single argument of 128 KiB.
const MAX_INLINE_SCRIPT: usize = 100 << 10;
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];
const BUNDLE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];
/// Variables with these prefixes describe the cluster, and commands do not get them.
const HIDDEN_PREFIXES: [&str; 2] = ["THIMBLE_", "KUBERNETES_"];

/// The image's variables without the hidden ones, and a default `PATH` if the image sets none.
static IMAGE_ENV: LazyLock<BTreeMap<OsString, OsString>> = LazyLock::new(|| {
    let mut env = BTreeMap::from([("PATH".into(), DEFAULT_PATH.into())]);
    for (name, value) in std::env::vars_os() {
        let is_hidden = HIDDEN_PREFIXES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix));
        if !is_hidden {
            env.insert(name, value);
        }
    }
    env
});
/// Never looked up in a request's PATH, where a command could have put its own.
static BASH: LazyLock<Option<&str>> = LazyLock::new(|| {
    ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"].into_iter().find(|path| is_executable(Path::new(path)))
});

pub struct Program {
    pub argv: Vec<String>,
    pub env: BTreeMap<OsString, OsString>,
    /// The script, if it is too long for an argument.
    pub script: Option<File>,
}

impl Program {
    pub fn from_request(request: &RunRequest) -> Result<Self> {
        let mut env = IMAGE_ENV.clone();
        env.insert("PWD".into(), request.cwd.clone().into());
        if request.terminal.is_some() {
            env.insert("TERM".into(), "xterm-256color".into());
        }
        if request.trust_proxy {
            let bundle = ca_bundle().map_err(fault)?;
            env.extend(BUNDLE_VARIABLES.map(|name| (name.into(), bundle.clone().into())));
        }
        env.extend(request.env.iter().map(|(name, value)| (name.into(), value.into())));
        if !request.argv.is_empty() {
            return Ok(Self { argv: request.argv.clone(), env, script: None });
        }
        let mut argv: Vec<String> = shell(request.needs_bash)?.into_iter().map(str::to_owned).collect();
        if request.script.len() <= MAX_INLINE_SCRIPT {
            argv.extend(["-c".into(), "--".into(), request.script.clone()]);
            return Ok(Self { argv, env, script: None });
        }
        argv.push(format!("/proc/self/fd/{}", sys::SCRIPT_FD));
        let script = sealed_file(&request.script).map_err(fault)?;
        Ok(Self { argv, env, script: Some(script) })
    }

    /// The file that `argv[0]` means, as a shell would find it.
    pub fn locate(&self, cwd: &Path) -> Option<PathBuf> {
        let name = self.argv.first()?;
        if name.contains('/') {
            return Some(name.into());
        }
        let directories = std::env::split_paths(self.env.get(&OsString::from("PATH"))?);
        directories.map(|directory| cwd.join(directory).join(name)).find(|path| is_executable(path))
    }

    /// The environment as `NAME=value` strings.
    pub fn env_strings(&self) -> io::Result<Vec<CString>> {
        let mut strings = Vec::with_capacity(self.env.len());
        for (name, value) in &self.env {
            let assignment = [name.as_bytes(), value.as_bytes()].join(&b'=');
            strings.push(CString::new(assignment)?);
        }
        Ok(strings)
    }
}

fn shell(needs_bash: bool) -> Result<Vec<&'static str>> {
    match *BASH {
        Some(bash) => Ok(vec![bash, "--noprofile", "--norc"]),
        None if !needs_bash && is_executable(Path::new("/bin/sh")) => Ok(vec!["/bin/sh"]),
        None => Err(Reason::NoShell.because(
            "This command needs bash, which the sandbox's image lacks. Send plain commands, or POSIX sh syntax if \
             the image has /bin/sh.",
        )),
    }
}

fn is_executable(path: &Path) -> bool {
    rustix::fs::access(path, Access::EXEC_OK).is_ok() && path.is_file()
}

/// Sealed, so that no other command can change the script after it was judged.
fn sealed_file(script: &str) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("script", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(script.as_bytes())?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// A file with the image's CA certificates and the proxy's. It needs both, because most of [`BUNDLE_VARIABLES`] replace
/// the system's certificates rather than add to them.
fn ca_bundle() -> io::Result<PathBuf> {
    static WRITTEN: OnceLock<PathBuf> = OnceLock::new();
    if let Some(path) = WRITTEN.get() {
        return Ok(path.clone());
    }
    let system = SYSTEM_BUNDLES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default();
    let mut file = tempfile::NamedTempFile::new_in(STATE_DIR)?;
    let proxy = fs::read(Path::new(TRUST_DIR).join(EGRESS_CA))?;
    file.write_all(&[system, proxy].join(&b'\n'))?;
    let path = Path::new(STATE_DIR).join("ca-bundle.crt");
    file.persist(&path)?;
    Ok(WRITTEN.get_or_init(|| path).clone())
}
