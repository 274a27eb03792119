//! Objects for the unit tests of several modules.

use thimble_runtime::cluster::{SandboxPod, sandbox::Inspection};

/// A pod that runs and has passed its inspection. Its UID is its name.
pub fn usable_pod(name: &str) -> SandboxPod {
    let address = [10, 0, 0, 1].into();
    let inspection = Inspection { address, restarts: 0, certificate: String::new(), valid: true, interrupted: false };
    SandboxPod {
        name: name.into(),
        uid: name.into(),
        running: true,
        address: Some(address),
        inspection: Some(inspection),
        ..SandboxPod::default()
    }
}

/// The status, in YAML, of a session whose last pod is `p` and whose latest save was made from `pod_uid`.
pub fn saved(cause: &str, pod_uid: &str) -> String {
    let save = format!("archive: a, at: '2027-01-01T01:00:00Z', podUid: {pod_uid}, cause: {cause}");
    format!("incarnation: old, podUid: p, saved: {{{save}, stoppedProcesses: 0}}")
}
