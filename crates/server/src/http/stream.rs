//! A run as a body of server-sent events, or of lines of JSON. All events that are ready go out in one write.

use crate::{
    generation::Run,
    protocol::{Events, Reply},
    registry::Lease,
};
use hyper::body::{Body, Bytes, Frame};
use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

/// A stream that has been silent for a whole period gets a keep-alive.
const KEEP_ALIVE_PERIOD: Duration = Duration::from_secs(15);

pub struct EventStream {
    /// It is `None` once the last event has been written.
    run: Option<Run>,
    reply: Box<dyn Reply>,
    /// The events that have yet to be sent.
    events: Events,
    keep_alive_clock: Interval,
    /// Whether any event has been sent since the clock last ticked.
    sent_since_tick: bool,
    /// It keeps the model loaded, and so comes after the run.
    _lease: Arc<Lease>,
}

impl EventStream {
    pub fn new(run: Run, mut reply: Box<dyn Reply>, lease: Arc<Lease>) -> Self {
        let mut events = Events::default();
        reply.on_start(&run, &mut events);
        let mut keep_alive_clock = interval_at(Instant::now() + KEEP_ALIVE_PERIOD, KEEP_ALIVE_PERIOD);
        keep_alive_clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { run: Some(run), reply, events, keep_alive_clock, sent_since_tick: false, _lease: lease }
    }
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Self { run: unfinished_run, reply, events, keep_alive_clock, sent_since_tick, .. } = self.get_mut();
        let Some(run) = unfinished_run else { return Poll::Ready(None) };
        let polled = run.poll(context, &mut |run, index, change| reply.on_change(run, index, change, events));
        match &polled {
            Poll::Ready(Ok(())) => reply.on_end(run, events),
            Poll::Ready(Err(error)) => reply.on_error(run, error, events),
            Poll::Pending if events.is_empty() => {
                while keep_alive_clock.poll_tick(context).is_ready() {
                    if !*sent_since_tick {
                        reply.on_silence(run, events);
                    }
                    *sent_since_tick = false;
                }
            }
            Poll::Pending => *sent_since_tick = true,
        }
        if polled.is_ready() {
            *unfinished_run = None;
        }
        if events.is_empty() {
            return if polled.is_ready() { Poll::Ready(None) } else { Poll::Pending };
        }
        Poll::Ready(Some(Ok(Frame::data(events.take().into()))))
    }
}
