//! An actor mailbox: a bounded queue of closures for the task or thread that owns a value.

use harness_proto::{Error, ErrorCategory, Result};
use tokio::sync::{mpsc, oneshot};

const DEFAULT_CAPACITY: usize = 1024;

pub type ActorOperation<T> = Box<dyn FnOnce(&mut T) + Send>;

pub struct ActorMailbox<T>(mpsc::Sender<ActorOperation<T>>);

impl<T> Clone for ActorMailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> ActorMailbox<T> {
    pub fn new() -> (Self, mpsc::Receiver<ActorOperation<T>>) {
        Self::with_capacity(DEFAULT_CAPACITY)
    }

    pub fn with_capacity(capacity: usize) -> (Self, mpsc::Receiver<ActorOperation<T>>) {
        let (sender, messages) = mpsc::channel(capacity);
        (Self(sender), messages)
    }

    pub fn get_free_queue_capacity(&self) -> usize {
        self.0.capacity()
    }

    /// Like [`Self::send`], but returns `false` immediately if the queue is full.
    pub fn try_send(&self, operation: impl FnOnce(&mut T) + Send + 'static) -> bool {
        self.0.try_send(Box::new(operation)).is_ok()
    }

    /// Queues `operation` for the owner without awaiting the result. Does nothing if the owner has
    /// exited.
    pub async fn send(&self, operation: impl FnOnce(&mut T) + Send + 'static) {
        self.0.send(Box::new(operation)).await.ok();
    }

    /// Runs `operation` on the owner, and returns the result.
    pub async fn call_actor<R: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut T) -> R + Send + 'static,
    ) -> Result<R> {
        let (reply, response) = oneshot::channel();
        self.send(move |owner| drop(reply.send(operation(owner))))
            .await;
        response
            .await
            .map_err(|_| Error::new(ErrorCategory::Unreachable, "harnessd is stopping"))
    }
}
