//! What a session is entitled to: its spec, within its template and tenant. The operator, the gateway and the egress
//! proxy each work it out from their own caches with this one pure function.

mod grants;
mod path_pattern;
mod proxy_variables;
pub mod ranges;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use thimble_policy::Span;

use crate::resources::{
    Cause, Phase, Problem, Quantity, Resources, SandboxSession, SandboxTemplate, SandboxTemplateSpec, SandboxTenant,
    VolumeClaim,
};

pub use self::{
    grants::{Destination, Grant, Protected, check_template_rules},
    path_pattern::is_plain_path,
    proxy_variables::proxy_variables,
};

const DAY: u64 = 24 * 60 * 60;
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_mins(15);
pub const DEFAULT_CHECKPOINT_INTERVAL: Duration = Duration::from_mins(5);

/// Resources with every default filled in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub cpu: Quantity,
    pub memory: Quantity,
    pub disk: Quantity,
    pub processes: u32,
}

impl Size {
    const DEFAULT: Self = Self {
        cpu: Quantity::millis(1000),
        memory: Quantity::mebibytes(2 << 10),
        disk: Quantity::mebibytes(10 << 10),
        processes: 1024,
    };
    const MINIMUM: Self =
        Self { cpu: Quantity::millis(10), memory: Quantity::mebibytes(32), disk: Quantity::mebibytes(8), processes: 1 };

    pub fn of(template: &SandboxTemplateSpec) -> Self {
        Self::DEFAULT.with(template.resources)
    }

    fn with(self, given: Resources) -> Self {
        Self {
            cpu: given.cpu.unwrap_or(self.cpu),
            memory: given.memory.unwrap_or(self.memory),
            disk: given.disk.unwrap_or(self.disk),
            processes: given.processes.unwrap_or(self.processes),
        }
    }

    fn fields(self) -> [(&'static str, Quantity); 4] {
        let processes = Quantity::millis(u128::from(self.processes) * 1000);
        [("cpu", self.cpu), ("memory", self.memory), ("disk", self.disk), ("processes", processes)]
    }

    /// The first field in which this is larger, with both values.
    fn excess_over(self, other: Self) -> Option<(&'static str, Quantity, Quantity)> {
        for ((name, own), (_, limit)) in self.fields().into_iter().zip(other.fields()) {
            if own > limit {
                return Some((name, own, limit));
            }
        }
        None
    }

    pub fn check_minimum(self) -> Result<(), String> {
        let Some((field, least, given)) = Self::MINIMUM.excess_over(self) else { return Ok(()) };
        Err(format!("resources.{field}: {given} is too little; a sandbox needs at least {least}."))
    }
}

impl std::ops::Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let processes = self.processes.saturating_add(other.processes);
        Self { cpu: self.cpu + other.cpu, memory: self.memory + other.memory, disk: self.disk + other.disk, processes }
    }
}

impl std::ops::Sub for Size {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        let processes = self.processes.saturating_sub(other.processes);
        Self { cpu: self.cpu - other.cpu, memory: self.memory - other.memory, disk: self.disk - other.disk, processes }
    }
}

pub struct Entitlements {
    pub tenant: Arc<SandboxTenant>,
    pub template: Arc<SandboxTemplate>,
    pub idle_timeout: Duration,
    pub checkpoint_interval: Duration,
    pub keeps_history: bool,
    pub size: Size,
    /// Set if its files are on a volume claim.
    pub volume: Option<VolumeClaim>,
    pub grants: Vec<Grant>,
    /// The first thing that the session asks for and does not get. This keeps a new session from starting, while one
    /// that has already started goes on without that thing.
    pub refused: Option<Problem>,
}

impl Entitlements {
    pub fn new(
        session: &SandboxSession,
        tenant: Arc<SandboxTenant>,
        template: Arc<SandboxTemplate>,
        protected: &Protected,
    ) -> Self {
        let spec = &session.spec;
        let offer = &template.spec;
        let size = Size::of(offer).with(spec.resources);
        let (grants, ungranted_egress) = grants::grant(spec.egress.as_deref(), offer, protected);
        let refused = first_refusal(session, &template, size, ungranted_egress);
        Self {
            idle_timeout: spec.idle_timeout.or(offer.idle_timeout).map_or(DEFAULT_IDLE_TIMEOUT, Span::get),
            checkpoint_interval: offer.workspace.checkpoint_interval.map_or(DEFAULT_CHECKPOINT_INTERVAL, Span::get),
            keeps_history: offer.workspace.history.unwrap_or(true),
            size,
            volume: volume(session, offer),
            grants,
            refused,
            tenant,
            template,
        }
    }
}

