//! The handle by which a client's connection is closed when its calls hold too much memory.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
};

use futures::task::AtomicWaker;

/// A front makes one for each connection, and ends the connection once this is closed.
#[derive(Clone, Default)]
pub struct Connection(Arc<State>);

#[derive(Default)]
struct State {
    is_closed: AtomicBool,
    server: AtomicWaker,
}

impl Connection {
    pub(super) fn close(&self) {
        self.0.is_closed.store(true, Ordering::SeqCst);
        self.0.server.wake();
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed.load(Ordering::SeqCst)
    }

    pub fn wake_when_closed(&self, waker: &Waker) {
        self.0.server.register(waker);
    }

    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}
