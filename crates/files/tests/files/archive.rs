//! Directories as tar.

use std::{fs, io::Read, os::unix::fs::MetadataExt};

use proptest::{collection::vec, prelude::*, sample::select};
use tar::EntryType;
use thimble_files::{PackOptions, limits, pack, path::decode, restore, unpack};
use thimble_proto::Reason;
use thimble_proto::v1::Transfer;

use crate::sandbox::{Broken, Sandbox, failure, noise, request, seeded, tree, tree_of};

const KEY: &str = "-----BEGIN PRIVATE KEY-----\nnot really\n-----END PRIVATE KEY-----\n";

/// Writes names as they are, which the `tar` crate's builder would refuse to do. The text is content or a link's
/// target.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (kind, name, text) in entries {
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let target = if is_link { *text } else { "" };
        let content = if is_link { "" } else { *text };
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(*kind);
        header.set_mode(0o4644);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn upload(sandbox: &Sandbox, path: &str, archive: impl Read) -> Result<Transfer, Reason> {
    let reply =
        sandbox.files.upload_directory(&sandbox.guard, request!(UploadDirectoryRequest { path: path }), archive);
    reply.map(|reply| reply.transfer.unwrap()).map_err(|error| error.reason())
}

fn project() -> Sandbox {
    let sandbox = Sandbox::with(&[("bin/run", "#!/bin/sh"), ("empty", ""), ("two words\n", "\u{FEFF}a\r\n")]);
    sandbox.set_mode("bin/run", 0o755);
    sandbox.put(format!("{0}/{0}", "long".repeat(40)), noise(2 * limits::CHUNK_BYTES + 1));
    sandbox.put(decode("caf\u{FFFD}E9"), "latin");
    sandbox.link("bin/python", "/usr/bin/python3");
    sandbox.link("bin/far", format!("../{}", "long".repeat(40)));
    fs::create_dir(sandbox.at("void")).unwrap();
    sandbox
}

#[test]
fn tar_reads_what_is_downloaded() {
    let from = project();
    let to = Sandbox::new();
    let expected = from.tree();
    from.put("hidden/file", "denied");
    let mut archive = Vec::new();
    from.files.download_directory(&from.guard, request!(DownloadDirectoryRequest {}), &mut archive).unwrap();
    to.run(&["tar", "-x"], &archive);
    assert_eq!(to.tree(), expected);
}

#[test]
fn what_tar_writes_is_uploaded_over_what_was_there() {
    let from = project();
    fs::hard_link(from.at("bin/run"), from.at("bin/again")).unwrap();
    fs::File::create(from.at("sparse")).unwrap().set_len(100_000).unwrap();
    for format in [&["--format=gnu", "--sparse"][..], &["--format=posix"]] {
        let to = Sandbox::with(&[("new/empty", "old")]);
        to.link("new/bin/run", "../../../outside/secret");
        upload(&to, "new", &from.run(&[&["tar", "-c"], format, &["."]].concat(), b"")[..]).unwrap();
        assert_eq!(tree_of(&to.at("new")), from.tree());
        to.assert_outside_untouched();
    }
}

#[test]
fn entries_that_escape_are_refused() {
    use EntryType::{Directory, Link, Regular, Symlink};
    let cases: [&[_]; 8] = [
        &[(Regular, "../sibling", "x")],
        &[(Regular, "a/../../../outside/secret", "x")],
        &[(Symlink, "out", "../../outside"), (Regular, "out/secret", "x")],
        &[(Symlink, "up", ".."), (Regular, "up/sibling", "x")],
        &[(Symlink, "up", ".."), (Directory, "up/sibling", "")],
        &[(Regular, "planted/secret", "x")],
        &[(Link, "copy", "../../outside/secret")],
        &[(Regular, "frozen/file", "x")],
    ];
    for entries in cases {
        let sandbox = Sandbox::new();
        sandbox.link("in/planted", "../../outside");
        assert_eq!(upload(&sandbox, "in", &archive(entries)[..]), Err(Reason::PolicyDenied), "{entries:?}");
        assert!(!sandbox.at("sibling").exists());
        sandbox.assert_outside_untouched();
    }
    let sandbox = Sandbox::new();
    let absolute = archive(&[(Regular, &sandbox.shown("file"), "x")]);
    assert_eq!(upload(&sandbox, "", &absolute[..]), Err(Reason::PolicyDenied));
}

