//! Matches a caller against SandboxTenants. It is done for each call, so removing access takes effect at once.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::json;
use thimble_audit::{Kind, NO_TENANT, Record};
use thimble_model::{
    names::{Id, short_hash},
    resources::{Access, Cause, Role, SandboxTenant},
};
use thimble_proto::{Reason, Result};

use super::{Authenticator, Caller, Principal, Scope, claims};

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

    pub fn attribute(&self, record: Record) -> Record {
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

/// Which entry of a tenant's `access` a caller has, by its index.
#[derive(Debug, PartialEq)]
enum Entry {
    WithRole(usize),
    WithOtherRole(usize),
    None,
}

impl Principal {
    fn find_entry(&self, entries: &[Access], tenant: &str, roles: &[Role]) -> Entry {
        let mut found = Entry::None;
        for (index, access) in entries.iter().enumerate().filter(|(_, access)| self.fits(access, tenant)) {
            if roles.contains(&access.role) {
                return Entry::WithRole(index);
            }
            if found == Entry::None {
                found = Entry::WithOtherRole(index);
            }
        }
        found
    }

    fn fits(&self, access: &Access, tenant: &str) -> bool {
        match self {
            Self::ServiceAccount(user) => access.service_account.is_some() && access.holder().as_ref() == Some(user),
            Self::ApiKey(hash) => access.api_key.as_ref().is_some_and(|key| key.sha256.eq_ignore_ascii_case(hash)),
            Self::Oidc { admitted, claims, .. } => access.oidc.as_ref().is_some_and(|oidc| {
                let mut of_issuer = admitted.iter().filter(|entry| entry.issuer == oidc.issuer);
                of_issuer.any(|entry| oidc.group.as_ref().is_none_or(|group| entry.groups.contains(group)))
                    && oidc.subject.as_ref().is_none_or(|subject| claims["sub"] == **subject)
                    && oidc
                        .tenant_claim
                        .as_ref()
                        .is_none_or(|claim| claims::values(claims, claim).any(|id| id == tenant))
            }),
            Self::SubAgent(scope) => {
                scope.tenant == tenant && access.role == Role::Agent && hash_of(access) == scope.access_hash
            }
        }
    }

    fn name(&self, access: Option<&Access>) -> String {
        match self {
            Self::ServiceAccount(user) => user.clone(),
            Self::ApiKey(hash) => match access.and_then(|access| access.api_key.as_ref()) {
                Some(key) => format!("key:{}", key.name),
                None => format!("key:{}", &hash[..12]),
            },
            Self::Oidc { first_name, claims, .. } => {
                let issuer = access.and_then(|access| access.oidc.as_ref()).map_or(first_name, |oidc| &oidc.issuer);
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
        let refuse = |tenant: &str, access, refusal| {
            let record = Record {
                caller: principal.name(access),
                trace_id: caller.trace_id.clone(),
                ..Record::new(Kind::Authentication, tenant)
            };
            self.record_refusal(record, refusal)
        };
        // It reads the same whether or not the tenant exists.
        let unknown_tenant =
            || refuse(NO_TENANT, None, Reason::TenantNotFound.because("This credential serves no such tenant."));
        let id =
            if named.is_empty() { self.only_tenant(&principal)?.ok_or_else(unknown_tenant)? } else { named.to_owned() };
        let tenant: Id = id.parse().map_err(|error| Reason::InvalidArgument.because(format!("tenant: {error}.")))?;
        let account = match self.cluster.tenant(&tenant) {
            Ok(account) => account,
            Err(problem) if problem.cause == Cause::TenantAmbiguous && self.is_listed_for(&principal, &tenant) => {
                return Err(problem.into());
            }
            Err(_) => return Err(unknown_tenant()),
        };
        let entry = match principal.find_entry(&account.spec.access, &tenant, roles) {
            Entry::WithRole(entry) => entry,
            Entry::None => return Err(unknown_tenant()),
            Entry::WithOtherRole(entry) => {
                let role = json!(roles.first());
                let message =
                    format!("This call needs the role {} for tenant {tenant}.", role.as_str().unwrap_or_default());
                return Err(refuse(&tenant, account.spec.access.get(entry), Reason::RoleRequired.because(message)));
            }
        };
        let access = account.spec.access.get(entry);
        Ok(Member { name: principal.name(access), caller, tenant, account: account.clone(), entry })
    }

    fn accounts_of(&self, principal: &Principal) -> Vec<Arc<SandboxTenant>> {
        let terms = match principal {
            Principal::ServiceAccount(user) => vec![user.clone()],
            Principal::ApiKey(hash) => vec![Access::of_key(hash)],
            Principal::Oidc { admitted, .. } => admitted.iter().map(|entry| Access::of_issuer(&entry.issuer)).collect(),
            Principal::SubAgent(scope) => vec![SandboxTenant::with_id(&scope.tenant)],
        };
        terms.iter().flat_map(|term| self.cluster.tenants.find(term)).collect()
    }

    fn is_listed_for(&self, principal: &Principal, tenant: &str) -> bool {
        self.accounts_of(principal).iter().any(|account| {
            account.lists(tenant) && account.spec.access.iter().any(|access| principal.fits(access, tenant))
        })
    }

    fn only_tenant(&self, principal: &Principal) -> Result<Option<String>> {
        only_tenant(principal, || self.accounts_of(principal))
    }
}

/// The one tenant that the credential serves, if any. It is an error if there are several.
fn only_tenant(principal: &Principal, accounts: impl FnOnce() -> Vec<Arc<SandboxTenant>>) -> Result<Option<String>> {
    if let Principal::SubAgent(scope) = principal {
        return Ok(Some(scope.tenant.clone()));
    }
    let mut served = BTreeSet::new();
    for account in accounts() {
        for access in &account.spec.access {
            let ids = match (principal, access.oidc.as_ref().and_then(|oidc| oidc.tenant_claim.as_ref())) {
                (Principal::Oidc { claims, .. }, Some(claim)) => {
                    claims::values(claims, claim).filter(|id| account.lists(id)).map(String::from).collect()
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

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use thimble_model::testing::from_yaml;

    use super::{
        Entry::{WithOtherRole, WithRole},
        *,
    };
    use crate::auth::{oidc::Admitted, scoped::example_scope};

    fn account(ids: &str) -> SandboxTenant {
        from_yaml(&format!(
            "{{metadata: {{name: acme}}, spec: {{ids: [{ids}], access: [
                {{role: agent, serviceAccount: {{namespace: apps, name: backend}}}},
                {{role: auditor, apiKey: {{name: ci, sha256: AB12}}}},
                {{role: approver, oidc: {{issuer: corp, group: security}}}},
                {{role: agent, oidc: {{issuer: corp, tenantClaim: org}}}},
                {{role: admin, oidc: {{issuer: corp, group: security, subject: lead}}}}]}}}}"
        ))
    }

    fn service_account(name: &str) -> Principal {
        Principal::ServiceAccount(format!("system:serviceaccount:{name}"))
    }

    fn person(issuer: &str, group: &str, claims: Value) -> Principal {
        let entry = |issuer: &str, group: &str| Admitted { issuer: issuer.into(), groups: vec![group.into()] };
        // The groups that another entry reads must not count for this one.
        let admitted = vec![entry("first", "security"), entry(issuer, group)];
        Principal::Oidc { first_name: "first".into(), admitted, claims }
    }

    fn sub_agent(tenant: &str, issued_under: &Access) -> Principal {
        let scope = Scope { tenant: tenant.into(), access_hash: hash_of(issued_under), ..example_scope() };
        Principal::SubAgent(Box::new(scope))
    }

    #[test]
    fn a_caller_has_the_roles_of_the_entries_that_it_fits_in_every_field() {
        let entries = account("").spec.access;
        let removed: Access = from_yaml("{role: agent, serviceAccount: {namespace: apps, name: old}}");
        let cases = [
            (service_account("apps:backend"), Role::Agent, WithRole(0)),
            (service_account("apps:backend"), Role::Approver, WithOtherRole(0)),
            (service_account("other:backend"), Role::Agent, Entry::None),
            (Principal::ApiKey("ab12".into()), Role::Auditor, WithRole(1)),
            (Principal::ApiKey("ab13".into()), Role::Auditor, Entry::None),
            (person("corp", "security", json!({"sub": "x"})), Role::Approver, WithRole(2)),
            (person("corp", "security", json!({"sub": "x"})), Role::Admin, WithOtherRole(2)),
            (person("corp", "security", json!({"sub": "lead"})), Role::Admin, WithRole(4)),
            (person("corp", "sales", json!({"sub": "lead"})), Role::Admin, Entry::None),
            (person("other", "security", json!({"sub": "lead"})), Role::Approver, Entry::None),
            (person("corp", "sales", json!({"org": "acme"})), Role::Agent, WithRole(3)),
            (person("corp", "sales", json!({"org": ["other", "acme"]})), Role::Agent, WithRole(3)),
            (person("corp", "sales", json!({"org": "acme-2"})), Role::Agent, Entry::None),
            (sub_agent("acme", &entries[0]), Role::Agent, WithRole(0)),
            (sub_agent("acme", &entries[0]), Role::Approver, WithOtherRole(0)),
            (sub_agent("other", &entries[0]), Role::Agent, Entry::None),
            (sub_agent("acme", &entries[2]), Role::Approver, Entry::None),
            (sub_agent("acme", &removed), Role::Agent, Entry::None),
        ];
        for (row, (principal, role, expected)) in cases.into_iter().enumerate() {
            assert_eq!(principal.find_entry(&entries, "acme", &[role]), expected, "row {row}");
        }
    }

    #[test]
    fn a_call_may_leave_out_its_tenant_only_if_the_credential_serves_one() {
        let member_of = |orgs: Value| person("corp", "sales", json!({"org": orgs}));
        let cases = [
            ("", service_account("apps:backend"), Ok(Some("acme"))),
            ("", service_account("apps:other"), Ok(None)),
            ("a, b", service_account("apps:backend"), Err(Reason::TenantRequired)),
            ("'org-*'", service_account("apps:backend"), Err(Reason::TenantRequired)),
            ("'org-*'", member_of(json!(["org-1", "elsewhere"])), Ok(Some("org-1"))),
            ("'org-*'", member_of(json!(["org-1", "org-2"])), Err(Reason::TenantRequired)),
        ];
        for (row, (ids, principal, expected)) in cases.into_iter().enumerate() {
            let found = only_tenant(&principal, || vec![Arc::new(account(ids))]).map_err(|refusal| refusal.reason);
            assert_eq!(found, expected.map(|id| id.map(str::to_owned)), "row {row}");
        }
    }
}
