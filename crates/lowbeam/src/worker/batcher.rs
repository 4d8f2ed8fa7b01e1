//! The thread that owns an encoder's executor, and packs the inputs of all requests into steps.
//!
//! The requests take turns to add one input each, so a short request is not held up by a long one.

use super::{
    activity::Activity,
    encoder_runner::EncoderRunner,
    lock,
    mailbox::{self, Receiver, Sender},
    owned_thread::OwnedThread,
    permit::Permits,
};
use crate::error::{Error, ErrorKind, Result};
use lowbeam_text::EncoderInput;
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, mpsc},
};

/// An input's vector. An error is the last thing that a request gets.
pub(crate) type Encoded = Result<Vec<f32>>;

/// The handle of an encoder's thread.
pub(crate) struct Batcher {
    thread: OwnedThread<Request>,
    activity: Arc<Mutex<Activity>>,
    permits: Permits,
}

struct Request {
    /// Those that have not been run.
    inputs: VecDeque<EncoderInput>,
    results: Sender<Encoded>,
}

impl Batcher {
    /// Starts the thread. At most `slots + queue` requests may be under way.
    pub fn new(runner: EncoderRunner, slots: usize, queue: usize) -> Result<Self> {
        let activity = Arc::new(Mutex::new(Activity { slots, ..Activity::default() }));
        let published = activity.clone();
        let thread = OwnedThread::spawn(move |inbox| run_requests(runner, &inbox, &published))?;
        Ok(Self { thread, activity, permits: Permits::new(slots, queue) })
    }

    pub fn activity(&self) -> Activity {
        *lock(&self.activity)
    }

    /// Adds a request, whose results come in the order of its inputs. It fails if the queue is full.
    pub fn add(&self, inputs: Vec<EncoderInput>) -> Result<Receiver<Encoded>> {
        let (results, receiver) = mailbox::open(self.permits.acquire()?);
        self.thread.send(Request { inputs: inputs.into(), results });
        Ok(receiver)
    }
}

/// The thread's loop: it sleeps until a request comes, and then runs steps until none is left.
fn run_requests(mut runner: EncoderRunner, inbox: &mpsc::Receiver<Request>, activity: &Mutex<Activity>) {
    while let Ok(first_request) = inbox.recv() {
        let mut requests = vec![first_request];
        loop {
            requests.extend(inbox.try_iter());
            // A mailbox has no backlog once its reader has gone, or once an error has closed it.
            requests.retain(|request| !request.inputs.is_empty() && request.results.backlog().is_some());
            lock(activity).running = requests.len();
            if requests.is_empty() {
                break;
            }
            let (inputs, owners) = take_inputs(&mut requests, &runner);
            let vectors = runner.run(&inputs);
            count_step(&mut lock(activity), &inputs);
            deliver(vectors, &owners, &requests);
            // The request whose turn it was goes first in the next step.
            let next_turn = owners.last().map_or(0, |last| last + 1);
            requests.rotate_left(next_turn);
        }
    }
}

/// Takes the inputs of one step from the requests in turn. Each comes with the index of its request.
fn take_inputs(requests: &mut [Request], runner: &EncoderRunner) -> (Vec<EncoderInput>, Vec<usize>) {
    let mut inputs = Vec::new();
    let mut owners = Vec::new();
    let mut tokens = 0;
    while requests.iter().any(|request| !request.inputs.is_empty()) {
        for (index, request) in requests.iter_mut().enumerate() {
            let Some(next) = request.inputs.front() else { continue };
            tokens += next.ids.len();
            if !inputs.is_empty() && !runner.has_room_for(inputs.len() + 1, tokens) {
                return (inputs, owners);
            }
            inputs.extend(request.inputs.pop_front());
            owners.push(index);
        }
    }
    (inputs, owners)
}

fn count_step(activity: &mut Activity, inputs: &[EncoderInput]) {
    activity.steps += 1;
    activity.prompt_tokens += inputs.iter().map(|input| input.ids.len() as u64).sum::<u64>();
}

/// Gives each request its vectors of one step, and closes the mailboxes of those that have ended or failed.
fn deliver(vectors: Result<Vec<Vec<f32>>>, owners: &[usize], requests: &[Request]) {
    let mut by_request: Vec<Vec<Encoded>> = vec![Vec::new(); requests.len()];
    match vectors {
        Ok(vectors) => {
            for (vector, &owner) in vectors.into_iter().zip(owners) {
                by_request[owner].push(require_finite(vector));
            }
        }
        Err(error) => {
            for &owner in owners {
                by_request[owner].push(Err(error.clone()));
            }
        }
    }
    for (request, results) in requests.iter().zip(by_request) {
        if request.inputs.is_empty() || results.iter().any(Result::is_err) {
            request.results.close(results);
        } else if !results.is_empty() {
            request.results.send(results);
        }
    }
}

fn require_finite(vector: Vec<f32>) -> Encoded {
    if vector.iter().all(|number| number.is_finite()) {
        return Ok(vector);
    }
    Err(Error::new(ErrorKind::Model, "the model's result is not finite; check its files with `lowbeam verify`"))
}
