//! `files`.

use std::io::Read;

use thimble_model::text::visible;
use thimble_proto::v1;

use super::{
    Output, Remote,
    connection::{Options, request},
    output::{self, print_notice, table, time},
    streaming::{Reader, consume_download, copy_to_stdout},
};

#[derive(clap::Args)]
pub struct FileArgs {
    thread: String,
    /// Relative to /workspace
    path: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Search {
    thread: String,
    #[arg(allow_hyphen_values = true)]
    pattern: String,
    #[arg(default_value = ".")]
    path: String,
    /// Leave out .git, and what .gitignore files name
    #[arg(long)]
    skip_ignored: bool,
}

#[derive(clap::Subcommand)]
pub enum Verb {
    Stat(FileArgs),
    Ls {
        thread: String,
        #[arg(default_value = ".")]
        path: String,
    },
    /// Print a file, or some of its lines
    Read {
        #[command(flatten)]
        file: FileArgs,
        /// Lines to skip
        #[arg(long, default_value_t)]
        offset: u64,
        /// Lines to print
        #[arg(long, default_value_t)]
        limit: u64,
    },
    /// Write stdin to a file
    Write {
        #[command(flatten)]
        file: FileArgs,
        #[arg(long)]
        append: bool,
    },
    /// Replace literal text
    Edit {
        #[command(flatten)]
        file: FileArgs,
        #[arg(allow_hyphen_values = true)]
        old: String,
        #[arg(allow_hyphen_values = true)]
        new: String,
        #[arg(long)]
        all: bool,
        /// Refuse unless the file has this hash
        #[arg(long)]
        sha256: Option<String>,
    },
    /// Apply the patch on stdin
    Patch {
        thread: String,
        #[command(flatten)]
        options: Options,
    },
    Glob(Search),
    Grep {
        #[command(flatten)]
        search: Search,
        #[arg(short = 'E', long)]
        regex: bool,
        #[arg(short, long)]
        ignore_case: bool,
        /// Search only the files that match
        #[arg(long)]
        glob: Option<String>,
    },
    Mkdir(FileArgs),
    Mv {
        #[command(flatten)]
        file: FileArgs,
        destination: String,
        #[arg(long)]
        overwrite: bool,
    },
    Chmod {
        #[command(flatten)]
        file: FileArgs,
        /// In octal
        #[arg(value_parser = parse_mode)]
        mode: u32,
    },
    Rm {
        #[command(flatten)]
        file: FileArgs,
        #[arg(short, long)]
        recursive: bool,
    },
    /// Remember the state of the workspace, for `diff`
    Mark {
        thread: String,
        name: Option<String>,
    },
    /// Print the patch since a mark
    Diff {
        thread: String,
        mark: Option<String>,
    },
}

fn parse_mode(text: &str) -> Result<u32, std::num::ParseIntError> {
    u32::from_str_radix(text, 8)
}

/// A request with the thread and the call options of a `FileArgs`.
macro_rules! file_request {
    ($remote:expr, $file:ident, $request:ident { $($fields:tt)* }) => {
        request!($remote, $request { thread: $file.thread, options: Some($file.options.to_proto()), $($fields)* })
    };
}

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<()> {
    let mut api = remote.client.files();
    let output = remote.output;
    match verb {
        Verb::Stat(file) => {
            let request = file_request!(remote, file, StatRequest { path: file.path });
            let response = api.stat(request).await?;
            output.message(response.get_ref(), |found| format_files(found.info.as_slice()))
        }
        Verb::Ls { thread, path } => list(remote, thread, path).await,
        Verb::Read { file, offset, limit } => read(remote, file, offset, limit).await,
        Verb::Write { file, append } => {
            let content = read_stdin()?;
            let request = file_request!(remote, file, WriteRequest { path: file.path, content, append });
            let response = api.write(request).await?;
            output.json_only(response.get_ref())
        }
        Verb::Edit { file, old, new, all, sha256 } => {
            let request = file_request!(
                remote,
                file,
                EditRequest {
                    path: file.path,
                    old_text: old.into(),
                    new_text: new.into(),
                    replace_all: all,
                    expected_sha256: sha256.unwrap_or_default()
                }
            );
            let response = api.edit(request).await?;
            output.json_only(response.get_ref())
        }
        Verb::Patch { thread, options } => {
            let patch = read_stdin()?;
            let request = request!(remote, ApplyPatchRequest { thread, patch, options: Some(options.to_proto()) });
            let response = api.apply_patch(request).await?;
            output.json_only(response.get_ref())
        }
        Verb::Glob(search) => glob(remote, search).await,
        Verb::Grep { search, regex, ignore_case, glob } => {
            let Search { thread, pattern, path, skip_ignored } = search;
            let glob = glob.unwrap_or_default();
            let request =
                request!(remote, GrepRequest { thread, pattern, path, skip_ignored, regex, ignore_case, glob });
            let response = api.grep(request).await?;
            output.message(response.get_ref(), |found| {
                warn_if_truncated(found.truncated);
                format_matches(&found.matches)
            })
        }
        Verb::Mkdir(file) => {
            let request = file_request!(remote, file, MakeDirectoryRequest { path: file.path });
            let response = api.make_directory(request).await?;
            output.json_only(response.get_ref())
        }
        Verb::Mv { file, destination, overwrite } => {
            let request = file_request!(remote, file, MoveRequest { source: file.path, destination, overwrite });
            let response = api.r#move(request).await?;
            output.json_only(response.get_ref())
        }
        Verb::Chmod { file, mode } => {
            let request = file_request!(remote, file, ChmodRequest { path: file.path, mode: Some(mode) });
            let response = api.chmod(request).await?;
            output.json_only(response.get_ref())
        }
        Verb::Rm { file, recursive } => {
            let request = file_request!(remote, file, DeleteRequest { path: file.path, recursive });
            let response = api.delete(request).await?;
            output.json_only(response.get_ref())
        }
        Verb::Mark { thread, name } => {
            let request = request!(remote, MarkRequest { thread, name: name.unwrap_or_default() });
            let response = api.mark(request).await?;
            output.json_only(response.get_ref())
        }
        Verb::Diff { thread, mark } => diff(remote, thread, mark.unwrap_or_default()).await,
    }
}

async fn list(remote: &Remote, thread: String, path: String) -> anyhow::Result<()> {
    let request = request!(remote, ListRequest { thread, path });
    let response = remote.client.files().list(request).await?;
    remote.output.message(response.get_ref(), |found| {
        warn_if_truncated(found.truncated);
        format_files(&found.entries)
    })
}

async fn glob(remote: &Remote, search: Search) -> anyhow::Result<()> {
    let Search { thread, pattern, path, skip_ignored } = search;
    let request = request!(remote, GlobRequest { thread, pattern, path, skip_ignored });
    let response = remote.client.files().glob(request).await?;
    remote.output.message(response.get_ref(), |found| {
        warn_if_truncated(found.truncated);
        format_files(&found.matches)
    })
}

async fn read(remote: &Remote, file: FileArgs, line_offset: u64, line_limit: u64) -> anyhow::Result<()> {
    let mut api = remote.client.files();
    // A whole file is streamed, so that it need not fit in one reply.
    if line_offset == 0 && line_limit == 0 && remote.output == Output::Text {
        let request = file_request!(remote, file, DownloadRequest { path: file.path });
        let parts = api.download(request).await?.into_inner();
        consume_download(parts, |part| &part.data, copy_to_stdout).await?;
        return Ok(());
    }
    let request = file_request!(remote, file, ReadRequest { path: file.path, line_offset, line_limit });
    let response = api.read(request).await?.into_inner();
    if response.truncated {
        print_notice("the lines were cut to fit one reply");
    }
    match remote.output {
        Output::Text => Ok(output::write(&response.content)?),
        Output::Json => remote.output.json_only(&response),
    }
}

async fn diff(remote: &Remote, thread: String, mark: String) -> anyhow::Result<()> {
    let request = request!(remote, DiffRequest { thread, mark });
    let parts = remote.client.files().diff(request).await?.into_inner();
    if remote.output == Output::Json {
        let read_all = |mut data: Reader| {
            let mut patch = Vec::new();
            data.read_to_end(&mut patch)?;
            Ok(patch)
        };
        let (patch, last) = consume_download(parts, |part| &part.data, read_all).await?;
        return remote.output.json_only(&v1::DiffResponse { data: patch.into(), ..last });
    }
    let ((), last) = consume_download(parts, |part| &part.data, copy_to_stdout).await?;
    for path in &last.unreadable {
        print_notice(&format!("{path} could not be read, and is not in the patch"));
    }
    Ok(())
}

fn read_stdin() -> std::io::Result<bytes::Bytes> {
    let mut all = Vec::new();
    std::io::stdin().read_to_end(&mut all)?;
    Ok(all.into())
}

fn warn_if_truncated(truncated: bool) {
    if truncated {
        print_notice("there are more");
    }
}

fn format_files(files: &[v1::FileInfo]) -> String {
    let row = |file: &v1::FileInfo| {
        let path = match file.kind() {
            v1::FileKind::Directory => format!("{}/", file.path),
            v1::FileKind::Symlink => format!("{} -> {}", file.path, file.link_target),
            _ => file.path.clone(),
        };
        [format!("{:04o}", file.mode), file.size.to_string(), time(file.modified_at), path]
    };
    table(["MODE", "SIZE", "MODIFIED", "PATH"], files.iter().map(row))
}

fn format_matches(matches: &[v1::GrepMatch]) -> String {
    let mut lines = Vec::new();
    for found in matches {
        let Some(line) = &found.line else { continue };
        let text = String::from_utf8_lossy(&line.text).replace('\t', "    ");
        lines.push(visible(&format!("{}:{}:{text}", found.path, line.number)));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_marks_directories_and_links() {
        let cases = [(v1::FileKind::File, "a"), (v1::FileKind::Directory, "a/"), (v1::FileKind::Symlink, "a -> b")];
        for (kind, path) in cases {
            let file = v1::FileInfo {
                path: "a".into(),
                kind: kind.into(),
                link_target: "b".into(),
                mode: 0o644,
                size: 7,
                ..Default::default()
            };
            assert_eq!(format_files(&[file]), format!("MODE  SIZE  MODIFIED  PATH\n0644  7               {path}"));
        }
    }
}
