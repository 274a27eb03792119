//! `AuditService`.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use thimble_audit::Record;
use thimble_model::resources::Role;
use thimble_proto::{
    Reason, Replies,
    v1::{self, audit_service_server::AuditService},
};
use thimble_store::{
    trail::{Entry, Query, Report},
    unavailable,
};
use tonic::{Request, Response, Result};

use super::{Api, invalid, unwrap, wire_time};
use crate::{
    auth::{Caller, Member},
    brakes::Slot,
    pipeline::parse_thread,
};

#[tonic::async_trait]
impl AuditService for Api {
    type FollowRecordsStream = Replies<v1::AuditRecord>;

    async fn list_records(
        &self,
        request: Request<v1::ListRecordsRequest>,
    ) -> Result<Response<v1::ListRecordsResponse>> {
        let (caller, request) = unwrap(request)?;
        let (member, _slot) = self.auditor(caller, &request.tenant).await?;
        let query = query_of(&member, &request)?;
        let size = if request.page_size == 0 { 200 } else { request.page_size.min(1000) as usize };
        let (entries, next) = self.0.trail.page(&query, &request.page_token, size).await.map_err(unavailable)?;
        Ok(v1::ListRecordsResponse {
            records: entries.into_iter().map(describe).collect(),
            next_page_token: next.unwrap_or_default(),
        }
        .into())
    }

    async fn follow_records(
        &self,
        request: Request<v1::ListRecordsRequest>,
    ) -> Result<Response<Self::FollowRecordsStream>> {
        let (caller, request) = unwrap(request)?;
        let member = self.0.admit(caller, &request.tenant, &[Role::Auditor])?;
        let mut query = query_of(&member, &request)?;
        query.since.get_or_insert_with(Timestamp::now);
        let slot = self.0.brakes.occupy_watch(&member)?;
        let buffers = member.caller.buffers.clone();
        let mut follower = self.0.trail.follow(query);
        follower.look().await.map_err(unavailable)?;
        let segments = stream::try_unfold(
            (self.clone(), member, follower, slot),
            async |(api, mut member, mut follower, slot)| {
                loop {
                    if let Some(entries) = follower.read().await.map_err(unavailable)? {
                        return Ok::<_, tonic::Status>(Some((entries, (api, member, follower, slot))));
                    }
                    member = api.pause(&member, Role::Auditor, std::future::pending::<()>()).await?;
                    follower.look().await.map_err(unavailable)?;
                }
            },
        );
        let records = segments.map_ok(move |entries| {
            let records: Vec<_> = entries.into_iter().map(describe).collect();
            let held = buffers.hold(records.iter().map(prost::Message::encoded_len).sum());
            stream::iter(records).map(move |record| {
                let _until_the_last = &held;
                Ok(record)
            })
        });
        Ok(records.try_flatten().boxed().into())
    }

    async fn verify_records(
        &self,
        request: Request<v1::VerifyRecordsRequest>,
    ) -> Result<Response<v1::VerifyRecordsResponse>> {
        let (caller, request) = unwrap(request)?;
        let (member, _slot) = self.auditor(caller, &request.tenant).await?;
        let (records, problems) = self.0.trail.verify(&member.tenant).await.map_err(|error| unavailable(&*error))?;
        Ok(v1::VerifyRecordsResponse { records, problems }.into())
    }

    async fn get_report(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::Report>> {
        let (caller, request) = unwrap(request)?;
        let (member, _slot) = self.auditor(caller, &request.tenant).await?;
        let thread = parse_thread(&request.thread)?;
        let query = Query { tenant: member.tenant.to_string(), thread: Some(thread.to_string()), ..Query::default() };
        let (mut report, mut is_empty) = (Report::new(&thread), true);
        let add = |record: &Record| {
            is_empty = false;
            report.add(record);
        };
        self.0.trail.for_each(&query, add).await.map_err(unavailable)?;
        if is_empty {
            return Err(Reason::SessionNotFound.because("This thread has no records."));
        }
        let report = report.finish();
        Ok(v1::Report { text: report.to_string(), json: serde_json::json!(report).to_string() }.into())
    }
}

impl Api {
    /// First ships this replica's spool, so that a caller sees what it has just done.
    async fn auditor(&self, caller: Caller, tenant: &str) -> Result<(Member, Slot)> {
        let member = self.0.admit(caller, tenant, &[Role::Auditor])?;
        let slot = self.0.brakes.occupy_watch(&member)?;
        self.flush_spool(Duration::from_secs(3)).await;
        Ok((member, slot))
    }

    /// Says whether it was done in time. It is a task of its own, so that no caller can cancel it halfway.
    pub(super) async fn flush_spool(&self, patience: Duration) -> bool {
        let gateway = self.0.clone();
        matches!(
            tokio::time::timeout(patience, tokio::spawn(async move { gateway.trail.ship(&gateway.spool).await })).await,
            Ok(Ok(Ok(())))
        )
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
