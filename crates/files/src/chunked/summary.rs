//! A short list that covers any number of changes, by naming a directory in place of all that changed in it.

use thimble_proto::v1::{ChangeKind, ChangedPaths, changed_paths::Path};

const MAX_PATHS: usize = 200;
const MAX_PATH_BYTES: usize = 512;

#[derive(Default)]
pub(super) struct Summary {
    pub changes: ChangedPaths,
    /// Whether the last path is a directory that stands for changes in it, and not only for itself.
    is_last_collapsed: bool,
}

impl Summary {
    /// Takes absolute paths in the order of a walk, with a slash after a directory's.
    pub fn add(&mut self, path: String, kind: ChangeKind) {
        self.changes.count += 1;
        let paths = &mut self.changes.paths;
        if let Some(last) = paths.last_mut().filter(|last| last.path.ends_with('/') && path.starts_with(&last.path)) {
            if self.is_last_collapsed {
                last.set_kind(common_kind(last.kind(), kind));
                return;
            }
            // What is in the directory says more than the directory does.
            paths.pop();
        }
        let directory = directory_in_place_of(&path).map(str::to_owned);
        self.is_last_collapsed = directory.is_some();
        let path = directory.unwrap_or(path);
        paths.push(Path { path, kind: kind.into() });
        if paths.len() > MAX_PATHS {
            self.collapse();
        }
    }

    /// Collapses the deepest directory that holds more than half of the list.
    fn collapse(&mut self) {
        let paths = &mut self.changes.paths;
        let shared = paths.iter().zip(&paths[MAX_PATHS / 2..]).map(|(first, last)| common_directory(first, last));
        let directory = shared.max_by_key(|directory| directory.len()).unwrap_or("/").to_owned();
        let is_inside = |changed: &Path| changed.path.starts_with(&directory);
        let start = paths.iter().position(is_inside).unwrap_or_default();
        let end = start + paths[start..].iter().take_while(|changed| is_inside(changed)).count();
        let kind = paths[start..end].iter().map(Path::kind).reduce(common_kind).unwrap_or_default();
        self.is_last_collapsed |= end == paths.len();
        paths.splice(start..end, [Path { path: directory, kind: kind.into() }]);
    }
}

/// For a path that is too long to list, or that is one of git's own, which would crowd out the project's.
fn directory_in_place_of(path: &str) -> Option<&str> {
    const GIT: &str = "/.git/";
    let in_git = path.find(GIT).map(|start| start + GIT.len());
    let too_long = (path.len() > MAX_PATH_BYTES).then_some(MAX_PATH_BYTES);
    in_git.into_iter().chain(too_long).min().map(|bytes| directory_within(path, bytes))
}

fn common_kind(left: ChangeKind, right: ChangeKind) -> ChangeKind {
    if left == right { left } else { ChangeKind::Modified }
}

fn common_directory<'a>(left: &'a Path, right: &Path) -> &'a str {
    let common_bytes = left.path.bytes().zip(right.path.bytes()).take_while(|(left, right)| left == right).count();
    directory_within(&left.path, common_bytes)
}

/// The deepest directory of a path that its first so many bytes name, with its slash.
fn directory_within(path: &str, bytes: usize) -> &str {
    let slash = memchr::memrchr(b'/', &path.as_bytes()[..bytes]);
    slash.map_or("/", |slash| &path[..=slash])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summarize(paths: impl IntoIterator<Item = String>) -> (Vec<String>, u64) {
        let mut summary = Summary::default();
        for path in paths {
            summary.add(path, ChangeKind::Created);
        }
        (summary.changes.paths.into_iter().map(|changed| changed.path).collect(), summary.changes.count)
    }

    #[test]
    fn a_directory_is_listed_only_if_nothing_in_it_is() {
        let paths = ["/w/a/", "/w/a/file", "/w/empty/", "/w/z"].map(String::from);
        assert_eq!(summarize(paths.clone()), (paths[1..].to_vec(), 4));
    }

    #[test]
    fn a_crowded_directory_stands_for_its_files_and_hides_no_others() {
        let crowd = (0..30_000).map(|number| format!("/w/modules/{:03}/{number}", number / 40));
        let paths = std::iter::once("/w/a/b".to_owned()).chain(crowd).chain(["/w/src/main".to_owned()]);
        assert_eq!(summarize(paths), (["/w/a/b", "/w/modules/", "/w/src/main"].map(String::from).into(), 30_002));
    }

    #[test]
    fn a_repositorys_own_files_are_one_entry() {
        let paths = ["/w/.git/HEAD", "/w/.git/objects/", "/w/.git/objects/1", "/w/.gitignore"].map(String::from);
        assert_eq!(summarize(paths), (["/w/.git/", "/w/.gitignore"].map(String::from).into(), 4));
    }

    #[test]
    fn a_very_long_path_is_covered_by_a_directory_above_it() {
        let directory = format!("/w/{}/", "é".repeat(200));
        let paths = ["x", "y"].map(|letter| format!("{directory}{}", letter.repeat(200)));
        assert_eq!(summarize(paths), (vec![directory], 2));
    }
}
