//! What a call can reach.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use proptest::{collection::vec, prelude::*, sample::select};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use thimble_files::path::{decode, encode};
use thimble_proto::Reason;

use crate::sandbox::{Sandbox, failure, request, seeded, tree};

#[test]
fn paths_that_lead_outside_are_denied_whether_or_not_they_exist() {
    let sandbox = Sandbox::with(&[("../workspace-old/file", "old"), ("hidden/file", "x")]);
    sandbox.link("relative", "../outside");
    sandbox.link("a/b/absolute", sandbox.root.join("outside"));
    sandbox.link("chain", "a/b/absolute/secret");
    sandbox.link("dangling", "../outside/new");
    sandbox.link("../outside-loop", "outside-loop");
    for path in [
        "../outside/secret",
        "../outside/missing",
        "../outside/secret/below",
        "../outside-loop",
        "../workspace-old/file",
        "missing/../../outside/secret",
        "relative/secret",
        "relative/missing/deeper",
        "relative/../outside/secret",
        "a/b/absolute/secret",
        "chain",
        "dangling",
        "hidden/file",
        "hidden/missing",
        "..",
        "/",
    ] {
        let outcomes = (sandbox.read(path), sandbox.write(path, "x"));
        assert_eq!(outcomes, (Err(Reason::PolicyDenied), Err(Reason::PolicyDenied)), "{path}");
    }
    sandbox.assert_outside_untouched();
}

#[test]
fn going_up_from_a_denied_name_does_not_tell_what_it_is() {
    let sandbox = Sandbox::with(&[("file", "content")]);
    for name in ["outside", "missing"] {
        assert_eq!(sandbox.read(&format!("../{name}/secret/../../workspace/file")), Ok("content".into()));
    }
}

#[test]
fn links_that_stay_inside_are_read_and_written_through() {
    let sandbox = Sandbox::with(&[("real/file", "one")]);
    sandbox.link("relative", "real/file");
    sandbox.link("venv/absolute", sandbox.at("real"));
    sandbox.link("dangling", "new/file");
    assert_eq!(sandbox.read("venv/absolute/../relative"), Ok("one".into()));
    sandbox.write("relative", "two").unwrap();
    sandbox.write("dangling", "three").unwrap();
    let absolute = format!("-> {}", sandbox.shown("real"));
    let expected = [
        ("dangling", "-> new/file"),
        ("new/file", "three"),
        ("real/file", "two"),
        ("relative", "-> real/file"),
        ("venv/absolute", &absolute),
    ];
    assert_eq!(sandbox.tree(), tree(&expected));
}

#[test]
fn malformed_paths_are_refused() {
    let sandbox = Sandbox::with(&[("file", "")]);
    sandbox.link("loop", "loop");
    let cases = ["loop", "nul\0", &"n".repeat(300), &"d/".repeat(3000), "file/below", "", "missing"];
    let invalid = [Reason::InvalidArgument; 4];
    let others = [Reason::NotADirectory, Reason::NotAFile, Reason::FileNotFound];
    assert_eq!(cases.map(|path| sandbox.read(path).unwrap_err())[..], [&invalid[..], &others].concat());
}

#[test]
fn procfs_and_the_state_directory_are_refused_whatever_the_guard_says() {
    let mut sandbox = Sandbox::with(&[("../state/private", "classified")]);
    sandbox.guard.allowed = vec!["/".into()];
    sandbox.link("self", "/proc/self");
    let through_proc = format!("/proc/self/root{}", sandbox.shown("../outside/secret"));
    for path in ["/proc", "/proc/self/status", "self/status", &through_proc, "../state/private", "../state/missing"] {
        assert_eq!(sandbox.read(path), Err(Reason::PolicyDenied), "{path}");
    }
    fs::rename(sandbox.root.join("state"), sandbox.at("moved")).unwrap();
    assert_eq!(sandbox.read("moved/private"), Err(Reason::PolicyDenied));
    let Sandbox { files, guard, .. } = &sandbox;
    assert_eq!(files.grep(guard, request!(GrepRequest { pattern: "classified" })).unwrap().matches, []);
    let listed = files.list(guard, request!(ListRequest {})).unwrap().entries;
    assert_eq!(listed.into_iter().map(|info| info.path).collect::<Vec<_>>(), [sandbox.shown("self")]);
    assert_eq!(
        failure(files.delete(guard, request!(DeleteRequest { path: "moved", recursive: true }))),
        Reason::PolicyDenied
    );
}

