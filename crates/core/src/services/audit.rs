//! Reads, follows and verifies the audit trail.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use thimble_audit::Record;
use thimble_model::resources::Role;
use thimble_proto::{Reason, Refusal, Replies, Result, v1};
use thimble_store::{
    trail::{Entry, Follower, Query, Report, Trail},
    unavailable,
};

use super::wire_time;
use crate::{
    auth::{Admission, Caller, Member},
    brakes::{Brakes, Slot},
    catalog::Catalog,
    checkpoints::Checkpoints,
    fields::{invalid, parse_thread},
    shipping::Shipper,
};

const MAX_FLUSH: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Audit {
    pub(crate) admission: Arc<Admission>,
    pub(crate) brakes: Arc<Brakes>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) trail: Trail,
    pub(crate) shipper: Shipper,
}

impl Audit {
    pub async fn list_records(
        &self,
        caller: Caller,
        request: v1::ListRecordsRequest,
    ) -> Result<v1::ListRecordsResponse> {
        let (member, _slot) = self.auditor(caller, &request.tenant).await?;
        let query = query_of(&member, &request)?;
        let size = if request.page_size == 0 { 200 } else { request.page_size.min(1000) as usize };
        let (entries, next) = self.trail.page(&query, &request.page_token, size).await.map_err(unavailable)?;
        Ok(v1::ListRecordsResponse {
            records: entries.into_iter().map(describe).collect(),
            next_page_token: next.unwrap_or_default(),
        })
    }

    pub async fn follow_records(
        &self,
        caller: Caller,
        request: v1::ListRecordsRequest,
    ) -> Result<Replies<v1::AuditRecord>> {
        let member = self.admission.admit(caller, &request.tenant, &[Role::Auditor])?;
        let mut query = query_of(&member, &request)?;
        query.since.get_or_insert_with(Timestamp::now);
        let slot = self.brakes.occupy_watch(&member)?;
        let buffers = member.caller.buffers.clone();
        let mut follower = self.trail.follow(query);
        follower.poll().await.map_err(unavailable)?;
        let call = Follow { service: self.clone(), member, follower, _slot: slot };
        let segments = stream::try_unfold(call, async |mut call| Ok::<_, Refusal>(Some((call.next().await?, call))));
        let records = segments.map_ok(move |entries| {
            let records: Vec<_> = entries.into_iter().map(describe).collect();
            let held = buffers.hold(records.iter().map(prost::Message::encoded_len).sum());
            stream::iter(records).map(move |record| {
                // The memory counts as held until the last record has been sent.
                let _held = &held;
                Ok(record)
            })
        });
        Ok(records.try_flatten().boxed())
    }

    pub async fn verify_records(
        &self,
        caller: Caller,
        request: v1::VerifyRecordsRequest,
    ) -> Result<v1::VerifyRecordsResponse> {
        let (member, _slot) = self.auditor(caller, &request.tenant).await?;
        let (records, problems) = self.trail.verify(&member.tenant).await.map_err(|error| unavailable(&*error))?;
        Ok(v1::VerifyRecordsResponse { records, problems })
    }

    pub async fn get_report(&self, caller: Caller, request: v1::SessionRef) -> Result<v1::Report> {
        let (member, _slot) = self.auditor(caller, &request.tenant).await?;
        let thread = parse_thread(&request.thread)?;
        // So that the report has what the last commands changed.
        if let Ok(session) = self.catalog.find_live_session(&member, &thread)
            && self.checkpoints.await_pending(session.id()).await
        {
            self.shipper.flush(MAX_FLUSH).await;
        }
        let query = Query { tenant: member.tenant.to_string(), thread: Some(thread.to_string()), ..Query::default() };
        let mut report = Report::new(&thread);
        let mut is_empty = true;
        let add = |record: &Record| {
            is_empty = false;
            report.add(record);
        };
        self.trail.for_each(&query, add).await.map_err(unavailable)?;
        if is_empty {
            return Err(Reason::SessionNotFound.because("This thread has no records."));
        }
        let report = report.finish();
        Ok(v1::Report { text: report.to_string(), json: serde_json::json!(report).to_string() })
    }

    /// First ships this replica's spool, so that a caller sees what it has just done.
    async fn auditor(&self, caller: Caller, tenant: &str) -> Result<(Member, Slot)> {
        let member = self.admission.admit(caller, tenant, &[Role::Auditor])?;
        let slot = self.brakes.occupy_watch(&member)?;
        self.shipper.flush(MAX_FLUSH).await;
        Ok((member, slot))
    }
}

/// One call of `FollowRecords`.
struct Follow {
    service: Audit,
    member: Member,
    follower: Follower,
    _slot: Slot,
}

impl Follow {
    /// Waits for the next records.
    async fn next(&mut self) -> Result<Vec<Entry>> {
        loop {
            if let Some(entries) = self.follower.read().await.map_err(unavailable)? {
                return Ok(entries);
            }
            let never = std::future::pending::<()>();
            self.member = self.service.admission.wait_and_reauthorize(&self.member, Role::Auditor, never).await?;
            self.follower.poll().await.map_err(unavailable)?;
        }
    }
}

fn query_of(member: &Member, request: &v1::ListRecordsRequest) -> Result<Query> {
    let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let time = |field, time: Option<prost_types::Timestamp>| {
        time.map(|time| Timestamp::new(time.seconds, time.nanos).map_err(|error| invalid(field, error))).transpose()
    };
    let verdict = given(&request.verdict).map(|verdict| serde_json::from_value(verdict.to_lowercase().into()));
    let kind =
        |kind: &String| serde_json::from_value(kind.to_lowercase().into()).map_err(|error| invalid("kinds", error));
    Ok(Query {
        tenant: member.tenant.to_string(),
        thread: given(&request.thread),
        agent: given(&request.agent),
        verdict: verdict.transpose().map_err(|_| invalid("verdict", "must be allow, ask or deny"))?,
        kinds: request.kinds.iter().map(kind).collect::<Result<_>>()?,
        since: time("since", request.since)?,
        until: time("until", request.until)?,
    })
}

fn describe(Entry { record, line, .. }: Entry) -> v1::AuditRecord {
    v1::AuditRecord {
        time: Some(wire_time(record.timestamp())),
        kind: record.kind.as_str().into(),
        verdict: record.verdict.map(|verdict| verdict.to_string()).unwrap_or_default(),
        summary: record.summary(),
        thread: record.thread,
        agent: record.agent,
        json: line,
    }
}
