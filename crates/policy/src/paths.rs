//! Paths as text. Where links lead is the daemon's concern.

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/sandbox";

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

pub fn climbs(path: &str) -> bool {
    path.split('/').any(|name| name == "..")
}

/// Resolves a path written in a policy, where `~` is the home directory.
pub fn from_policy(path: &str) -> Result<String, String> {
    match path.strip_prefix('~') {
        _ if climbs(path) => Err(format!("the path {path:?} must not contain `..`")),
        Some(rest) if rest.is_empty() || rest.starts_with('/') => Ok(resolve(HOME, rest.trim_start_matches('/'))),
        None if path.starts_with('/') || path.starts_with("**") => Ok(resolve("/", path)),
        _ => Err(format!("the path {path:?} must start with `/` or `~/`")),
    }
}
