//! Archive format 2, with the chunks kept in memory.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use proptest::{collection::vec, prelude::*, sample::select};
use thimble_files::chunked::{
    Cache, ChunkId, Chunks, Restorer, RootDifference, ScanOptions, Scanner, TarWriter, chunks_of, compare,
};
use thimble_proto::internal::{Part, Root, transfer_reply::Found, transfer_request::Put};

use crate::sandbox::{Sandbox, noise, seeded};

const KIB: usize = 1 << 10;
/// A scan rereads files that are newer than this, and so could not be misled by its cache.
const UNTIL_TIMES_ARE_TRUSTED: Duration = Duration::from_millis(60);

fn spawn(job: Box<dyn FnOnce() + Send>) {
    std::thread::spawn(job);
}

/// A store, and the daemon's cache for one directory.
#[derive(Default)]
struct Saves {
    chunks: HashMap<ChunkId, Bytes>,
    cache: Cache,
}

impl Saves {
    fn save(&mut self, top: &Path) -> Vec<Part> {
        let stored = self.chunks.keys().copied().collect();
        let options = ScanOptions { stored, must_be_whole: true, reread: false, mapped_inodes: HashSet::new(), spawn };
        let mut parts = Vec::new();
        let mut take = |found: Found| {
            for chunk in found.listings.into_iter().chain(found.contents) {
                assert!(self.chunks.insert(ChunkId::of(&chunk), chunk).is_none(), "a stored chunk was sent again");
            }
            parts.extend(found.parts);
            Ok(())
        };
        let mut scanner = Scanner::new(&self.cache, options, SystemTime::now(), &mut take);
        scanner.scan_root(Root::Workspace, top).unwrap();
        self.cache = scanner.finish().unwrap().cache;
        parts
    }

    fn bytes(&self) -> usize {
        self.chunks.values().map(Bytes::len).sum()
    }

    fn fetch(&self, ids: Vec<ChunkId>) -> Chunks<'_> {
        Box::new(ids.into_iter().map(|id| Ok(self.chunks[&id].clone())))
    }

    /// Changes a directory that holds the files of `from` into those of `to`. Returns the paths that it names.
    fn restore(&mut self, top: &Path, from: &[Part], to: &[Part]) -> Vec<String> {
        let mut difference = compare(from, to, &|ids| self.fetch(ids)).unwrap();
        let RootDifference { root, removed, written } = difference.roots.remove(0);
        let mut restorer = Restorer::new(root, top, spawn).unwrap();
        for path in removed {
            restorer.remove(&path).unwrap();
        }
        for (part, only) in written {
            let mut chunks = self.fetch(chunks_of(&part).collect());
            let listing = chunks.next().unwrap().unwrap();
            restorer.put(&Put { part: Some(part), listing, only }, &mut chunks).unwrap();
        }
        self.cache.extend(restorer.finish().unwrap());
        difference.changes.paths.into_iter().map(|changed| changed.path).collect()
    }

    fn export(&self, parts: &[Part]) -> thimble_proto::Result<Vec<u8>> {
        let mut tar = Vec::new();
        let mut writer = TarWriter::new(&mut tar);
        writer.add_parts(parts.iter(), &|ids| self.fetch(ids))?;
        writer.finish()?;
        Ok(tar)
    }
}

/// All that an archive keeps of each path: its mode, time, content or text, and the first name of its inode.
fn inventory(top: &Path) -> BTreeMap<PathBuf, (u32, i64, i64, String, PathBuf)> {
    let mut paths = Vec::new();
    let mut directories = vec![top.to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
            directories.extend(entry.file_type().unwrap().is_dir().then(|| entry.path()));
            paths.push(entry.path());
        }
    }
    paths.sort();
    let mut first_names = HashMap::new();
    let describe = |path: PathBuf| {
        let meta = path.symlink_metadata().unwrap();
        let relative = path.strip_prefix(top).unwrap().to_owned();
        let content = match fs::read_link(&path) {
            Ok(target) => target.display().to_string(),
            Err(_) if meta.is_file() => ChunkId::of(&fs::read(&path).unwrap()).to_string(),
            Err(_) => String::new(),
        };
        let first_name = first_names.entry(meta.ino()).or_insert(relative.clone()).clone();
        (relative, (meta.mode(), meta.mtime(), meta.mtime_nsec(), content, first_name))
    };
    paths.into_iter().map(describe).collect()
}