#[test]
fn fifos_and_devices_do_not_hang_a_call() {
    let mut sandbox = Sandbox::new();
    sandbox.guard.allowed.push("/dev/zero".into());
    sandbox.fifo("pipe");
    sandbox.fifo(".gitignore");
    let Sandbox { files, guard, .. } = &sandbox;
    let failures = [
        sandbox.read("pipe").unwrap_err(),
        sandbox.read("/dev/zero").unwrap_err(),
        sandbox.write("pipe", "x").unwrap_err(),
        failure(files.write(guard, request!(WriteRequest { path: "pipe", append: true }))),
        failure(files.edit(guard, request!(EditRequest { path: "pipe", old_text: "x" }))),
        failure(files.download(guard, request!(DownloadRequest { path: "pipe" }), io::sink())),
        failure(files.grep(guard, request!(GrepRequest { path: "pipe", pattern: "x" }))),
        failure(
            files.apply_patch(guard, request!(ApplyPatchRequest { patch: "--- pipe\n+++ pipe\n@@ -0,0 +1 @@\n+x\n" })),
        ),
    ];
    assert_eq!(failures, [Reason::NotAFile; 8]);
    files.grep(guard, request!(GrepRequest { pattern: "x", skip_ignored: true })).unwrap();
    files.observe().unwrap();
    let packed = files.download_directory(guard, request!(DownloadDirectoryRequest {}), io::sink()).unwrap();
    assert_eq!(packed.transfer.unwrap().skipped, [".gitignore", "pipe"]);
}

/// Runs every kind of call on `dir/secret` while `swapped` keeps trading places with a link to `target`.
fn race(swapped: &str, target: &str) {
    let sandbox = Sandbox::with(&[("dir/secret", "public")]);
    sandbox.set_mode("../outside/secret", 0o600);
    sandbox.link("spare", sandbox.root.join(target));
    let mut archive = Vec::new();
    thimble_files::pack(&sandbox.workspace.join("dir"), &mut archive, Default::default()).unwrap();
    let Sandbox { files, guard, .. } = &sandbox;
    let path = "dir/secret";
    let diff = "--- dir/secret\n+++ dir/secret\n@@ -0,0 +1 @@\n+patched\n";
    let stop = AtomicBool::new(false);
    let mut seen = Vec::new();
    thread::scope(|threads| {
        threads.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                let _ = renameat_with(CWD, sandbox.at(swapped), CWD, sandbox.at("spare"), RenameFlags::EXCHANGE);
                // A write may have replaced the link.
                if !sandbox.at(swapped).is_symlink() && !sandbox.at("spare").is_symlink() {
                    let _ = fs::remove_file(sandbox.at("spare"));
                    let _ = std::os::unix::fs::symlink(sandbox.root.join(target), sandbox.at("spare"));
                }
            }
        });
        for _ in 0..400 {
            seen.extend(sandbox.read(path).unwrap_or_default().bytes());
            let _ = files.download_directory(guard, request!(DownloadDirectoryRequest {}), &mut seen);
            let found = files.grep(guard, request!(GrepRequest { pattern: "classified" })).unwrap_or_default();
            seen.extend(found.matches.iter().flat_map(|found| found.line.clone().unwrap_or_default().text));
            let _ = files.chmod(guard, request!(ChmodRequest { path: path, mode: 0o644 }));
            let _ = files.write(guard, request!(WriteRequest { path: path, content: "more", append: true }));
            let _ = files.edit(guard, request!(EditRequest { path: path, old_text: "i", replace_all: true }));
            let _ = files.apply_patch(guard, request!(ApplyPatchRequest { patch: diff }));
            let _ = files.upload_directory(guard, request!(UploadDirectoryRequest { path: "dir" }), &archive[..]);
            let _ =
                files.move_path(guard, request!(MoveRequest { source: path, destination: "taken", overwrite: true }));
            seen.extend(sandbox.read("taken").unwrap_or_default().bytes());
            let _ = sandbox.write(path, "public");
            let _ = files.delete(guard, request!(DeleteRequest { path: path }));
            let _ = sandbox.write(path, "public");
        }
        stop.store(true, Ordering::Relaxed);
    });
    let seen = String::from_utf8_lossy(&seen);
    assert_eq!((seen.contains("public"), seen.contains("classified")), (true, false));
    sandbox.assert_outside_untouched();
    assert_eq!(sandbox.mode("../outside/secret"), 0o600);
}

#[test]
fn a_directory_swapped_for_a_link_during_a_call_leads_nowhere() {
    race("dir", "outside");
}

