//! Visiting a tree depth first, in order of name, without following links.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Read},
    iter,
    path::{Path, PathBuf},
    sync::Arc,
    vec,
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::{ConfineError, Dir, Kind, Scope};
use crate::{Operation, limits};

/// A name that the guard has allowed.
pub(crate) struct Entry {
    pub dir: Arc<Dir>,
    pub name: OsString,
    /// As the directory listed it. It may have changed since.
    pub kind: Kind,
    /// From the top of the walk.
    pub relative: PathBuf,
}

impl Entry {
    pub fn real_path(&self) -> PathBuf {
        join(self.dir.path(), &self.name)
    }
}

/// `Path::join` would allocate twice, which shows in a walk of many files.
fn join(directory: &Path, name: &OsStr) -> PathBuf {
    let mut path = PathBuf::with_capacity(directory.as_os_str().len() + 1 + name.len());
    path.push(directory);
    path.push(name);
    path
}

/// Yields a directory before its entries. What the guard denies is neither yielded nor entered.
pub(crate) struct Walk<'a> {
    scope: &'a Scope<'a>,
    access: Operation,
    levels: Vec<Level>,
    /// The directory that was yielded last, which is listed only if the caller does not skip it.
    next_level: Option<(Arc<Dir>, PathBuf)>,
    /// The rules of the directories above the top, outermost first. `None` if nothing is to be ignored.
    outer_rules: Option<Vec<IgnoreFile>>,
    visited: usize,
    /// The directories that could not be listed, from the top of the walk. The top is among them if the walk gave up.
    pub unreadable: Vec<PathBuf>,
    /// Whether anything was left out because it is denied.
    pub saw_denied: bool,
}

struct Level {
    dir: Arc<Dir>,
    relative: PathBuf,
    entries: vec::IntoIter<(OsString, Kind)>,
    rules: Option<IgnoreFile>,
}

impl<'a> Walk<'a> {
    pub fn new(scope: &'a Scope<'a>, top: Arc<Dir>, access: Operation) -> Self {
        Self {
            scope,
            access,
            levels: Vec::new(),
            next_level: Some((top, PathBuf::new())),
            outer_rules: None,
            visited: 0,
            unreadable: Vec::new(),
            saw_denied: false,
        }
    }

    /// A walk for reading. With `skip_ignored` it leaves out `.git` and what `.gitignore` files name. Those above `top`
    /// count too, up to the root of its repository or, outside a repository, up to `project`.
    pub fn reading(scope: &'a Scope<'a>, top: Arc<Dir>, skip_ignored: bool, project: &Path) -> Self {
        let outer_rules = skip_ignored.then(|| {
            let upward = || iter::successors(Some(&top), |dir| dir.parent());
            let repository = upward().find(|dir| dir.stat(".git".as_ref()).is_ok());
            let ceiling = repository.map_or(project, |dir| dir.path());
            let above = upward().skip(1).take_while(|dir| dir.path().starts_with(ceiling));
            let mut rules: Vec<_> = above.filter_map(|dir| IgnoreFile::read(scope, dir)).collect();
            rules.reverse();
            rules
        });
        Self { outer_rules, ..Self::new(scope, top, Operation::Read) }
    }

    /// A walk that leaves out `.git` and what the `.gitignore` files at or below the top name.
    pub fn tracked(scope: &'a Scope<'a>, top: Arc<Dir>) -> Self {
        Self { outer_rules: Some(Vec::new()), ..Self::new(scope, top, Operation::Read) }
    }

    /// Does not enter the directory that was yielded last.
    pub fn skip_directory(&mut self) {
        self.next_level = None;
    }

    fn descend(&mut self, dir: Arc<Dir>, relative: PathBuf) {
        let Ok(entries) = dir.entries() else {
            self.unreadable.push(relative);
            return;
        };
        let has_rules = self.outer_rules.is_some() && entries.iter().any(|(name, _)| name == IgnoreFile::FILE);
        let rules = if has_rules { IgnoreFile::read(self.scope, &dir) } else { None };
        self.levels.push(Level { dir, relative, entries: entries.into_iter(), rules });
    }

    fn is_ignored(&self, entry: &Entry, real_path: &Path) -> bool {
        let Some(outer_rules) = &self.outer_rules else { return false };
        if entry.name == ".git" {
            return true;
        }
        let inner_rules = self.levels.iter().filter_map(|level| level.rules.as_ref());
        // The innermost file that has a matching line decides.
        let mut innermost_first = outer_rules.iter().chain(inner_rules).rev();
        innermost_first.find_map(|rules| rules.ignores(real_path, entry.kind)).unwrap_or(false)
    }

    /// Whether to yield the entry. A directory is also opened, to be listed next.
    fn admit(&mut self, entry: &Entry) -> bool {
        let real_path = entry.real_path();
        if self.is_ignored(entry, &real_path) {
            return false;
        }
        if !self.scope.allows(self.access, &real_path) {
            self.saw_denied = true;
            return false;
        }
        if entry.kind == Kind::Directory {
            match entry.dir.enter(&entry.name) {
                Ok(dir) => self.next_level = Some((dir, entry.relative.clone())),
                Err(error) if ConfineError::of(&error) == Some(ConfineError::Reserved) => {
                    self.saw_denied = true;
                    return false;
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => return false,
                Err(_) => self.unreadable.push(entry.relative.clone()),
            }
        }
        true
    }
}

impl Iterator for Walk<'_> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        if let Some((dir, relative)) = self.next_level.take() {
            self.descend(dir, relative);
        }
        loop {
            let level = self.levels.last_mut()?;
            let Some((name, kind)) = level.entries.next() else {
                self.levels.pop();
                continue;
            };
            let entry = Entry { dir: level.dir.clone(), relative: join(&level.relative, &name), name, kind };
            self.visited += 1;
            if self.visited > limits::TREE_ENTRIES || self.unreadable.len() > limits::UNREADABLE_DIRECTORIES {
                self.levels.clear();
                self.unreadable.push(PathBuf::new());
            } else if self.admit(&entry) {
                return Some(entry);
            }
        }
    }
}

/// One `.gitignore` file.
struct IgnoreFile {
    base: PathBuf,
    patterns: Gitignore,
}

impl IgnoreFile {
    const FILE: &'static str = ".gitignore";

    fn read(scope: &Scope, dir: &Dir) -> Option<Self> {
        if !scope.allows(Operation::Read, &dir.path().join(Self::FILE)) {
            return None;
        }
        let (file, meta) = dir.open_file(Self::FILE.as_ref()).ok()?;
        if meta.size() > limits::GITIGNORE_BYTES as u64 {
            return None;
        }
        let mut content = Vec::new();
        file.take(meta.size()).read_to_end(&mut content).ok()?;
        let mut builder = GitignoreBuilder::new(".");
        for line in String::from_utf8_lossy(&content).trim_start_matches('\u{FEFF}').lines() {
            // A malformed line matches nothing, as in git.
            let _ = builder.add_line(None, line);
        }
        Some(Self { base: dir.path().to_owned(), patterns: builder.build().ok()? })
    }

    /// `None` if no line of this file matches the path.
    fn ignores(&self, real_path: &Path, kind: Kind) -> Option<bool> {
        let relative = real_path.strip_prefix(&self.base).ok()?;
        let matched = self.patterns.matched(relative, kind == Kind::Directory);
        if matched.is_none() { None } else { Some(matched.is_ignore()) }
    }
}
