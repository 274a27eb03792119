//! One caller's view of a process: its result, or its output as it comes.

use std::sync::Arc;

use futures::{StreamExt, future, stream};
use thimble_proto::{
    Replies, Result,
    internal::Report,
    transport::CHUNK,
    v1::{ExecResponse, Output, ProcessEvent, process_event::Event},
};

use super::{Process, STDERR, STDOUT, State};
use crate::{
    fault::fault,
    notices::{Delivery, Notices},
};

#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Reader {
    process: Arc<Process>,
    notices: Arc<Notices>,
    /// An earlier call with the same request id started the process.
    replayed: bool,
    keeps_alive: bool,
    has_backpressure: bool,
    takes_notices: bool,
}

impl Reader {
    pub fn new(process: Arc<Process>, notices: Arc<Notices>, replayed: bool) -> Self {
        Self { process, notices, replayed, keeps_alive: false, has_backpressure: false, takes_notices: true }
    }

    /// Keeps the command alive while this reader exists, even if an earlier caller has abandoned it.
    pub fn keeping_alive(mut self) -> Self {
        self.keeps_alive = true;
        self.process.state.send_modify(|state| state.keep_alive_readers += 1);
        self
    }

    /// Slows the command to this reader's speed, so that it misses nothing.
    pub fn with_backpressure(mut self) -> Self {
        self.has_backpressure = true;
        self.process.streamed_bytes.send_replace(Some(0));
        self
    }

    /// Whether the result carries the waiting notices, which no later result then does. By default it does.
    pub fn taking_notices(mut self, takes_notices: bool) -> Self {
        self.takes_notices = takes_notices;
        self
    }

    /// Waits for the result, with up to `max_bytes` of each output stream.
    pub async fn result(&self, max_bytes: u32) -> Result<Report> {
        self.process.ended().await;
        let mut result = self.process.state.borrow().result.clone().unwrap_or_default();
        if max_bytes > 0 {
            let state = self.process.state.borrow();
            let (stdout, stdout_truncated) = state.logs[STDOUT].excerpt(max_bytes as usize).map_err(fault)?;
            let (stderr, stderr_truncated) = state.logs[STDERR].excerpt(max_bytes as usize).map_err(fault)?;
            result = ExecResponse {
                stdout: stdout.into(),
                stdout_truncated,
                stderr: stderr.into(),
                stderr_truncated,
                ..result
            };
        }
        // True only for the one reader that sets `delivered`.
        let first_delivery =
            self.process.state.send_if_modified(|state| !std::mem::replace(&mut state.delivered, true));
        let delivery = if self.takes_notices { self.notices.take() } else { Delivery::default() };
        result.notices.extend(delivery.notices);
        result.replayed = self.replayed;
        Ok(Report { first_delivery, first_since_start: delivery.is_first_result, ..report(Event::Result(result)) })
    }

    /// Streams the start, the output from these offsets of stdout and stderr on, and the result.
    pub fn events(self, offsets: [u64; 2]) -> Replies<Report> {
        let started = report(Event::Started(self.process.describe()));
        // The position becomes `None` once the result has been sent, which ends the stream.
        let rest = stream::try_unfold(Some((self, offsets)), |position| async move {
            let Some((reader, mut offsets)) = position else { return Ok(None) };
            if let Some(event) = reader.next_output(&mut offsets).await? {
                return Ok(Some((report(event), Some((reader, offsets)))));
            }
            let result = reader.result(0).await?;
            Ok(Some((result, None)))
        });
        stream::once(future::ok(started)).chain(rest).boxed()
    }

    /// Waits for output past `offsets`, and advances them. `None` once the command has ended and all is read.
    async fn next_output(&self, offsets: &mut [u64; 2]) -> Result<Option<Event>> {
        let mut states = self.process.state.subscribe();
        // Stderr goes first, as it is the smaller and would otherwise wait behind a flood.
        let unread =
            |state: &State| [STDERR, STDOUT].into_iter().find(|&index| offsets[index] < state.logs[index].len());
        let state = states.wait_for(|state| unread(state).is_some() || state.result.is_some()).await.map_err(fault)?;
        let Some(index) = unread(&state) else { return Ok(None) };
        let (offset, data) = state.logs[index].read(offsets[index], CHUNK).map_err(fault)?;
        offsets[index] = offset + data.len() as u64;
        if self.has_backpressure {
            self.process.streamed_bytes.send_replace(Some(offsets[STDOUT] + offsets[STDERR]));
        }
        let output = Output { data: data.into(), offset };
        Ok(Some(if index == STDOUT { Event::Stdout(output) } else { Event::Stderr(output) }))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.keeps_alive {
            self.process.state.send_modify(|state| state.keep_alive_readers -= 1);
        }
        if self.has_backpressure {
            self.process.streamed_bytes.send_replace(None);
        }
    }
}

fn report(event: Event) -> Report {
    Report { event: Some(ProcessEvent { event: Some(event) }), ..Report::default() }
}