#[derive(Clone, Debug)]
enum Edit {
    Write(usize, u8),
    /// Changes a byte, and puts the file's time back.
    Tamper,
    Append(usize),
    Truncate(u64),
    Directory,
    /// Many small files, so that the directory takes several parts.
    Crowd,
    Symlink(String),
    HardLink(String),
    Rename(String),
    Chmod(u32),
    Touch(i64),
    Remove,
}

fn path() -> impl Strategy<Value = String> {
    vec(select(["a", "a.b", "b", "é \n"].as_slice()), 1..4).prop_map(|names| names.join("/"))
}

fn edit() -> impl Strategy<Value = Edit> {
    let size = || select([0, 1, 700, 100 * KIB, 256 * KIB, 256 * KIB + 1, 900 * KIB].as_slice());
    prop_oneof![
        4 => (size(), any::<u8>()).prop_map(|(size, salt)| Edit::Write(size, salt)),
        1 => Just(Edit::Tamper),
        1 => size().prop_map(Edit::Append),
        1 => size().prop_map(|size| Edit::Truncate(2 * size as u64)),
        1 => Just(Edit::Directory),
        1 => Just(Edit::Crowd),
        1 => path().prop_map(Edit::Symlink),
        3 => path().prop_map(Edit::HardLink),
        1 => path().prop_map(Edit::Rename),
        1 => select([0o700, 0o755, 0o777].as_slice()).prop_map(Edit::Chmod),
        1 => (-1_i64 << 58..1 << 60).prop_map(Edit::Touch),
        2 => Just(Edit::Remove),
    ]
}

/// Follows no link, and makes room for the path by removing what is in its way.
fn apply(top: &Path, relative: &str, edit: &Edit, content: &[u8]) -> std::io::Result<()> {
    let path = top.join(relative);
    let remove = |path: &Path| fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    let mut parents: Vec<_> = path.ancestors().skip(1).take_while(|parent| *parent != top).collect();
    while let Some(parent) = parents.pop() {
        if !parent.symlink_metadata().is_ok_and(|meta| meta.is_dir()) {
            let _ = remove(parent);
            fs::create_dir(parent)?;
        }
    }
    if path.is_symlink() {
        return remove(&path);
    }
    let is_plain = |other: &str| top.join(other).canonicalize().is_ok_and(|real| real == top.join(other));
    let open = || File::options().write(true).open(&path);
    match edit {
        Edit::Write(size, salt) => {
            let _ = fs::remove_dir_all(&path);
            fs::write(&path, &content[usize::from(*salt)..][..*size])
        }
        Edit::Tamper => {
            let before = path.metadata()?;
            open()?.write_all_at(b"!", before.len() / 2)?;
            open()?.set_modified(before.modified()?)
        }
        Edit::Append(size) => open()?.write_all_at(&content[..*size], path.metadata()?.len()),
        Edit::Truncate(size) => open()?.set_len(*size),
        Edit::Directory => fs::create_dir(&path),
        Edit::Crowd => {
            fs::create_dir(&path)?;
            (0..150).try_for_each(|number| fs::write(path.join(number.to_string()), &content[number..][..4 * KIB]))
        }
        Edit::Symlink(target) => symlink(target, &path),
        Edit::HardLink(other) if is_plain(other) => fs::hard_link(top.join(other), &path),
        Edit::Rename(other) if is_plain(other) => fs::rename(top.join(other), &path),
        Edit::HardLink(_) | Edit::Rename(_) => Ok(()),
        Edit::Chmod(mode) => fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(*mode)),
        Edit::Touch(nanos) => {
            let distance = Duration::from_nanos(nanos.unsigned_abs());
            let time = if *nanos < 0 { SystemTime::UNIX_EPOCH - distance } else { SystemTime::UNIX_EPOCH + distance };
            File::open(&path)?.set_modified(time)
        }
        Edit::Remove => remove(&path),
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    /// Each step edits the files or returns to an earlier point, and then saves.
    #[test]
    fn every_point_of_a_random_history_comes_back_exactly(
        steps in vec((vec((path(), edit()), 1..10), any::<prop::sample::Index>(), any::<bool>()), 2..7),
    ) {
        let content = noise(1000 * KIB);
        let sandbox = Sandbox::new();
        let top = &sandbox.workspace.canonicalize().unwrap();
        let mut saves = Saves::default();
        let mut points = vec![(Vec::new(), inventory(top))];
        for (edits, earlier, undoes) in steps {
            for (relative, edit) in &edits {
                // Many make no sense where they fall.
                let _ = apply(top, relative, edit, &content);
            }
            std::thread::sleep(UNTIL_TIMES_ARE_TRUSTED);
            let current = saves.save(top);
            points.push((current.clone(), inventory(top)));
            if undoes {
                let (parts, expected) = earlier.get(&points);
                saves.restore(top, &current, parts);
                prop_assert_eq!(&inventory(top), expected);
                prop_assert_eq!(&saves.save(top), parts);
            }
        }
        for (parts, expected) in &points {
            let fresh = Sandbox::new();
            saves.restore(&fresh.workspace, &[], parts);
            prop_assert_eq!(&inventory(&fresh.workspace), expected);
        }
        let (parts, expected) = &points[points.len() - 1];
        let untarred = Sandbox::new();
        untarred.run(&["tar", "-xp", "--warning=no-timestamp"], &saves.export(parts).unwrap());
        prop_assert_eq!(&inventory(&untarred.workspace), expected);
    }
}

