//! `AuditService`.

use std::{
    collections::HashSet,
    pin::pin,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use thimble_proto::{
    Reason, Replies,
    v1::{self, audit_service_server::AuditService},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Result};

use super::{Api, invalid, unwrap, wire_time};
use crate::{
    audit::{Entry, Query, Record, Report},
    gateway::{
        auth::{Caller, Member},
        pipeline::parse_thread,
    },
    resources::Role,
    store::unavailable,
};

/// A follower sees records that reach the store up to this long after their time.
const LATENESS: Duration = Duration::from_hours(1);
const MAX_PAUSE: Duration = Duration::from_mins(1);

#[tonic::async_trait]
impl AuditService for Api {
    type FollowRecordsStream = Replies<v1::AuditRecord>;

    async fn list_records(
        &self,
        request: Request<v1::ListRecordsRequest>,
    ) -> Result<Response<v1::ListRecordsResponse>> {
        let (caller, request) = unwrap(request)?;
        let query = query_of(&self.auditor(caller, &request.tenant).await?, &request)?;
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
        let (api, (sender, records)) = (self.clone(), mpsc::channel(64));
        tokio::spawn(async move {
            let follow = async {
                let (mut ticks, mut seen) = (api.ticks(member, Role::Auditor, Duration::from_secs(1)), HashSet::new());
                while ticks.try_next().await?.is_some() {
                    let (began, clock, mut listing) = (Timestamp::now(), Instant::now(), None);
                    {
                        let mut segments = pin!(api.0.trail.unseen(&query, &mut seen).await.map_err(unavailable)?);
                        while let Some(entries) = segments.try_next().await.map_err(unavailable)? {
                            listing.get_or_insert_with(|| clock.elapsed());
                            for entry in entries {
                                let _ = sender.send(Ok(describe(entry))).await;
                            }
                        }
                    }
                    query.since = query.since.max(Some(began - LATENESS));
                    query.forget_passed(&mut seen);
                    // Each round lists the day, so a busy tenant's follower must not keep the store busy too.
                    tokio::time::sleep((listing.unwrap_or_else(|| clock.elapsed()) * 4).min(MAX_PAUSE)).await;
                }
                Ok::<_, tonic::Status>(())
            };
            tokio::select! {
                Err(status) = follow => drop(sender.send(Err(status)).await),
                () = sender.closed() => {}
            }
        });
        Ok(ReceiverStream::new(records).boxed().into())
    }

    async fn verify_records(
        &self,
        request: Request<v1::VerifyRecordsRequest>,
    ) -> Result<Response<v1::VerifyRecordsResponse>> {
        let (caller, request) = unwrap(request)?;
        let member = self.auditor(caller, &request.tenant).await?;
        let (records, problems) = self.0.trail.verify(&member.tenant).await.map_err(|error| unavailable(&*error))?;
        Ok(v1::VerifyRecordsResponse { records, problems }.into())
    }

    async fn get_report(&self, request: Request<v1::SessionRef>) -> Result<Response<v1::Report>> {
        let (caller, request) = unwrap(request)?;
        let (member, thread) = (self.auditor(caller, &request.tenant).await?, parse_thread(&request.thread)?);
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
    async fn auditor(&self, caller: Caller, tenant: &str) -> Result<Member> {
        let member = self.0.admit(caller, tenant, &[Role::Auditor])?;
        self.flush_spool(Duration::from_secs(3)).await;
        Ok(member)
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
    Ok(Query {
        tenant: member.tenant.to_string(),
        thread: given(&request.thread),
        agent: given(&request.agent),
        verdict: verdict.transpose().map_err(|_| invalid("verdict", "must be allow, ask or deny"))?,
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
