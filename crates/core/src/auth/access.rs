//! Matches a caller against SandboxTenants. It is done for each call, so removing access takes effect at once.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value, json};
use thimble_audit::{Kind, NO_TENANT, Record};
use thimble_model::{
    names::{Id, short_hash},
    resources::{Access, Cause, Role, SandboxTenant},
};
use thimble_proto::{Reason, Result};

use super::{Authenticator, Caller, Principal, Scope};

/// A caller that has a role for a tenant.
#[derive(Clone)]
pub struct Member {
    pub caller: Caller,
    pub tenant: Id,
    pub account: Arc<SandboxTenant>,
    /// How records and approvals name the caller.
    pub name: String,
    /// Which entry of the account's `access` gave the role.
    entry: usize,
}

impl Member {
    pub fn scope(&self) -> Option<&Scope> {
        self.caller.scope()
    }

    pub fn check_not_sub_agent(&self) -> Result<()> {
        self.scope().map_or(Ok(()), |_| Err(Reason::OutOfScope.because("A sub-agent's token cannot do this.")))
    }

    /// Empty unless it is a sub-agent.
    pub fn agent(&self) -> &str {
        self.scope().map_or("", |scope| &scope.agent)
    }

    /// A sub-agent's token holds this, and dies when the entry is removed.
    pub fn access_hash(&self) -> String {
        self.account.spec.access.get(self.entry).map(hash_of).unwrap_or_default()
    }

    /// The same for every use of one credential and for its sub-agents, whatever names the tenant gives it.
    pub fn holder(&self) -> String {
        match &*self.caller.principal {
            Principal::SubAgent(scope) => scope.holder.clone(),
            principal @ (Principal::ServiceAccount(_) | Principal::Oidc { .. }) => short_hash([principal.name(None)]),
            Principal::ApiKey(hash) => short_hash([hash]),
        }
    }

    pub fn sign(&self, record: Record) -> Record {
        Record {
            caller: self.name.clone(),
            agent: self.agent().to_owned(),
            trace_id: self.caller.trace_id.clone(),
            ..record
        }
    }
}

fn hash_of(access: &Access) -> String {
    short_hash([json!(access).to_string()])
}

/// A claim's value, whether it is one text or a list.
pub fn texts(claim: &Value) -> impl Iterator<Item = &str> {
    claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice).iter().filter_map(Value::as_str)
}

impl Principal {
    fn fits(&self, access: &Access, tenant: &str) -> bool {
        match self {
            Self::ServiceAccount(user) => access.service_account.is_some() && access.holder().as_ref() == Some(user),
            Self::ApiKey(hash) => access.api_key.as_ref().is_some_and(|key| key.sha256.eq_ignore_ascii_case(hash)),
            Self::Oidc { issuer, groups, claims } => access.oidc.as_ref().is_some_and(|oidc| {
                oidc.issuer == *issuer
                    && oidc.group.as_ref().is_none_or(|group| groups.contains(group))
                    && oidc.subject.as_ref().is_none_or(|subject| claims["sub"] == **subject)
                    && oidc.tenant_claim.as_ref().is_none_or(|claim| texts(&claims[claim]).any(|id| id == tenant))
            }),
            Self::SubAgent(scope) => {
                scope.tenant == tenant && access.role == Role::Agent && hash_of(access) == scope.access_hash
            }
        }
    }

    fn name(&self, access: Option<&Access>) -> String {
        match self {
            Self::ServiceAccount(user) => user.clone(),
            Self::ApiKey(hash) => format!(
                "key:{}",
                access.and_then(|access| access.api_key.as_ref()).map_or(&hash[..12], |key| &key.name)
            ),
            Self::Oidc { issuer, claims, .. } => {
                format!("oidc:{issuer}:{}", claims["sub"].as_str().unwrap_or_default())
            }
            Self::SubAgent(scope) => scope.issued_by.clone(),
        }
    }
}

impl Authenticator {
    /// `named` may be empty if the credential serves one tenant.
    pub(crate) fn authorize(&self, caller: Caller, named: &str, roles: &[Role]) -> Result<Member> {
        let principal = caller.principal.clone();
        let refuse = |tenant: &str, access, status| {
            let record = Record {
                caller: principal.name(access),
                trace_id: caller.trace_id.clone(),
                ..Record::new(Kind::Authentication, tenant)
            };
            self.record_refusal(record, status)
        };
        // It reads the same whether or not the tenant exists.
        let stranger =
            || refuse(NO_TENANT, None, Reason::TenantNotFound.because("This credential serves no such tenant."));
        let id = if named.is_empty() { self.only_tenant(&principal)?.ok_or_else(stranger)? } else { named.to_owned() };
        let tenant: Id = id.parse().map_err(|error| Reason::InvalidArgument.because(format!("tenant: {error}.")))?;
        let account = match self.cluster.tenant(&tenant) {
            Ok(account) => account,
            Err(problem) if problem.cause == Cause::TenantAmbiguous && self.is_listed_for(&principal, &tenant) => {
                return Err(problem.into());
            }
            Err(_) => return Err(stranger()),
        };
        let mut held =
            account.spec.access.iter().enumerate().filter(|(_, access)| principal.fits(access, &tenant)).peekable();
        let any = held.peek().ok_or_else(stranger)?.1;
        let Some((entry, access)) = held.find(|(_, access)| roles.contains(&access.role)) else {
            let message = format!(
                "This call needs the role {} for tenant {tenant}.",
                json!(roles.first()).as_str().unwrap_or_default()
            );
            return Err(refuse(&tenant, Some(any), Reason::RoleRequired.because(message)));
        };
        Ok(Member { name: principal.name(Some(access)), caller, tenant, account: account.clone(), entry })
    }

    fn accounts_of(&self, principal: &Principal) -> Vec<Arc<SandboxTenant>> {
        self.cluster.tenants.find(&match principal {
            Principal::ServiceAccount(user) => user.clone(),
            Principal::ApiKey(hash) => Access::of_key(hash),
            Principal::Oidc { issuer, .. } => Access::of_issuer(issuer),
            Principal::SubAgent(scope) => SandboxTenant::with_id(&scope.tenant),
        })
    }

    fn is_listed_for(&self, principal: &Principal, tenant: &str) -> bool {
        self.accounts_of(principal).iter().any(|account| {
            account.lists(tenant) && account.spec.access.iter().any(|access| principal.fits(access, tenant))
        })
    }

    fn only_tenant(&self, principal: &Principal) -> Result<Option<String>> {
        if let Principal::SubAgent(scope) = principal {
            return Ok(Some(scope.tenant.clone()));
        }
        let mut served = BTreeSet::new();
        for account in self.accounts_of(principal) {
            for access in &account.spec.access {
                let ids = match (principal, access.oidc.as_ref().and_then(|oidc| oidc.tenant_claim.as_ref())) {
                    (Principal::Oidc { claims, .. }, Some(claim)) => {
                        texts(&claims[claim]).filter(|id| account.lists(id)).map(str::to_owned).collect()
                    }
                    _ => account.ids(),
                };
                served.extend(ids.into_iter().filter(|id| principal.fits(access, id)));
            }
            if served.len() > 1 || served.iter().any(|id| id.ends_with('*')) {
                return Err(Reason::TenantRequired
                    .because("tenant: this credential serves several tenants, so the call must name one."));
            }
        }
        Ok(served.pop_first())
    }
}
