//! `snapshot` and `tenant`.

use thimble_proto::v1;

use super::{
    Remote,
    connection::request,
    output::{table, time},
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
    let (mut api, output) = (remote.client.snapshots(), remote.output);
    match verb {
        Verb::Take { thread, description } => {
            let taken = api
                .take_snapshot(request!(
                    remote,
                    TakeSnapshotRequest { thread, description: description.unwrap_or_default() }
                ))
                .await?;
            output.message(taken.get_ref(), |snapshot| snapshot.id.clone())
        }
        Verb::List { thread } => {
            let (mut request, mut all) = (
                request!(remote, ListSnapshotsRequest { thread: thread.unwrap_or_default() }),
                v1::ListSnapshotsResponse::default(),
            );
            loop {
                let page = api.list_snapshots(request.clone()).await?.into_inner();
                all.snapshots.extend(page.snapshots);
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    let row = |one: &v1::Snapshot| {
                        [
                            one.id.clone(),
                            one.thread.clone(),
                            time(one.created_at),
                            one.bytes.to_string(),
                            one.description.clone(),
                        ]
                    };
                    return output.message(&all, |all| {
                        table(["ID", "THREAD", "TAKEN", "BYTES", "DESCRIPTION"], all.snapshots.iter().map(row))
                    });
                }
            }
        }
        Verb::Restore { thread, id } => output.message(
            api.restore_snapshot(request!(remote, RestoreSnapshotRequest { thread, id })).await?.get_ref(),
            |_| "Restored.".into(),
        ),
        Verb::Delete { id } => output
            .message(api.delete_snapshot(request!(remote, DeleteSnapshotRequest { id })).await?.get_ref(), |_| {
                "Deleted.".into()
            }),
    }
}

pub async fn run_tenant(TenantVerb::Purge { id }: TenantVerb, remote: &Remote) -> anyhow::Result<()> {
    anyhow::ensure!(!id.is_empty(), "name the tenant");
    let purged = remote.client.tenants().purge_tenant(v1::PurgeTenantRequest { tenant: id }).await?;
    remote.output.message(purged.get_ref(), |purged| {
        format!("Removed {} sessions and {} stored objects.", purged.sessions, purged.objects)
    })
}
