//! Lets an authenticated caller act for a tenant. Every call of every service begins here.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use thimble_model::resources::Role;
use thimble_proto::{Reason, Result};
use tokio_util::sync::CancellationToken;

use super::{Authenticator, Caller, Member};
use crate::brakes::Brakes;

pub struct Admission {
    pub authenticator: Arc<Authenticator>,
    pub brakes: Arc<Brakes>,
    /// Cancelled once the gateway takes no new call.
    pub draining: CancellationToken,
}

impl Admission {
    /// Authorizes a call, and counts it against its tenant's rate.
    pub fn admit(&self, caller: Caller, tenant: &str, roles: &[Role]) -> Result<Member> {
        let member = self.authenticator.authorize(caller, tenant, roles)?;
        member.caller.buffers.assign(&member.account.name_any(), &member.tenant);
        self.brakes.pass_tenant(&member)?;
        Ok(member)
    }

    /// For what only a backend may do, never its sub-agents.
    pub fn admit_backend(&self, caller: Caller, tenant: &str) -> Result<Member> {
        let member = self.admit(caller, tenant, &[Role::Agent])?;
        member.check_not_sub_agent()?;
        Ok(member)
    }

    /// For a watch: waits for `news`, but at most a second, and gives the member anew if it still has its role.
    pub async fn wait_and_reauthorize(&self, member: &Member, role: Role, news: impl Future) -> Result<Member> {
        let wait = tokio::time::timeout(Duration::from_secs(1), news);
        if self.draining.run_until_cancelled(wait).await.is_none() {
            return Err(Reason::ClusterUnavailable.because("The gateway is restarting. Call again."));
        }
        self.authenticator.reauthorize(member, role).await
    }
}
