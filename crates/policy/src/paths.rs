//! Paths as text. Where links lead is the daemon's concern.

use std::rc::Rc;

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/sandbox";

const MAX_DIRECTORIES: usize = 16;
const MAX_PATH_BYTES: usize = 4096;

/// The absolute path that `path` names from `directory`, without `.`, `..` or repeated slashes.
pub fn resolve(directory: &str, path: &str) -> String {
    let start = if path.starts_with('/') { "" } else { directory };
    let mut resolved = String::with_capacity(start.len() + path.len() + 1);
    for name in start.split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => resolved.truncate(resolved.rfind('/').unwrap_or(0)),
            name => resolved.extend(["/", name]),
        }
    }
    if resolved.is_empty() { "/".to_owned() } else { resolved }
}

/// Whether `path` is `directory` or lies under it. Both are resolved.
pub fn is_within(path: &str, directory: &str) -> bool {
    directory == "/" || path.strip_prefix(directory).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn contains_dot_dot(path: &str) -> bool {
    path.split('/').any(|name| name == "..")
}

/// The path with a leading `~` or `~/` replaced by the home directory. `None` if it has neither.
pub fn expand_home(path: &str) -> Option<String> {
    let rest = path.strip_prefix('~')?;
    (rest.is_empty() || rest.starts_with('/')).then(|| format!("{HOME}{rest}"))
}

/// Resolves a path written in a policy, where `~` is the home directory.
pub fn from_policy(path: &str) -> Result<String, String> {
    if contains_dot_dot(path) {
        return Err(format!("the path {path:?} must not contain `..`"));
    }
    match expand_home(path) {
        Some(in_home) => Ok(resolve("/", &in_home)),
        None if path.starts_with('/') || path.starts_with("**") => Ok(resolve("/", path)),
        None => Err(format!("the path {path:?} must start with `/` or `~/`")),
    }
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A resolved path or, with `or_below`, any one at or under it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub path: String,
    pub or_below: bool,
}

/// The directories that a command may start in. `None` when it could be any.
#[derive(Clone, Debug, PartialEq)]
pub struct Directories(Option<Rc<[Place]>>);

impl Directories {
    pub const UNKNOWN: Self = Self(None);

    /// Too many places, or one that is too long, count as unknown.
    pub fn of(places: Option<Vec<Place>>) -> Self {
        let Some(mut places) = places else { return Self::UNKNOWN };
        places.sort();
        places.dedup();
        if places.len() > MAX_DIRECTORIES || places.iter().any(|place| place.path.len() > MAX_PATH_BYTES) {
            return Self::UNKNOWN;
        }
        Self(Some(Rc::from(places)))
    }

    pub fn exactly(path: &str) -> Self {
        Self::of(Self::UNKNOWN.resolve(path))
    }

    pub fn merge(&self, other: &Self) -> Self {
        if self == other {
            return self.clone();
        }
        let Some(left) = self.0.as_deref() else { return Self::UNKNOWN };
        let Some(right) = other.0.as_deref() else { return Self::UNKNOWN };
        Self::of(Some([left, right].concat()))
    }

    /// The directory, if it is known exactly.
    pub fn only(&self) -> Option<&str> {
        if let [Place { path, or_below: false }] = self.0.as_deref()? { Some(path) } else { None }
    }

    /// The most bytes that resolving one path copies from here.
    pub fn size(&self) -> usize {
        self.0.iter().flat_map(|places| places.iter()).map(|place| place.path.len()).sum()
    }

    /// Everywhere that `path` can lead from these directories. `None` if it could be anywhere.
    pub fn resolve(&self, path: &str) -> Option<Vec<Place>> {
        if path.starts_with('/') {
            return Some(vec![Place { path: resolve("/", path), or_below: false }]);
        }
        let from = |start: &Place| match start {
            Place { or_below: true, .. } => (!contains_dot_dot(path)).then(|| start.clone()),
            Place { or_below: false, path: start } => Some(Place { path: resolve(start, path), or_below: false }),
        };
        self.0.as_deref()?.iter().map(from).collect()
    }
}