#[test]
fn a_local_unpack_skips_outward_links_devices_and_special_bits() {
    use EntryType::{Char, Link, Regular, Symlink};
    let sandbox = Sandbox::with(&[("mine", "private")]);
    let entries = [
        (Regular, "a/file", "x"),
        (Symlink, "a/top", ".."),
        (Symlink, "absolute", "/etc"),
        (Symlink, "sly", "a/top/.."),
        (Symlink, "a/top/shallow", ".."),
        (Link, "copy", "mine"),
        (Char, "device", ""),
    ];
    let skipped = ["absolute", "sly", "a/top/shallow", "copy", "device"].map(String::from).into();
    let expected = Transfer { files: 2, bytes: 1, skipped, skipped_count: 5, ..Default::default() };
    assert_eq!(unpack(&archive(&entries)[..], &sandbox.workspace).unwrap(), expected);
    assert_eq!(sandbox.tree(), tree(&[("a/file", "x"), ("a/top", "-> .."), ("mine", "private")]));
    assert_eq!(sandbox.mode("a/file") & 0o7000, 0);
}

#[test]
fn secrets_are_left_out_on_either_side_unless_asked_for() {
    let account = format!("{{\"private_key\": {KEY:?}}}");
    let quoting = format!("const KEY: &str = {KEY:?};");
    let secrets = [(".env", "A=1"), ("a/.env.local", ""), ("account.json", &account), ("deploy", KEY), ("id_rsa", "")];
    let plain =
        [(".env.example", ""), ("a/.env/bin", ""), ("ca.pem", "-----BEGIN CERTIFICATE-----"), ("key.rs", &quoting)];
    let from = Sandbox::with(&[&secrets[..], &plain].concat());
    let mut everything = Vec::new();
    let mut filtered = Vec::new();
    pack(&from.workspace, &mut everything, PackOptions::default()).unwrap();
    let options = PackOptions { skip_secrets: true, skip_ignored: false, ..PackOptions::default() };
    let packed = pack(&from.workspace, &mut filtered, options).unwrap().transfer;
    assert_eq!(packed.secrets, secrets.map(|(name, _)| name));

    let to = Sandbox::new();
    assert_eq!(upload(&to, "default", &everything[..]), Ok(packed));
    for (path, archive) in [("asked", everything), ("filtered", filtered)] {
        let request = request!(UploadDirectoryRequest { path: path, include_secrets: true });
        to.files.upload_directory(&to.guard, request, &archive[..]).unwrap();
    }
    let trees = ["default", "filtered", "asked"].map(|path| tree_of(&to.at(path)));
    assert_eq!(trees, [tree(&plain), tree(&plain), from.tree()]);
}

#[test]
fn a_gitignore_above_a_local_directory_counts_only_within_a_repository() {
    let sandbox = Sandbox::with(&[(".gitignore", "*.log"), ("sub/a.log", ""), ("sub/a.rs", "")]);
    let options = PackOptions { skip_secrets: false, skip_ignored: true, ..PackOptions::default() };
    let packed = || pack(&sandbox.at("sub"), std::io::sink(), options).unwrap().transfer.files;
    assert_eq!(packed(), 2);
    sandbox.put(".git/HEAD", "");
    assert_eq!(packed(), 1);
}

#[test]
fn an_archive_that_is_not_whole_fails_and_leaves_no_partial_file() {
    let sandbox = Sandbox::with(&[("file", "old")]);
    for name in ["file", "new"] {
        let whole = archive(&[(EntryType::Regular, name, &"x".repeat(1000))]);
        assert_eq!(upload(&sandbox, "", &whole[..600]), Err(Reason::InvalidArgument));
        assert_eq!(upload(&sandbox, "", whole[..600].chain(Broken)), Err(Reason::Interrupted));
        sandbox.leave_room(999);
        assert_eq!(upload(&sandbox, "", &whole[..]), Err(Reason::DiskFull));
        sandbox.leave_room(u64::MAX);
    }
    assert_eq!(upload(&sandbox, "", archive(&[]).chain(Broken)), Err(Reason::Interrupted));
    assert_eq!(upload(&sandbox, "", &[][..]), Err(Reason::InvalidArgument));
    assert_eq!(upload(&sandbox, "", &noise(2000)[..]), Err(Reason::InvalidArgument));
    assert_eq!(sandbox.tree(), tree(&[("file", "old")]));
}

