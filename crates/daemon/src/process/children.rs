//! Reaps every child, the orphans that PID 1 inherits included.

use std::{collections::HashMap, io, sync::Arc};

use parking_lot::{Condvar, Mutex};
use rustix::process::Pid;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use crate::sys::{self, Exit, Reaped, Spawn};

#[derive(Default)]
pub struct Children {
    /// Where to send the exit of each child that the daemon started itself.
    awaited: Mutex<HashMap<Pid, oneshot::Sender<Exit>>>,
    /// Whether there is any child, orphans included.
    exist: Mutex<bool>,
    appeared: Condvar,
}

impl Children {
    pub fn start() -> io::Result<Arc<Self>> {
        let children = Arc::new(Self::default());
        let mut sigchld = signal(SignalKind::child())?;
        let reaper = children.clone();
        tokio::spawn(async move {
            while sigchld.recv().await.is_some() {
                while reaper.reap_one() {
                    tokio::task::consume_budget().await;
                }
            }
        });
        Ok(children)
    }

    pub fn spawn(&self, spawn: &Spawn<'_>) -> io::Result<(Pid, oneshot::Receiver<Exit>)> {
        *self.exist.lock() = true;
        self.appeared.notify_all();
        let pid = sys::spawn(spawn)?;
        let (sender, exit) = oneshot::channel();
        self.awaited.lock().insert(pid, sender);
        Ok((pid, exit))
    }

    pub fn exist(&self) -> bool {
        *self.exist.lock()
    }

    /// Blocks the thread until there is a child, so that the watchdog of an idle sandbox never wakes.
    pub fn block_until_any(&self) {
        self.appeared.wait_while(&mut self.exist.lock(), |exist| !*exist);
    }

    /// Returns whether a child had exited.
    fn reap_one(&self) -> bool {
        match sys::reap() {
            Reaped::Child(pid, exit) => {
                if let Some(waiter) = self.awaited.lock().remove(&pid) {
                    let _ = waiter.send(exit);
                }
                true
            }
            Reaped::NoneYet => false,
            Reaped::NoChildren => {
                *self.exist.lock() = false;
                false
            }
        }
    }
}
