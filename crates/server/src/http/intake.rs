//! Reads a request's body, and runs the CPU work on it away from the threads that stream.
//!
//! That work is parsing, rendering the chat template, tokenizing, compiling grammars and encoding images. It waits for
//! a blocking thread in one of four lanes, so that costly requests hold up no ordinary one. Large bodies have a lane,
//! and so have large grammars and images.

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

/// An ordinary task that takes longer than this gives up its place in the lane, and goes on as a slow task.
const SLOW_AFTER: Duration = Duration::from_millis(100);

/// The lanes. A permit of a lane's semaphore is the right to run one task.
pub struct Intake {
    /// How long a client may stall in sending a body.
    body_timeout: Duration,
    ordinary_tasks: Arc<Semaphore>,
    large_body_tasks: Arc<Semaphore>,
    large_grammar_tasks: Arc<Semaphore>,
    image_tasks: Arc<Semaphore>,
    slow_tasks: Arc<Semaphore>,
    /// A permit is the right to hold one large body in memory.
    large_bodies: Arc<Semaphore>,
    /// A permit is the right to hold one byte of a large body that has images.
    image_body_bytes: Arc<Semaphore>,
}

impl Intake {
    pub fn new(body_timeout: Duration, ordinary_tasks: usize) -> Self {
        let permits = |count| Arc::new(Semaphore::new(count));
        Self {
            body_timeout,
            ordinary_tasks: permits(ordinary_tasks),
            large_body_tasks: permits(1),
            large_grammar_tasks: permits(1),
            image_tasks: permits(limits::IMAGE_TASKS),
            slow_tasks: permits(limits::SLOW_TASKS),
            large_bodies: permits(limits::LARGE_BODIES),
            image_body_bytes: permits(limits::IMAGE_BODIES_BYTES),
        }
    }

    /// Reads a whole body, and chooses the request's lane by its size.
    pub async fn read_body(&self, mut body: Body) -> Result<(Vec<u8>, Lane)> {
        if body.size_hint().lower() > limits::BODY_BYTES as u64 {
            return Err(Error::too_large());
        }
        let mut bytes = Vec::new();
        let mut memory_permit = None;
        let mut began = Instant::now();
        loop {
            // A client may neither stall for the timeout, nor fall that far behind the lowest rate.
            let earned = Duration::from_secs((bytes.len() / limits::BODY_BYTES_PER_SECOND) as u64);
            let deadline = (began + earned).min(Instant::now()) + self.body_timeout;
            let frame = match timeout_at(deadline, body.frame()).await {
                Ok(Some(Ok(frame))) => frame,
                Ok(Some(Err(error))) => return Err(Error::new(400, format!("the body could not be read: {error}"))),
                Ok(None) => {
                    let lane = self.lane(bytes.len(), memory_permit);
                    return Ok((bytes, lane));
                }
                Err(_) => return Err(Error::new(408, "the body came too slowly")),
            };
            if let Some(data) = frame.data_ref() {
                bytes.extend_from_slice(data);
            }
            if bytes.len() > limits::BODY_BYTES {
                return Err(Error::too_large());
            }
            if bytes.len() > limits::LARGE_BODY_BYTES && memory_permit.is_none() {
                memory_permit = Some(acquire(&self.large_bodies).await);
                // The wait for the permit was not the client's fault.
                began = Instant::now();
            }
        }
    }

    /// For a request that has turned out to need a large grammar.
    pub fn move_to_grammar_lane(&self, lane: Lane) -> Lane {
        Lane { tasks: self.large_grammar_tasks.clone(), slow_tasks: None, ..lane }
    }

    /// For a request that has turned out to have images. It may wait long, so a large body gives up its permit for one
    /// of another pool. To wait for that one would hold up large texts too.
    pub fn move_to_image_lane(&self, mut lane: Lane) -> Result<Lane> {
        if lane.memory_permit.is_some() {
            let is_full = |_| Error::new(429, "too many images wait to be encoded; retry later").code("queue_full");
            let permit =
                self.image_body_bytes.clone().try_acquire_many_owned(lane.body_bytes as u32).map_err(is_full)?;
            lane.memory_permit = Some(Arc::new(permit));
        }
        Ok(Lane { tasks: self.image_tasks.clone(), slow_tasks: None, ..lane })
    }

    /// Only a large body has a `memory_permit`.
    fn lane(&self, body_bytes: usize, memory_permit: Option<OwnedSemaphorePermit>) -> Lane {
        match memory_permit {
            Some(permit) => Lane {
                tasks: self.large_body_tasks.clone(),
                slow_tasks: None,
                body_bytes,
                memory_permit: Some(Arc::new(permit)),
            },
            None => Lane {
                tasks: self.ordinary_tasks.clone(),
                slow_tasks: Some(self.slow_tasks.clone()),
                body_bytes,
                memory_permit: None,
            },
        }
    }
}

/// Where one request's tasks wait for a blocking thread, first come first served.
pub struct Lane {
    tasks: Arc<Semaphore>,
    /// Where a task goes on after [`SLOW_AFTER`]. Only the ordinary lane has this.
    slow_tasks: Option<Arc<Semaphore>>,
    body_bytes: usize,
    /// A large body's right to be in memory.
    memory_permit: Option<Arc<OwnedSemaphorePermit>>,
}

impl Lane {
    /// Waits for the lane, and runs `work` on a blocking thread. If the client has gone by the end of the work, the
    /// result is dropped.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let mut task_permit = acquire(&self.tasks).await;
        let slow_tasks = self.slow_tasks.clone();
        let memory_permit = self.memory_permit.clone();
        // A spawned task holds the permits, because the work may go on for a moment after a hang-up drops this future.
        let task = tokio::spawn(async move {
            let mut work = pin!(run_blocking(work));
            let become_slow = async {
                let Some(slow_tasks) = slow_tasks else { return future::pending().await };
                sleep(SLOW_AFTER).await;
                acquire(&slow_tasks).await
            };
            let result = tokio::select! {
                result = &mut work => result,
                slow_permit = become_slow => {
                    // This releases the lane's permit to the next request.
                    task_permit = slow_permit;
                    work.await
                }
            };
            drop(task_permit);
            drop(memory_permit);
            result?
        });
        task.await.map_err(|_| Error::shutting_down())?
    }
}

/// Runs `work` on a blocking thread, outside any lane. A panic fails only its own request.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    task::spawn_blocking(work).await.map_err(|_| Error::new(500, "the server met a fault of its own in this request"))
}

async fn acquire(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_owned().await.expect("the semaphores are never closed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_images_leave_room_for_large_texts_and_are_bounded_themselves() {
        let intake = Intake::new(Duration::MAX, 1);
        let send_image = || {
            let permit = intake.large_bodies.clone().try_acquire_owned().unwrap();
            intake.move_to_image_lane(intake.lane(limits::BODY_BYTES / 2, Some(permit))).ok()
        };
        let mut waiting: Vec<Lane> = std::iter::from_fn(send_image).collect();
        assert_eq!(waiting.len(), 32);
        assert_eq!(intake.large_bodies.available_permits(), limits::LARGE_BODIES);
        waiting.pop();
        assert!(send_image().is_some());
    }
}
