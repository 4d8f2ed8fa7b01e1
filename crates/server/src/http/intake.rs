//! Reads a request's body, and does the slow work on it away from the threads that stream.

use crate::{
    error::{Error, Result},
    limits,
};
use axum::body::{Body, HttpBody};
use http_body_util::BodyExt;
use std::{future, pin::pin, sync::Arc, time::Duration};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task,
    time::{Instant, sleep, timeout_at},
};

/// A turn that takes longer leaves its lane to the next request.
const QUICK_TURN: Duration = Duration::from_millis(100);

pub struct Intake {
    timeout: Duration,
    /// Turns at parsing, rendering, tokenizing and compiling.
    small_turns: Arc<Semaphore>,
    large_turns: Arc<Semaphore>,
    grammar_turns: Arc<Semaphore>,
    slow_turns: Arc<Semaphore>,
    large_bodies: Arc<Semaphore>,
}

impl Intake {
    pub fn new(timeout: Duration, threads: usize) -> Self {
        let permits = |count| Arc::new(Semaphore::new(count));
        Self {
            timeout,
            small_turns: permits(threads),
            large_turns: permits(1),
            grammar_turns: permits(1),
            slow_turns: permits(limits::SLOW_TURNS),
            large_bodies: permits(limits::LARGE_BODIES),
        }
    }

    /// The lane for a request that has turned out to need a large grammar.
    pub fn grammar_lane(&self, old: Lane) -> Lane {
        Lane { turns: self.grammar_turns.clone(), slow_turns: None, large: old.large }
    }

    pub async fn read(&self, mut body: Body) -> Result<(Vec<u8>, Lane)> {
        let too_large = || Error::new(413, format!("the body is over the limit of {} MiB", limits::BODY_BYTES >> 20));
        if body.size_hint().lower() > limits::BODY_BYTES as u64 {
            return Err(too_large());
        }
        let (mut bytes, mut large, mut began) = (Vec::new(), None, Instant::now());
        loop {
            let earned = Duration::from_secs((bytes.len() / limits::BODY_BYTES_A_SECOND) as u64);
            let deadline = (began + earned).min(Instant::now()) + self.timeout;
            let frame = timeout_at(deadline, body.frame()).await;
            let Some(frame) = frame.map_err(|_| Error::new(408, "the body came too slowly"))? else {
                let turns = if large.is_some() { &self.large_turns } else { &self.small_turns };
                return Ok((
                    bytes,
                    Lane {
                        turns: turns.clone(),
                        slow_turns: large.is_none().then(|| self.slow_turns.clone()),
                        large: large.map(Arc::new),
                    },
                ));
            };
            let frame = frame.map_err(|error| Error::new(400, format!("the body could not be read: {error}")))?;
            bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            if bytes.len() > limits::BODY_BYTES {
                return Err(too_large());
            }
            if bytes.len() > limits::LARGE_BODY_BYTES && large.is_none() {
                large = Some(acquire(&self.large_bodies).await);
                began = Instant::now();
            }
        }
    }
}

/// Where a request waits for its turns, first come first served.
pub struct Lane {
    turns: Arc<Semaphore>,
    /// Where a turn goes on that is not quick, if others should not have to wait for it.
    slow_turns: Option<Arc<Semaphore>>,
    /// A large body's right to be in memory.
    large: Option<Arc<OwnedSemaphorePermit>>,
}

impl Lane {
    /// If the client has gone by the end of the work, the result is dropped.
    pub async fn turn<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let mut permit = acquire(&self.turns).await;
        let (slow_turns, large) = (self.slow_turns.clone(), self.large.clone());
        // The permits stay with the work, which may go on for a moment after a hang-up.
        let turn = tokio::spawn(async move {
            let mut work = pin!(blocking(work));
            let step_aside = async {
                let Some(slow_turns) = slow_turns else { return future::pending().await };
                sleep(QUICK_TURN).await;
                acquire(&slow_turns).await
            };
            let outcome = tokio::select! {
                outcome = &mut work => outcome,
                slow_permit = step_aside => {
                    permit = slow_permit;
                    work.await
                }
            };
            drop((permit, large));
            outcome?
        });
        turn.await.map_err(|_| Error::new(503, "the server is shutting down; send the request again"))?
    }
}

/// A panic fails only its own request.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    task::spawn_blocking(work).await.map_err(|_| Error::new(500, "the server met a fault of its own in this request"))
}

async fn acquire(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_owned().await.expect("the semaphores are never closed")
}