#[test]
fn a_file_swapped_for_a_link_during_a_call_leads_nowhere() {
    race("dir/secret", "outside/secret");
}

/// Swaps at the worst moment, every time: just after the guard has allowed the path.
#[test]
fn a_link_swapped_in_right_after_the_check_is_not_followed() {
    struct Swapper<'a>(&'a Sandbox, &'a str, &'a str);
    impl thimble_files::Guard for Swapper<'_> {
        fn allows(&self, access: thimble_files::Operation, path: &std::path::Path) -> bool {
            let Self(sandbox, swapped, target) = self;
            if path.ends_with("secret") && !sandbox.at(swapped).is_symlink() {
                fs::rename(sandbox.at(swapped), sandbox.at("moved")).unwrap();
                sandbox.link(swapped, sandbox.root.join(target));
            }
            sandbox.guard.allows(access, path)
        }

        fn reserve(&self, _: u64) -> bool {
            true
        }
    }
    let path = "dir/secret";
    for (swapped, target) in [("dir", "outside"), (path, "outside/secret")] {
        for call in ["read", "chmod", "write", "append", "edit", "delete"] {
            let sandbox = Sandbox::with(&[(path, "public")]);
            let files = &sandbox.files;
            let guard = &Swapper(&sandbox, swapped, target);
            match call {
                "read" => {
                    let content = files.read(guard, request!(ReadRequest { path: path })).unwrap_or_default().content;
                    assert_ne!(content, "classified");
                }
                "chmod" => drop(files.chmod(guard, request!(ChmodRequest { path: path, mode: 0o755 }))),
                "edit" => drop(files.edit(guard, request!(EditRequest { path: path, old_text: "c" }))),
                "delete" => drop(files.delete(guard, request!(DeleteRequest { path: "dir", recursive: true }))),
                _ => drop(
                    files.write(guard, request!(WriteRequest { path: path, content: "x", append: call == "append" })),
                ),
            }
            sandbox.assert_outside_untouched();
        }
    }
}

#[test]
fn odd_names_come_through_unharmed() {
    let sandbox = Sandbox::new();
    let names: [&[u8]; 4] = [b" two words ", b"back\\slash%41", b"caf\xE9", b"line\nbreak"];
    for name in names.map(OsStr::from_bytes) {
        sandbox.write(&encode(name), "x").unwrap();
        assert!(sandbox.at(name).exists());
    }
    let listed = sandbox.files.list(&sandbox.guard, request!(ListRequest {})).unwrap().entries;
    let expected =
        [" two words ", "back\\slash%41", "caf\u{FFFD}E9", "line\nbreak"].map(|name| sandbox.shown("") + name);
    assert_eq!(listed.into_iter().map(|info| info.path).collect::<Vec<_>>(), expected);
}

#[test]
fn an_escape_cannot_spell_a_slash_or_a_dot() {
    assert_eq!(decode("\u{FFFD}2F\u{FFFD}2E\u{FFFD}").as_os_str(), "\u{FFFD}2F\u{FFFD}2E\u{FFFD}");
}

const NAME_PIECES: &[&[u8]] = &[b"E9", b"\xEF\xBF\xBD", b"\xEF", b"\xBF", b"\xC3\xA9", b"/"];

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn every_name_survives_encoding(pieces in vec(select(NAME_PIECES), 0..8)) {
        let name = pieces.concat();
        prop_assert_eq!(decode(&encode(OsStr::from_bytes(&name))).into_os_string(), OsStr::from_bytes(&name));
    }

    #[test]
    fn a_path_leads_where_the_kernel_says(
        paths in vec(vec(select(&["a", "b", "one", "two", "..", "."][..]), 1..4), 3),
    ) {
        let sandbox = Sandbox::with(&[("a/b/file", ""), ("b/a/file", "")]);
        sandbox.link("one", paths[0].join("/"));
        sandbox.link("a/two", sandbox.at(paths[1].join("/")));
        let path = paths[2].join("/");
        if let Ok(real) = sandbox.at(&path).canonicalize() {
            let reply = sandbox.files.stat(&sandbox.guard, request!(StatRequest { path: path }));
            let is_inside = real.starts_with(&sandbox.workspace);
            let expected = if is_inside { Ok(encode(real.as_os_str())) } else { Err(Reason::PolicyDenied) };
            prop_assert_eq!(reply.map(|reply| reply.real_path).map_err(|error| error.reason()), expected);
        }
    }
}
