//! Redirections, and options that work like them.

use super::{
    Fact,
    state::State,
    walker::{Input, WalkResult, Walker},
};
use crate::{
    Operation,
    arg::Arg,
    paths::{Place, is_within},
    programs::list_contains,
    syntax::{Access, Redirect, Target, Word},
};

/// Bash opens a socket for these, whatever the file system holds.
const SOCKETS: [&str; 2] = ["/dev/tcp", "/dev/udp"];
/// Names here lead to whatever the process has open, or to its directory.
const INDIRECT_PATHS: [&str; 5] = ["/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr", "/proc"];

impl Walker {
    pub fn redirects(&mut self, redirects: &[Redirect], state: &mut State) -> WalkResult<()> {
        for Redirect { descriptor, target } in redirects {
            let is_stdin = *descriptor == 0;
            let input = match target {
                Target::File(access, word) => {
                    self.descriptors.crossed |= is_stdin != (*access == Access::Read);
                    self.file(*access, word, state)?
                }
                Target::Duplicate(source) => {
                    self.descriptors.crossed |= is_stdin != (*source == 0);
                    Input::Unknown
                }
                Target::Close => Input::Nothing,
                Target::HereDocument(body) => match body.get() {
                    Some(body) => self.text_input(body, state)?,
                    None => Input::Nothing,
                },
                Target::HereString(word) => self.text_input(word, state)?,
            };
            if is_stdin {
                self.input = input;
            }
        }
        Ok(())
    }

    fn text_input(&mut self, word: &Word, state: &mut State) -> WalkResult<Input> {
        Ok(Input::Text(self.one_word(word, state)?.text.into()))
    }

    fn file(&mut self, access: Access, word: &Word, state: &mut State) -> WalkResult<Input> {
        let mut targets = self.words(std::slice::from_ref(word), state)?;
        // Bash refuses any other number of words; a POSIX shell takes them as one.
        let target = match targets.pop() {
            Some(only) if targets.is_empty() => only,
            Some(_) | None => Arg::unknown(),
        };
        let may_be_socket = |socket: &&str| {
            target.could_have(&format!("{socket}/"), "")
                && (target.text.starts_with('/') || target.places(&state.cwd).is_none())
        };
        if SOCKETS.iter().any(|socket| is_within(&target.text, socket) || may_be_socket(socket)) {
            self.undecidable(target.to_string(), "the redirection could open a network connection");
        }
        let operations: &[_] = match access {
            Access::Read => &[Operation::Read],
            Access::Write | Access::Append | Access::Overwrite => &[Operation::Write],
            Access::ReadWrite => &[Operation::Read, Operation::Write],
        };
        for operation in operations {
            self.open(*operation, &target, state)?;
        }
        Ok(if target.is("/dev/null") { Input::Nothing } else { Input::Unknown })
    }

    /// Records a file operation for each place that `target` can name.
    pub fn open(&mut self, operation: Operation, target: &Arg, state: &State) -> WalkResult<()> {
        let streams = if operation == Operation::Read {
            "/dev/stdin /dev/fd/0"
        } else {
            "/dev/stdout /dev/stderr /dev/fd/1 /dev/fd/2"
        };
        if target.literal().is_some_and(|path| list_contains(streams, path)) {
            self.descriptors.reopened = true;
            return Ok(());
        }
        if target.is_no_file() {
            return Ok(());
        }
        let Some(places) = target.places(&state.cwd) else {
            self.record(Fact::File { operation, target: target.clone(), place: None });
            return Ok(());
        };
        for place in places {
            self.charge_work(1, place.path.len() + target.size())?;
            let place = if leads_elsewhere(&place) { None } else { Some(place) };
            self.record(Fact::File { operation, target: target.clone(), place });
        }
        Ok(())
    }
}

/// Whether opening the path could open some other file, as `/proc/self/cwd/x` does.
fn leads_elsewhere(Place { path, .. }: &Place) -> bool {
    let is_plain_process_file =
        is_within(path, "/proc") && !path.split('/').any(|name| list_contains("fd root cwd", name));
    INDIRECT_PATHS.iter().any(|indirect| is_within(path, indirect)) && !is_plain_process_file
}
