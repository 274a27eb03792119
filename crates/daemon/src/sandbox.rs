//! The daemon's state, and the context in which the gateway makes a call.

use std::{
    io,
    path::Path,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use thimble_files::{Files, Guard, limits::STORE_BYTES};
use thimble_policy::{FileRules, Operation, Verdict, WORKSPACE};
use thimble_proto::{
    Reason, Refusal, Result,
    internal::Context,
    pod::{KEPT_DIR, STATE_DIR},
};

use crate::{
    activity::Activity,
    archive,
    limits::{self, Confinement, Disk, Memory},
    process::{Children, Table},
};

pub struct Sandbox {
    pub activity: Arc<Activity>,
    pub children: Arc<Children>,
    pub processes: Table,
    pub files: Files,
    pub disk: Disk,
    pub memory: Memory,
    pub confinement: Confinement,
    /// Held during a restore.
    pub restoring: Arc<tokio::sync::Mutex<()>>,
    session: OnceLock<String>,
    last_rules: Mutex<Option<(String, Arc<FileRules>)>>,
}

/// One call of the gateway.
#[derive(Clone)]
pub struct Call {
    pub sandbox: Arc<Sandbox>,
    pub context: Context,
    pub rules: Arc<FileRules>,
}

impl Sandbox {
    pub fn start() -> io::Result<Arc<Self>> {
        let has_restarted = std::fs::create_dir(Path::new(STATE_DIR).join("started")).is_err();
        let sandbox = Arc::new(Self {
            activity: Activity::new(has_restarted, archive::is_torn()),
            children: Children::start()?,
            processes: Table::open(has_restarted)?,
            files: Files::new(WORKSPACE.into(), KEPT_DIR.into()),
            disk: Disk::default(),
            memory: Memory::find(),
            confinement: Confinement::default(),
            restoring: Arc::default(),
            session: OnceLock::new(),
            last_rules: Mutex::default(),
        });
        limits::watch(&sandbox)?;
        Ok(sandbox)
    }

    /// Admits a call, and takes on the limits in its context. The first call binds the pod to its session for good.
    pub fn begin_call(self: &Arc<Self>, context: Context) -> Result<Call> {
        let session = self.session.get_or_init(|| {
            // On a volume claim, these copies share the session's disk.
            self.files.limit_store(STORE_BYTES.min(context.disk_bytes / 8));
            context.session_uid.clone()
        });
        if *session != context.session_uid {
            return Err(fault("this pod serves another session"));
        }
        self.disk.set_limit(context.disk_bytes);
        self.memory.set_limit(context.memory_bytes);
        Ok(Call { sandbox: self.clone(), rules: self.rules(&context.file_rules)?, context })
    }

    fn rules(&self, json: &str) -> Result<Arc<FileRules>> {
        let mut last = self.last_rules.lock();
        match &*last {
            Some((text, rules)) if text == json => Ok(rules.clone()),
            _ => Ok(last.insert((json.to_owned(), Arc::new(FileRules::from_json(json).map_err(fault)?))).1.clone()),
        }
    }
}

impl Guard for Call {
    fn allows(&self, access: Operation, real_path: &Path) -> bool {
        if real_path.starts_with(STATE_DIR) {
            return false;
        }
        match self.rules.verdict(access, real_path) {
            Verdict::Allow => true,
            Verdict::Ask if self.context.moving && access == Operation::Delete => true,
            // A link or a directory can lead to a path under a rule that the approver was not shown.
            Verdict::Ask => {
                self.rules.asking(access, real_path).iter().all(|rule| self.context.approved_rules.contains(rule))
            }
            Verdict::Deny => false,
        }
    }

    fn reserve(&self, bytes: u64) -> bool {
        self.sandbox.disk.reserve(bytes)
    }
}

pub fn fault(cause: impl std::fmt::Display) -> Refusal {
    Reason::SandboxFault.because(format!("The sandbox could not do this: {cause}."))
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(fault)?
}
