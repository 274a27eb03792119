//! A workspace with a guard, and ways to set it up and look at it that do not go through the code under test.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    fs,
    io::{self, Read, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicU64, Ordering},
};

use proptest::test_runner::{Config, RngSeed};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tempfile::TempDir;
use thimble_files::{Error, Files, Guard, Operation, path::encode};
use thimble_proto::Reason;
use thimble_proto::v1::{ReadRequest, WriteRequest, WriteResponse};

/// `request!(StatRequest { path: "a" })` converts each field and leaves the others at their defaults.
macro_rules! request {
    ($message:ident { $($field:ident: $value:expr),* $(,)? }) => {
        &thimble_proto::v1::$message { $($field: $value.into(),)* ..Default::default() }
    };
}
pub(crate) use request;

/// Allows the workspace, except that nothing in or named `hidden` may be touched, and in or named `frozen` changed.
pub struct Rules {
    pub allowed: Vec<PathBuf>,
    pub room: AtomicU64,
}

impl Guard for Rules {
    fn allows(&self, access: Operation, path: &Path) -> bool {
        let passes = |name| path.iter().any(|component| component == name);
        self.allowed.iter().any(|allowed| path.starts_with(allowed))
            && !passes("hidden")
            && (access == Operation::Read || !passes("frozen"))
    }

    fn reserve(&self, bytes: u64) -> bool {
        self.room.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |room| room.checked_sub(bytes)).is_ok()
    }
}

pub struct Sandbox {
    _temporary: TempDir,
    /// Holds `workspace`, `state`, and `outside/secret`.
    pub root: PathBuf,
    pub workspace: PathBuf,
    pub files: Files,
    pub guard: Rules,
}

impl Sandbox {
    pub fn new() -> Self {
        // As in the daemon, which makes /proc/self belong to root.
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path().canonicalize().unwrap();
        let workspace = root.join("workspace");
        fs::create_dir(&workspace).unwrap();
        let files = Files::new(workspace.clone(), root.join("state"));
        let guard = Rules { allowed: vec![workspace.clone()], room: u64::MAX.into() };
        let sandbox = Self { _temporary: temporary, root, workspace, files, guard };
        sandbox.put("../outside/secret", "classified");
        sandbox
    }

    pub fn with(files: &[(&str, &str)]) -> Self {
        let sandbox = Self::new();
        for (path, content) in files {
            sandbox.put(path, content);
        }
        sandbox
    }

    pub fn restart(&mut self) {
        self.files = Files::new(self.workspace.clone(), self.root.join("state"));
    }

    pub fn leave_room(&self, bytes: u64) {
        self.guard.room.store(bytes, Ordering::SeqCst);
    }

    pub fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        self.workspace.join(path)
    }

    pub fn shown(&self, path: &str) -> String {
        encode(self.at(path).as_os_str())
    }

    pub fn put(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.at(&path).parent().unwrap()).unwrap();
        fs::write(self.at(path), content).unwrap();
    }

    pub fn link(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        fs::create_dir_all(self.at(&path).parent().unwrap()).unwrap();
        symlink(target, self.at(path)).unwrap();
    }

    pub fn fifo(&self, path: &str) {
        rustix::fs::mkfifoat(rustix::fs::CWD, self.at(path), rustix::fs::Mode::RWXU).unwrap();
    }

    pub fn set_mode(&self, path: impl AsRef<Path>, mode: u32) {
        fs::set_permissions(self.at(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    pub fn mode(&self, path: &str) -> u32 {
        fs::metadata(self.at(path)).unwrap().permissions().mode() & 0o7777
    }

    pub fn tree(&self) -> Tree {
        tree_of(&self.workspace)
    }

    pub fn assert_outside_untouched(&self) {
        assert_eq!(tree_of(&self.root.join("outside")), tree(&[("secret", "classified")]));
    }

    pub fn read(&self, path: &str) -> Result<String, Reason> {
        let reply = self.files.read(&self.guard, &ReadRequest { path: path.into(), ..Default::default() });
        reply.map(|reply| String::from_utf8_lossy(&reply.content).into()).map_err(|error| error.reason())
    }

    pub fn write(&self, path: &str, content: &str) -> Result<WriteResponse, Reason> {
        let request = WriteRequest { path: path.into(), content: content.to_owned().into(), ..Default::default() };
        self.files.write(&self.guard, &request).map_err(|error| error.reason())
    }

    /// Runs a program in the workspace, and returns its output.
    pub fn run(&self, command: &[&str], input: &[u8]) -> Vec<u8> {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input).unwrap();
        io::Seek::rewind(&mut stdin).unwrap();
        let output = Command::new(command[0])
            .args(&command[1..])
            .current_dir(&self.workspace)
            .envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")])
            .env("GIT_CEILING_DIRECTORIES", &self.root)
            .stdin(stdin)
            .stderr(Stdio::piped())
            .output()
            .unwrap();
        let input = String::from_utf8_lossy(&input[..input.len().min(4000)]);
        assert!(output.status.success(), "{command:?}: {}\n{input}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }
}

/// Each file by its content, with `*` in front if it is executable; `-> TARGET` for a link; `/` for an empty directory.
pub type Tree = BTreeMap<String, String>;

pub fn tree(entries: &[(&str, &str)]) -> Tree {
    entries.iter().map(|(path, content)| ((*path).to_owned(), (*content).to_owned())).collect()
}

pub fn tree_of(top: &Path) -> Tree {
    let mut tree = Tree::new();
    for entry in fs::read_dir(top).unwrap().map(Result::unwrap).filter(|entry| entry.file_name() != ".git") {
        let name = encode(&entry.file_name());
        let path = entry.path();
        let meta = entry.metadata().unwrap();
        let description = if meta.is_symlink() {
            format!("-> {}", encode(fs::read_link(path).unwrap().as_os_str()))
        } else if meta.is_file() {
            let content: std::ffi::OsString = std::os::unix::ffi::OsStringExt::from_vec(fs::read(path).unwrap());
            format!("{}{}", if meta.permissions().mode() & 0o100 == 0 { "" } else { "*" }, encode(&content))
        } else if !meta.is_dir() {
            "special".into()
        } else if let inner = tree_of(&path)
            && !inner.is_empty()
        {
            tree.extend(inner.into_iter().map(|(path, content)| (format!("{name}/{path}"), content)));
            continue;
        } else {
            "/".into()
        };
        tree.insert(name, description);
    }
    tree
}

pub fn failure<T: Debug>(outcome: Result<T, Error>) -> Reason {
    outcome.unwrap_err().reason()
}

pub fn sha256(content: impl AsRef<[u8]>) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, content.as_ref()))
}

/// Bytes that do not compress, and that begin with a NUL.
pub fn noise(length: usize) -> Vec<u8> {
    std::iter::successors(Some(1_u64), |state| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1)))
        .map(|state| state.to_be_bytes()[0])
        .take(length)
        .collect()
}

/// A stream that breaks.
pub struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::ConnectionReset.into())
    }
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