/// Twelve megabytes that do not compress, half of them in small files.
fn project() -> Sandbox {
    let sandbox = Sandbox::new();
    let content = noise(12_000 * KIB);
    let (large, small) = content.split_at(6000 * KIB);
    sandbox.put("data/large", large);
    for (number, content) in small.chunks(4 * KIB).enumerate() {
        sandbox.put(format!("src/{}/{number}", number / 50), content);
    }
    sandbox
}

#[test]
fn a_small_change_stores_little_wherever_it_falls() {
    let sandbox = project();
    let mut saves = Saves::default();
    let first = saves.save(&sandbox.workspace);
    let whole = saves.bytes();
    assert_eq!((saves.save(&sandbox.workspace), saves.bytes()), (first, whole));

    let large = fs::read(sandbox.at("data/large")).unwrap();
    let changes: [(&str, &dyn Fn(), usize); 5] = [
        ("an edit", &|| sandbox.put("src/12/600", "edited"), 1024),
        ("a new file before all others", &|| sandbox.put("src/0/!", "new"), 1024),
        ("an append", &|| sandbox.put("data/large", [&large[..], b"more"].concat()), 520),
        ("an insertion", &|| sandbox.put("data/large", [b"more", &large[..]].concat()), 1040),
        ("a renamed directory", &|| fs::rename(sandbox.at("src"), sandbox.at("lib")).unwrap(), 1024),
    ];
    for (what, change, at_most) in changes {
        let before = saves.bytes();
        change();
        saves.save(&sandbox.workspace);
        assert!((1..at_most * KIB).contains(&(saves.bytes() - before)), "{what} stored {}", saves.bytes() - before);
    }
}

#[test]
fn a_write_that_keeps_a_files_size_and_time_is_saved() {
    let sandbox = project();
    let top = &sandbox.workspace.canonicalize().unwrap();
    let mut saves = Saves::default();
    for path in ["src/12/600", "data/large"] {
        std::thread::sleep(UNTIL_TIMES_ARE_TRUSTED);
        let before = saves.save(top);
        apply(top, path, &Edit::Tamper, &[]).unwrap();
        std::thread::sleep(UNTIL_TIMES_ARE_TRUSTED);
        let after = saves.save(top);
        assert_eq!(saves.restore(top, &after, &before), [format!("/workspace/{path}")]);
    }
}

#[test]
fn an_undo_names_and_touches_only_what_differs() {
    let sandbox = project();
    let mut saves = Saves::default();
    let before = saves.save(&sandbox.workspace);
    let neighbour = || fs::metadata(sandbox.at("src/12/601")).map(|meta| (meta.ino(), meta.ctime_nsec())).unwrap();
    let untouched = neighbour();
    sandbox.put("src/12/600", "edited");
    sandbox.put("new/file", "");
    fs::remove_file(sandbox.at("src/3/150")).unwrap();
    let after = saves.save(&sandbox.workspace);
    let named = saves.restore(&sandbox.workspace, &after, &before);
    assert_eq!(named, ["/workspace/new/file", "/workspace/src/12/600", "/workspace/src/3/150"]);
    assert_eq!(neighbour(), untouched);
}

#[test]
fn a_tar_is_refused_rather_than_written_with_an_entry_below_a_link() {
    let mut saves = Saves::default();
    let with_link = Sandbox::new();
    with_link.link("a", "/etc");
    let link = saves.save(&with_link.workspace);
    let with_file = Sandbox::new();
    with_file.put("a/large", noise(300 * KIB));
    let file = saves.save(&with_file.workspace).pop().unwrap();

    let crafted = [link[0].clone(), file];
    assert!(saves.export(&crafted).unwrap_err().message.contains("lies in no directory"));
}
