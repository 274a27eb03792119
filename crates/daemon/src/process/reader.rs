//! One caller's view of a process: its result, or its output as it comes.

use std::sync::Arc;

use futures::{StreamExt, future, stream};
use thimble_proto::{
    Replies, Result,
    internal::Report,
    transport::CHUNK,
    v1::{Output, ProcessEvent, process_event::Event},
};

use super::Process;
use crate::sandbox::{Sandbox, fault};

#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Reader {
    sandbox: Arc<Sandbox>,
    process: Arc<Process>,
    replayed: bool,
    holds: bool,
    paces: bool,
    quiet: bool,
}

impl Reader {
    pub fn new(sandbox: Arc<Sandbox>, process: Arc<Process>, replayed: bool) -> Self {
        Self { sandbox, process, replayed, holds: false, paces: false, quiet: false }
    }

    /// Keeps the command alive though an earlier caller abandons it.
    pub fn holding(mut self) -> Self {
        self.holds = true;
        self.process.state.send_modify(|state| state.holders += 1);
        self
    }

    /// Slows the command to this reader's speed, so that it misses nothing.
    pub fn pacing(mut self) -> Self {
        self.paces = true;
        self.process.pace.send_replace(Some(0));
        self
    }

    /// For the gateway's own records, so it takes none of the notices that are meant for the agent.
    pub fn quiet(mut self, quiet: bool) -> Self {
        self.quiet = quiet;
        self
    }

    /// With a cap of zero, the result has no output.
    pub async fn result(&self, cap: u32) -> Result<Report> {
        self.process.ended().await;
        let mut result = self.process.state.borrow().result.clone().unwrap_or_default();
        if cap > 0 {
            let state = self.process.state.borrow();
            let [stdout, stderr] = state.logs.each_ref().map(|log| log.excerpt(cap as usize).map_err(fault));
            (result.stdout, result.stdout_truncated) = stdout.map(|(data, cut)| (data.into(), cut))?;
            (result.stderr, result.stderr_truncated) = stderr.map(|(data, cut)| (data.into(), cut))?;
        }
        let first_delivery =
            self.process.state.send_if_modified(|state| !std::mem::replace(&mut state.delivered, true));
        let (notices, first_since_start) =
            if self.quiet { Default::default() } else { self.sandbox.processes.notices.take() };
        result.notices.extend(notices);
        result.replayed = self.replayed;
        Ok(Report { first_delivery, first_since_start, ..report(Event::Result(result)) })
    }

    pub fn events(self, offsets: [u64; 2]) -> Replies<Report> {
        let started = report(Event::Started(self.process.describe()));
        let rest = stream::try_unfold(Some((self, offsets)), |position| async move {
            let Some((reader, mut offsets)) = position else { return Ok(None) };
            Ok(Some(match reader.next_output(&mut offsets).await? {
                Some(event) => (report(event), Some((reader, offsets))),
                None => (reader.result(0).await?, None),
            }))
        });
        stream::once(future::ok(started)).chain(rest).boxed()
    }

    async fn next_output(&self, offsets: &mut [u64; 2]) -> Result<Option<Event>> {
        let mut states = self.process.state.subscribe();
        // Stderr goes first, as it is the smaller and would otherwise wait behind a flood.
        let unread = |state: &super::State| [1, 0].into_iter().find(|&index| offsets[index] < state.logs[index].len());
        let state = states.wait_for(|state| unread(state).is_some() || state.result.is_some()).await.map_err(fault)?;
        let Some(index) = unread(&state) else { return Ok(None) };
        let (offset, data) = state.logs[index].read(offsets[index], CHUNK).map_err(fault)?;
        offsets[index] = offset + data.len() as u64;
        if self.paces {
            self.process.pace.send_replace(Some(offsets[0] + offsets[1]));
        }
        let output = Output { data: data.into(), offset };
        Ok(Some(if index == 0 { Event::Stdout(output) } else { Event::Stderr(output) }))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.holds {
            self.process.state.send_modify(|state| state.holders -= 1);
        }
        if self.paces {
            self.process.pace.send_replace(None);
        }
    }
}

fn report(event: Event) -> Report {
    Report { event: Some(ProcessEvent { event: Some(event) }), ..Report::default() }
}
