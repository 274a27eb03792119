//! Times the calls that have speed targets, each beside the tool that it is measured against.
//!
//! `cargo run --release -p thimble-files --example speed`. It needs `rg` and `tar`, and 2 GiB of temporary space.

use std::{
    error::Error,
    fmt::Write as _,
    fs::{self, File},
    hint::black_box,
    io::{self, Read, Write},
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use thimble_files::{Files, Guard, Operation};
use thimble_proto::v1::{GrepRequest, UploadDirectoryRequest, UploadRequest};

type Outcome = Result<(), Box<dyn Error>>;

struct Inside<'a>(&'a Path);

impl Guard for Inside<'_> {
    fn allows(&self, _: Operation, path: &Path) -> bool {
        path.starts_with(self.0)
    }

    fn reserve(&self, _: u64) -> bool {
        true
    }
}

fn main() -> Outcome {
    let temporary = tempfile::tempdir()?;
    let root = &temporary.path().canonicalize()?;
    let guard = &Inside(root);
    let files = Files::new(root.join("large"), root.join("state"));
    let at = |name: &str| root.join(name).display().to_string();
    let run = |program: &str, arguments: &[&str]| -> Outcome {
        let status = Command::new(program).args(arguments).current_dir(root).stdout(Stdio::null()).status()?;
        if status.success() { Ok(()) } else { Err(format!("{program} failed").into()) }
    };

    make_tree(&root.join("large"), 10_000, 20_000)?;
    let grep = GrepRequest { pattern: "needle".into(), ..GrepRequest::default() };
    time("grep, 200 MB in 10,000 files", |_| Ok(files.grep(guard, &grep).map(drop)?))?;
    time("  rg -nF --no-ignore", |_| run("rg", &["-nF", "--no-ignore", "needle", "large"]))?;
    time("observe that tree, first", |round| {
        Ok(Files::new(root.join("large"), root.join(format!("state{round}"))).observe().map(drop)?)
    })?;
    time("observe that tree, again", |_| Ok(files.observe().map(drop)?))?;

    make_tree(&root.join("small"), 5000, 1000)?;
    run("tar", &["-cf", "small.tar", "small"])?;
    time("unpack 5,000 files of 1 kB", |round| {
        let request = UploadDirectoryRequest { path: at(&format!("ours{round}")), ..UploadDirectoryRequest::default() };
        Ok(files.upload_directory(guard, &request, File::open(root.join("small.tar"))?).map(drop)?)
    })?;
    time("  tar -x", |round| run("tar", &["-xf", "small.tar", &format!("--one-top-level=theirs{round}")]))?;

    let content = vec![7; 256 << 20];
    time("upload 256 MiB", |_| {
        let request = UploadRequest { path: at("blob"), ..UploadRequest::default() };
        files.upload(guard, &request, content.as_slice())?;
        Ok(fs::remove_file(root.join("blob"))?)
    })?;
    time("  hash it and write it", |_| {
        black_box(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &content));
        File::create(root.join("blob"))?.write_all(&content)?;
        Ok(fs::remove_file(root.join("blob"))?)
    })
}

fn make_tree(top: &Path, count: usize, size: u64) -> Outcome {
    let mut lines = String::new();
    for line in 0..size / 30 {
        writeln!(lines, "    let value_{line} = compute(input, {line});")?;
    }
    for index in 0..count {
        let directory = top.join(format!("module{}/part{}", index % 20, index % 200));
        fs::create_dir_all(&directory)?;
        let first_line = format!("// {} {index}\n", if index % 100 == 0 { "needle" } else { "hay" });
        let mut content = first_line.as_bytes().chain(lines.as_bytes()).take(size);
        io::copy(&mut content, &mut File::create(directory.join(format!("file{index}.rs")))?)?;
    }
    Ok(())
}

/// Prints the median of five rounds.
fn time(name: &str, mut work: impl FnMut(usize) -> Outcome) -> Outcome {
    let mut times = Vec::new();
    for round in 0..5 {
        let start = Instant::now();
        work(round)?;
        times.push(start.elapsed());
    }
    times.sort();
    println!("{name:32}{:6} ms", times[2].as_millis());
    Ok(())
}
