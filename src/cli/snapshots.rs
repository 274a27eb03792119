//! `snapshot` and `tenant`.

use std::path::Path;

use anyhow::Context;
use thimble_proto::v1;

use super::{
    Remote,
    connection::request,
    output::{table, time},
    streaming::{consume_download, copy_to_stdout, download_beside},
};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Copy a sandbox's workspace and home, and print the copy's id
    Take {
        thread: String,
        #[arg(long)]
        description: Option<String>,
    },
    List {
        #[arg(long)]
        thread: Option<String>,
    },
    /// Replace a sandbox's files. `thimble open NEW --snapshot ID` forks instead
    Restore {
        thread: String,
        id: String,
    },
    /// Write a snapshot as a plain tar, with the directories `workspace` and `home`
    Export {
        id: String,
        /// A local file, or - for stdout
        file: String,
    },
    Delete {
        id: String,
    },
}

#[derive(clap::Subcommand)]
pub enum TenantVerb {
    /// Remove a tenant's sessions, snapshots and audit records. It needs the admin role
    Purge { id: String },
}

pub async fn run(verb: Verb, remote: &Remote) -> anyhow::Result<()> {
    let mut api = remote.client.snapshots();
    let output = remote.output;
    match verb {
        Verb::Take { thread, description } => {
            let description = description.unwrap_or_default();
            let request = request!(remote, TakeSnapshotRequest { thread, description });
            let snapshot = api.take_snapshot(request).await?;
            output.message(snapshot.get_ref(), |snapshot| snapshot.id.clone())
        }
        Verb::List { thread } => {
            let all = list_all(remote, thread.unwrap_or_default()).await?;
            output.message(&all, format_snapshots)
        }
        Verb::Restore { thread, id } => {
            let request = request!(remote, RestoreSnapshotRequest { thread, id });
            let response = api.restore_snapshot(request).await?;
            output.message(response.get_ref(), |_| "Restored.".into())
        }
        Verb::Export { id, file } => {
            let parts = api.export_snapshot(request!(remote, ExportSnapshotRequest { id })).await?.into_inner();
            if file == "-" {
                return consume_download(parts, |part| &part.data, copy_to_stdout).await.map(drop);
            }
            let (staged, _) = download_beside(Path::new(&file), parts, |part| &part.data).await?;
            staged.persist(&file).with_context(|| format!("cannot write {file}")).map(drop)
        }
        Verb::Delete { id } => {
            let request = request!(remote, DeleteSnapshotRequest { id });
            let response = api.delete_snapshot(request).await?;
            output.message(response.get_ref(), |_| "Deleted.".into())
        }
    }
}

async fn list_all(remote: &Remote, thread: String) -> tonic::Result<v1::ListSnapshotsResponse> {
    let mut api = remote.client.snapshots();
    let mut request = request!(remote, ListSnapshotsRequest { thread });
    let mut all = v1::ListSnapshotsResponse::default();
    loop {
        let page = api.list_snapshots(request.clone()).await?.into_inner();
        all.snapshots.extend(page.snapshots);
        if page.next_page_token.is_empty() {
            return Ok(all);
        }
        request.page_token = page.next_page_token;
    }
}

fn format_snapshots(list: &v1::ListSnapshotsResponse) -> String {
    let row = |snapshot: &v1::Snapshot| {
        [
            snapshot.id.clone(),
            snapshot.thread.clone(),
            time(snapshot.created_at),
            snapshot.bytes.to_string(),
            snapshot.description.clone(),
        ]
    };
    table(["ID", "THREAD", "TAKEN", "BYTES", "DESCRIPTION"], list.snapshots.iter().map(row))
}

pub async fn run_tenant(verb: TenantVerb, remote: &Remote) -> anyhow::Result<()> {
    let TenantVerb::Purge { id } = verb;
    anyhow::ensure!(!id.is_empty(), "name the tenant");
    let purged = remote.client.tenants().purge_tenant(v1::PurgeTenantRequest { tenant: id }).await?;
    remote.output.message(purged.get_ref(), |purged| {
        format!("Removed {} sessions and {} stored objects.", purged.sessions, purged.objects)
    })
}