/// Checks the size, the TTL and the egress of a session against its template, in that order.
fn first_refusal(
    session: &SandboxSession,
    template: &SandboxTemplate,
    size: Size,
    ungranted_egress: Option<String>,
) -> Option<Problem> {
    let name = template.name_any();
    if let Err(message) = size.check_minimum() {
        return Some(Cause::Invalid.because(message));
    }
    let max_size = Size::of(&template.spec).with(template.spec.max_resources);
    if let Some((field, asked, most)) = size.excess_over(max_size) {
        let message = format!("resources.{field}: {asked} is more than the {most} that template {name} allows.");
        return Some(Cause::NotGranted.because(message));
    }
    let longest = max_ttl(&template.spec);
    if let Some(ttl) = session.spec.ttl
        && ttl > longest
    {
        let message = format!("ttl: {ttl} is more than the {longest} that template {name} allows.");
        return Some(Cause::NotGranted.because(message));
    }
    let destination = ungranted_egress?;
    Some(Cause::NotGranted.because(format!("{destination} lies outside the egress rules of template {name}.")))
}

/// The template decides where a new session's files go. They then stay there, whatever becomes of the template.
fn volume(session: &SandboxSession, template: &SandboxTemplateSpec) -> Option<VolumeClaim> {
    let offered = template.workspace.volume_claim.clone();
    let status = session.state();
    if status.incarnation.is_none() {
        return offered;
    }
    (status.durable == Some(true)).then(|| offered.unwrap_or_default())
}

fn default_ttl(template: &SandboxTemplateSpec) -> Span {
    template.ttl.unwrap_or(Span::from_secs(DAY))
}

fn max_ttl(template: &SandboxTemplateSpec) -> Span {
    template.max_ttl.unwrap_or(Span::from_secs(30 * DAY).max(default_ttl(template)))
}

/// When a session ends. Neither editing nor deleting its template shortens the life of a session that has started.
pub fn expiry(session: &SandboxSession, template: Option<&SandboxTemplateSpec>) -> Timestamp {
    let end_after = |ttl: Span| session.created_at().saturating_add(ttl.get()).unwrap_or(Timestamp::MAX);
    let status = session.state();
    if status.phase == Phase::Expired
        && let Some(expired_at) = status.expires_at
    {
        return expired_at.min(Timestamp::now());
    }

    // Until a session has started, its status may only hold a guess that was made without the template.
    let has_started = status.incarnation.is_some();
    let recorded = if has_started || template.is_none() { status.expires_at } else { None };

    let wanted = match session.spec.ttl {
        Some(ttl) => end_after(ttl),
        None => recorded.unwrap_or_else(|| end_after(template.map_or(Span::from_secs(DAY), default_ttl))),
    };
    let template_limit = template.map(|template| end_after(max_ttl(template)));
    // The later of the two, or the one that is known.
    let limit = template_limit.max(recorded).unwrap_or(Timestamp::MAX);
    wanted.min(limit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{entitlements, entitlements_of, session, template};

    #[test]
    fn where_the_files_live_is_settled_when_the_session_starts() {
        let on_volume = |status| {
            ["", "workspace: {volumeClaim: {}}"]
                .map(|offer| entitlements_of(&session("", status), offer).volume.is_some())
        };
        assert_eq!(on_volume(""), [false, true]);
        assert_eq!(on_volume("incarnation: i"), [false, false]);
        assert_eq!(on_volume("incarnation: i, durable: true"), [true, true]);
    }

    #[test]
    fn a_session_gets_no_more_than_its_template_allows() {
        let refusal = |spec, offer| entitlements(spec, offer).refused.map(|problem| problem.message);
        assert_eq!(refusal("resources: {cpu: 500m}, ttl: 30d", ""), None);
        assert_eq!(refusal("resources: {cpu: 4}", "maxResources: {cpu: 4}"), None);
        assert_eq!(
            refusal("resources: {cpu: 2}", "").unwrap(),
            "resources.cpu: 2 is more than the 1 that template default allows."
        );
        assert_eq!(
            refusal("ttl: 90m", "maxTtl: 1h").unwrap(),
            "ttl: 1h30m is more than the 1h that template default allows."
        );
        assert_eq!(
            refusal("resources: {memory: 512m}", "").unwrap(),
            "resources.memory: 512m is too little; a sandbox needs at least 32Mi."
        );
    }

    #[test]
    fn expiry_follows_the_spec_within_the_template() {
        let started = "incarnation: i, expiresAt: '2027-01-01T05:00:00Z'";
        let hour = |spec, status, offer: Option<&str>| {
            let end = expiry(&session(spec, status), offer.map(template).as_ref().map(|template| &template.spec));
            (end.as_second() - session("", "").created_at().as_second()) / 3600
        };
        assert_eq!(hour("", "", Some("")), 24);
        assert_eq!(hour("", "", Some("maxTtl: 2h")), 2);
        assert_eq!(hour("ttl: 9h", started, Some("maxTtl: 7h")), 7);
        assert_eq!(hour("ttl: 1h", started, Some("")), 1);
        assert_eq!(hour("", started, Some("ttl: 1h, maxTtl: 1h")), 5);
        assert_eq!(hour("ttl: 9h", started, None), 5);
    }
}
