//! A run as a body of server-sent events. All events that are ready go out in one write.

use crate::{
    protocol::{Events, Reply},
    run::Run,
};
use hyper::body::{Body, Bytes, Frame};
use std::{
    convert::Infallible,
    mem,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub struct Stream {
    /// Until the last event.
    run: Option<Run>,
    reply: Box<dyn Reply>,
    events: Events,
    clock: Interval,
    /// Nothing has been sent since the clock last ticked.
    quiet: bool,
}

impl Stream {
    pub fn new(run: Run, mut reply: Box<dyn Reply>) -> Self {
        let mut events = Events::default();
        reply.begin(&run, &mut events);
        let mut clock = interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { run: Some(run), reply, events, clock, quiet: true }
    }
}

impl Body for Stream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Self { run: running, reply, events, clock, quiet } = self.get_mut();
        let Some(run) = running else { return Poll::Ready(None) };
        let polled = run.poll(context, &mut |run, index, change| reply.change(run, index, change, events));
        match &polled {
            Poll::Ready(Ok(())) => reply.end(run, events),
            Poll::Ready(Err(error)) => reply.fail(run, error, events),
            Poll::Pending if events.0.is_empty() => {
                while clock.poll_tick(context).is_ready() {
                    if mem::replace(quiet, true) {
                        reply.keep_alive(run, events);
                    }
                }
            }
            Poll::Pending => *quiet = false,
        }
        running.take_if(|_| polled.is_ready());
        if events.0.is_empty() {
            return Poll::Pending;
        }
        Poll::Ready(Some(Ok(Frame::data(mem::take(&mut events.0).into()))))
    }
}
