//! The daemon's state, and the context in which the gateway makes a call.

use std::{
    io,
    path::Path,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use thimble_files::{Files, Guard, chunked::Cache, limits::STORE_BYTES};
use thimble_policy::{FileRules, Operation, Verdict, WORKSPACE};
use thimble_proto::{
    Result,
    internal::Context,
    pod::{KEPT_DIR, STATE_DIR},
};

use crate::{
    activity::Activity,
    fault::fault,
    journal::Journal,
    limits::{Confinement, Disk, Memory},
    process::{Children, ProcessTable},
    restore_markers, sys,
};

pub struct Sandbox {
    pub activity: Arc<Activity>,
    pub children: Arc<Children>,
    pub processes: ProcessTable,
    pub files: Files,
    pub disk: Disk,
    pub memory: Memory,
    pub confinement: Confinement,
    pub journal: Arc<Journal>,
    /// Held during a save or a restore, so that a second one waits its turn.
    pub transfer_lock: Arc<tokio::sync::Mutex<SaveMemory>>,
    /// The UID of the one session that this pod serves.
    session: OnceLock<String>,
    /// The file rules of the latest call, as JSON and parsed. They seldom change between calls.
    last_rules: Mutex<Option<(String, Arc<FileRules>)>>,
}

/// What one save leaves for the next.
#[derive(Default)]
pub struct SaveMemory {
    pub cache: Cache,
    /// Some write since the files were last read in full may have left their times unchanged.
    pub may_miss_writes: bool,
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
        // The directory outlives the container, so only the pod's first daemon can create it.
        let has_restarted = std::fs::create_dir(Path::new(STATE_DIR).join("started")).is_err();
        let mut files = Files::new(WORKSPACE.into(), KEPT_DIR.into());
        if sys::is_gvisor() {
            // A command could kill the daemon through a new thread: see `threads`.
            files = files.starting_no_threads();
        }
        Ok(Arc::new(Self {
            activity: Activity::new(has_restarted, restore_markers::is_incomplete()),
            children: Children::start()?,
            processes: ProcessTable::open(has_restarted)?,
            files,
            disk: Disk::default(),
            memory: Memory::find()?,
            confinement: Confinement::default(),
            journal: Arc::default(),
            transfer_lock: Arc::default(),
            session: OnceLock::new(),
            last_rules: Mutex::default(),
        }))
    }

    /// Admits a call, and takes on the limits in its context. The first call binds the pod to its session for good.
    pub fn begin_call(self: &Arc<Self>, context: Context) -> Result<Call> {
        let session = self.session.get_or_init(|| {
            // The copies of files that are kept for diffs share the session's disk, if that is a volume claim.
            self.files.limit_store(STORE_BYTES.min(context.disk_bytes / 8));
            context.session_uid.clone()
        });
        if *session != context.session_uid {
            return Err(fault("this pod serves another session"));
        }
        self.disk.set_limit(context.disk_bytes);
        self.memory.set_limit(context.memory_bytes);
        let rules = self.parse_rules(&context.file_rules)?;
        Ok(Call { sandbox: self.clone(), context, rules })
    }

    fn parse_rules(&self, json: &str) -> Result<Arc<FileRules>> {
        let mut last = self.last_rules.lock();
        if let Some((text, rules)) = &*last
            && text == json
        {
            return Ok(rules.clone());
        }
        let rules = Arc::new(FileRules::from_json(json).map_err(fault)?);
        *last = Some((json.to_owned(), rules.clone()));
        Ok(rules)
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
                let need_approval = self.rules.asking(access, real_path);
                need_approval.iter().all(|rule| self.context.approved_rules.contains(rule))
            }
            Verdict::Deny => false,
        }
    }

    fn reserve(&self, bytes: u64) -> bool {
        self.sandbox.disk.reserve(bytes)
    }
}