#[test]
fn an_endless_header_is_not_held_in_memory() {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 40);
    header.set_cksum();
    let endless = header.as_bytes().chain(std::io::repeat(b'a'));
    assert_eq!(failure(unpack(endless, &Sandbox::new().workspace)), Reason::InvalidArgument);
}

/// Symbolic links are twice as likely as the others.
fn entry_type() -> impl Strategy<Value = EntryType> {
    use EntryType::{Directory, Link, Regular, Symlink};
    select(&[Regular, Directory, Symlink, Symlink, Link][..])
}

fn short_path() -> impl Strategy<Value = String> {
    vec(select(&["a", "a", "b", "b", ".", "..", "outside", "secret"][..]), 1..4).prop_map(|names| names.join("/"))
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn no_archive_writes_or_links_outside_a_local_directory(
        entries in vec((entry_type(), short_path(), short_path()), 1..8),
    ) {
        let sandbox = Sandbox::new();
        // One at a time, so that a refused entry does not spare the later ones.
        for (kind, name, text) in &entries {
            let _ = unpack(&archive(&[(*kind, name, text)])[..], &sandbox.workspace);
        }
        let mut rest = tree_of(&sandbox.root);
        rest.retain(|path, _| !path.starts_with("workspace"));
        prop_assert_eq!(rest, tree(&[("outside/secret", "classified"), ("state", "/")]));
        for real in sandbox.tree().keys().filter_map(|path| sandbox.at(path).canonicalize().ok()) {
            prop_assert!(real.starts_with(&sandbox.workspace));
        }
    }
}

#[test]
fn a_restore_keeps_modes_and_hard_links_and_leaves_holes() {
    let from = project();
    let to = Sandbox::new();
    from.put("closed/shared", "one file");
    fs::hard_link(from.at("closed/shared"), from.at("void/alias")).unwrap();
    fs::File::create(from.at("holes")).unwrap().set_len(8 << 20).unwrap();
    let modes = [("closed/shared", 0o666), ("holes", 0o660), ("closed", 0o555), ("void", 0o777)];
    for (path, mode) in modes {
        from.set_mode(path, mode);
    }
    let mut archive = Vec::new();
    let options = PackOptions { keep_hard_links: true, ..PackOptions::default() };
    pack(&from.workspace, &mut archive, options).unwrap();
    restore(archive.as_slice(), &to.workspace).unwrap();
    let found = |path| fs::metadata(to.at(path)).unwrap();
    assert_eq!(to.tree(), from.tree());
    assert_eq!(modes.map(|(path, _)| (path, found(path).mode() & 0o777)), modes);
    assert_eq!((found("void/alias").ino(), found("holes").blocks()), (found("closed/shared").ino(), 0));
}

#[test]
fn an_archive_that_must_be_whole_fails_rather_than_leave_a_directory_out() {
    let sandbox = Sandbox::new();
    sandbox.run(&["mkfifo", "pipe"], b"");
    let packed = |must_be_whole| {
        let transfer = pack(&sandbox.workspace, Vec::new(), PackOptions { must_be_whole, ..PackOptions::default() });
        transfer.map(|packed| (packed.transfer.skipped_count, packed.unreadable.len())).map_err(|error| error.reason())
    };
    assert_eq!(packed(true), Ok((1, 0)));
    sandbox.put("d/".repeat(limits::DEPTH) + "file", "deep");
    assert_eq!([packed(false), packed(true)], [Ok((2, 1)), Err(Reason::FilePermission)]);
}

#[test]
fn a_path_longer_than_the_kernel_takes_is_restored() {
    let from = Sandbox::new();
    let to = Sandbox::new();
    let descend =
        |step: &str, last: &str| format!("d=$(printf %0250d 0); for _ in $(seq 20); do {step} cd -P $d; done; {last}");
    from.run(&["bash", "-ec", &descend("mkdir $d;", "echo deep > file")], b"");
    let mut archive = Vec::new();
    pack(&from.workspace, &mut archive, PackOptions::default()).unwrap();
    assert_eq!(restore(archive.as_slice(), &to.workspace).unwrap().bytes, 5);
    to.run(&["bash", "-ec", &descend("", "grep -qx deep file")], b"");
}
