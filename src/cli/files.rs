//! `files`.

use std::io::Read;

use thimble_model::text::visible;
use thimble_proto::v1;

use super::{
    Output, Remote,
    connection::{Options, request},
    copy::{Reader, consume, pour},
    output::{self, remark, table, time},
};

#[derive(clap::Args)]
pub struct Place {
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
    Stat(Place),
    Ls {
        thread: String,
        #[arg(default_value = ".")]
        path: String,
    },
    /// Print a file, or some of its lines
    Read {
        #[command(flatten)]
        place: Place,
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
        place: Place,
        #[arg(long)]
        append: bool,
    },
    /// Replace literal text
    Edit {
        #[command(flatten)]
        place: Place,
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
    Mkdir(Place),
    Mv {
        #[command(flatten)]
        place: Place,
        destination: String,
        #[arg(long)]
        overwrite: bool,
    },
    Chmod {
        #[command(flatten)]
        place: Place,
        /// In octal
        #[arg(value_parser = |text: &str| u32::from_str_radix(text, 8))]
        mode: u32,
    },
    Rm {
        #[command(flatten)]
        place: Place,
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

fn show(files: &[v1::FileInfo], truncated: bool) -> String {
    if truncated {
        remark("there are more");
    }
    let suffix = |file: &v1::FileInfo| match file.kind() {
        v1::FileKind::Directory => "/".to_owned(),
        v1::FileKind::Symlink => format!(" -> {}", file.link_target),
        _ => String::new(),
    };
    table(
        ["MODE", "SIZE", "MODIFIED", "PATH"],
        files.iter().map(|file| {
            [
                format!("{:04o}", file.mode),
                file.size.to_string(),
                time(file.modified_at),
                file.path.clone() + &suffix(file),
            ]
        }),
    )
}

fn show_matches(found: &v1::GrepResponse) -> String {
    if found.truncated {
        remark("there are more");
    }
    let line = |found: &v1::GrepMatch| {
        found.line.as_ref().map(|line| {
            visible(&format!(
                "{}:{}:{}",
                found.path,
                line.number,
                String::from_utf8_lossy(&line.text).replace('\t', "    ")
            ))
        })
    };
    found.matches.iter().filter_map(line).collect::<Vec<_>>().join("\n")
}

fn stdin() -> std::io::Result<bytes::Bytes> {
    let mut all = Vec::new();
    std::io::stdin().read_to_end(&mut all).map(|_| all.into())
}

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<()> {
    let (mut api, format) = (remote.client.files(), remote.output);
    macro_rules! at {
        ($place:ident, $request:ident { $($fields:tt)* }) => {
            request!(remote, $request { thread: $place.thread, options: Some($place.options.wire()), $($fields)* })
        };
    }
    macro_rules! quietly {
        ($call:expr) => {
            format.message($call.await?.get_ref(), |_| String::new())
        };
    }
    let to_stdout = |data| pour(data, std::io::stdout());
    match verb {
        Verb::Stat(place) => format
            .message(api.stat(at!(place, StatRequest { path: place.path })).await?.get_ref(), |found| {
                show(found.info.as_slice(), false)
            }),
        Verb::Ls { thread, path } => format
            .message(api.list(request!(remote, ListRequest { thread, path })).await?.get_ref(), |found| {
                show(&found.entries, found.truncated)
            }),
        Verb::Read { place, offset: 0, limit: 0 } if format == Output::Text => consume(
            api.download(at!(place, DownloadRequest { path: place.path })).await?.into_inner(),
            |part| &part.data,
            to_stdout,
        )
        .await
        .map(drop),
        Verb::Read { place, offset, limit } => {
            let part = api
                .read(at!(place, ReadRequest { path: place.path, line_offset: offset, line_limit: limit }))
                .await?
                .into_inner();
            if part.truncated {
                remark("the lines were cut to fit one reply");
            }
            if format == Output::Text {
                Ok(output::write(&part.content)?)
            } else {
                format.message(&part, |_| String::new())
            }
        }
        Verb::Write { place, append } => {
            quietly!(api.write(at!(place, WriteRequest { path: place.path, content: stdin()?, append })))
        }
        Verb::Edit { place, old, new, all, sha256 } => {
            let (old_text, new_text, expected_sha256) = (old.into(), new.into(), sha256.unwrap_or_default());
            quietly!(api.edit(at!(
                place,
                EditRequest { path: place.path, old_text, new_text, replace_all: all, expected_sha256 }
            )))
        }
        Verb::Patch { thread, options } => quietly!(api.apply_patch(request!(
            remote,
            ApplyPatchRequest { thread, patch: stdin()?, options: Some(options.wire()) }
        ))),
        Verb::Glob(Search { thread, pattern, path, skip_ignored }) => format.message(
            api.glob(request!(remote, GlobRequest { thread, pattern, path, skip_ignored })).await?.get_ref(),
            |found| show(&found.matches, found.truncated),
        ),
        Verb::Grep { search: Search { thread, pattern, path, skip_ignored }, regex, ignore_case, glob } => {
            let request = request!(
                remote,
                GrepRequest { thread, pattern, path, skip_ignored, regex, ignore_case, glob: glob.unwrap_or_default() }
            );
            format.message(api.grep(request).await?.get_ref(), show_matches)
        }
        Verb::Mkdir(place) => quietly!(api.make_directory(at!(place, MakeDirectoryRequest { path: place.path }))),
        Verb::Mv { place, destination, overwrite } => {
            quietly!(api.r#move(at!(place, MoveRequest { source: place.path, destination, overwrite })))
        }
        Verb::Chmod { place, mode } => {
            quietly!(api.chmod(at!(place, ChmodRequest { path: place.path, mode: Some(mode) })))
        }
        Verb::Rm { place, recursive } => {
            quietly!(api.delete(at!(place, DeleteRequest { path: place.path, recursive })))
        }
        Verb::Mark { thread, name } => {
            quietly!(api.mark(request!(remote, MarkRequest { thread, name: name.unwrap_or_default() })))
        }
        Verb::Diff { thread, mark } => {
            let parts =
                api.diff(request!(remote, DiffRequest { thread, mark: mark.unwrap_or_default() })).await?.into_inner();
            if remote.output == Output::Json {
                let whole = |mut data: Reader| {
                    let mut patch = Vec::new();
                    Ok(data.read_to_end(&mut patch).map(|_| patch)?)
                };
                let (patch, last) = consume(parts, |part| &part.data, whole).await?;
                return remote.output.message(&v1::DiffResponse { data: patch.into(), ..last }, |_| String::new());
            }
            let ((), last) = consume(parts, |part| &part.data, to_stdout).await?;
            last.unreadable
                .iter()
                .for_each(|path| remark(&format!("{path} could not be read, and is not in the patch")));
            Ok(())
        }
    }
}
