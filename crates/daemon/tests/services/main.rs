//! The gateway's services against a real daemon on loopback, with no front and no cluster.
//!
//! They are here because only this package's tests can name the daemon's binary. They need `unshare`, `ip` and
//! user namespaces, but not root.
#![cfg(test)]

mod api_server;
mod gateway;

use futures::{TryStreamExt, stream};
use thimble_proto::{Reason, Result, v1};

use self::gateway::{Gateway, THREAD, with_gateway};

const POLICY: &str = "{default: allow, shell: analyze, rules: [
    {name: remove, verdict: ask, match: ['rm ...']},
    {name: links, verdict: deny, match: ['mkfifo ...']}],
  files: [
    {verdict: allow, operations: [read, write, delete], paths: ['/workspace/**']},
    {verdict: deny, operations: [read], paths: ['/workspace/secret']}]}";

impl Gateway {
    async fn exec_as(&self, key: &str, command: &str) -> Result<String> {
        let request = v1::ExecRequest { thread: THREAD.into(), command: command.into(), ..Default::default() };
        let result = self.services.commands.exec(self.caller(key).await, request).await?;
        Ok(String::from_utf8_lossy(&[result.stdout, result.stderr].concat()).into_owned())
    }

    async fn exec(&self, command: &str) -> Result<String> {
        self.exec_as("agent", command).await
    }

    async fn read(&self, path: &str) -> Result<Vec<u8>> {
        let request = v1::ReadRequest { thread: THREAD.into(), path: path.into(), ..Default::default() };
        Ok(self.services.files.call(self.caller("agent").await, request).await.result?.content.into())
    }

    /// Decides the one approval that is pending.
    async fn decide(&self, decision: v1::DecideApprovalRequest) {
        let approver = self.caller("approver").await;
        let approvals = &self.services.approvals;
        let pending = approvals.list_approvals(approver.clone(), &v1::ListApprovalsRequest::default()).unwrap();
        let [approval] = &pending.approvals[..] else { panic!("{pending:?}") };
        let request = v1::DecideApprovalRequest { id: approval.id.clone(), ..decision };
        approvals.decide_approval(approver, request).await.unwrap();
    }
}

fn reason<T>(outcome: Result<T>) -> Option<Reason> {
    outcome.err().map(|refusal| refusal.reason)
}

fn approve() -> v1::DecideApprovalRequest {
    v1::DecideApprovalRequest { approve: true, ..Default::default() }
}

#[test]
fn no_part_of_a_denied_command_runs_and_every_verdict_is_recorded() {
    with_gateway(POLICY, async |gateway| {
        assert_eq!(reason(gateway.exec("touch a; mkfifo b").await), Some(Reason::PolicyDenied));
        assert_eq!(gateway.exec("touch c; ls").await.unwrap(), "c\n");

        let request = v1::ListRecordsRequest { kinds: vec!["command".into()], ..Default::default() };
        let trail = gateway.services.audit.list_records(gateway.caller("auditor").await, request).await.unwrap();
        let verdicts: Vec<_> = trail.records.iter().map(|record| record.verdict.as_str()).collect();
        assert_eq!(verdicts, ["deny", "allow"]);
    });
}

#[test]
fn an_approval_lets_its_exact_command_run_once() {
    with_gateway(POLICY, async |gateway| {
        gateway.exec("touch a b").await.unwrap();
        assert_eq!(reason(gateway.exec("rm a").await), Some(Reason::ApprovalRequired));
        gateway.decide(approve()).await;
        assert_eq!(reason(gateway.exec("rm b").await), Some(Reason::ApprovalRequired));
        assert_eq!(reason(gateway.exec("rm a").await), None);
        assert_eq!(reason(gateway.exec("rm a").await), Some(Reason::ApprovalRequired));
        assert_eq!(gateway.exec("ls").await.unwrap(), "b\n");
    });
}

#[test]
fn an_approvers_edit_runs_in_place_of_the_command() {
    with_gateway(POLICY, async |gateway| {
        gateway.exec("touch a b").await.unwrap();
        assert_eq!(reason(gateway.exec("rm a b").await), Some(Reason::ApprovalRequired));
        gateway.decide(v1::DecideApprovalRequest { edited_command: "rm b".into(), ..approve() }).await;
        gateway.exec("rm a b").await.unwrap();
        assert_eq!(gateway.exec("ls").await.unwrap(), "a\n");
    });
}

#[test]
fn file_rules_hold_for_a_path_and_for_a_link_to_it() {
    with_gateway(POLICY, async |gateway| {
        gateway.exec("echo text | tee open secret; ln -s secret link").await.unwrap();
        assert_eq!(gateway.read("open").await.unwrap(), b"text\n");
        assert_eq!(reason(gateway.read("secret").await), Some(Reason::PolicyDenied));
        assert_eq!(reason(gateway.read("link").await), Some(Reason::PolicyDenied));
    });
}

#[test]
fn an_upload_goes_to_the_path_that_was_judged_whatever_later_parts_name() {
    with_gateway(POLICY, async |gateway| {
        let part = |path: &str, data: &'static str, done| {
            let thread = THREAD.into();
            Ok(v1::UploadRequest { thread, path: path.into(), data: data.into(), done, ..Default::default() })
        };
        let parts = stream::iter([part("judged", "one ", false), part("other", "two", true)]);
        let files = &gateway.services.files;
        files.upload(gateway.caller("agent").await, parts).await.result.unwrap();
        assert_eq!(gateway.exec("ls").await.unwrap(), "judged\n");

        let request = v1::DownloadRequest { thread: THREAD.into(), path: "judged".into(), ..Default::default() };
        let parts = files.download(gateway.caller("agent").await, request).await.result.unwrap();
        let content: Vec<u8> = parts.map_ok(|part| part.data.to_vec()).try_concat().await.unwrap();
        assert_eq!(content, b"one two");
    });
}

#[test]
fn a_sub_agent_has_its_own_budget_and_an_approver_runs_nothing() {
    with_gateway(POLICY, async |gateway| {
        let request = v1::IssueTokenRequest {
            thread: THREAD.into(),
            agent: "helper".into(),
            limits: Some(v1::issue_token_request::Limits { commands: 1, ..Default::default() }),
            ..Default::default()
        };
        let issued = gateway.services.sessions.issue_token(gateway.caller("agent").await, request).await.unwrap();
        assert_eq!(reason(gateway.exec_as(&issued.token, "touch a").await), None);
        assert_eq!(reason(gateway.exec_as(&issued.token, "touch b").await), Some(Reason::BudgetSpent));
        assert_eq!(reason(gateway.exec_as("approver", "touch c").await), Some(Reason::RoleRequired));
        assert_eq!(gateway.exec("ls").await.unwrap(), "a\n");
    });
}

#[test]
fn restoring_a_snapshot_brings_back_its_files_and_no_others() {
    with_gateway(POLICY, async |gateway| {
        let snapshots = &gateway.services.snapshots;
        gateway.exec("echo before >a").await.unwrap();
        let take = v1::TakeSnapshotRequest { thread: THREAD.into(), ..Default::default() };
        let snapshot = snapshots.take_snapshot(gateway.caller("agent").await, take).await.unwrap();
        gateway.exec("echo after | tee a b").await.unwrap();

        let restore = v1::RestoreSnapshotRequest { thread: THREAD.into(), id: snapshot.id, ..Default::default() };
        snapshots.restore_snapshot(gateway.caller("agent").await, restore).await.unwrap();
        assert_eq!(gateway.exec("ls; cat a").await.unwrap(), "a\nbefore\n");
    });
}
