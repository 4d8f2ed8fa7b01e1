//! A benchmark's time, by op.

use lowbeam_plan::Interval;
use serde::Serialize;
use std::{collections::BTreeMap, ops::Range};

/// One op's part in a profiled run of a [`Benchmark`](crate::Benchmark).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpTime {
    /// The device's name for its kernel or stage; a product's has the shape of its weights.
    pub name: String,
    /// The device that ran it, if there are several. Their ops are then whole runs of stages.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub lane: String,
    /// Its calls over the run's steps.
    pub calls_per_step: f64,
    /// The mean time that a call held up its step.
    pub mean_microseconds: f64,
    /// Its share of the time of all ops, from 0 to 1.
    pub share: f64,
    /// When each call ran, in seconds from the start of the run.
    #[serde(skip)]
    pub calls: Vec<Range<f64>>,
}

/// The ops, longest first.
pub(crate) fn by_op(intervals: Vec<Interval>, steps: usize) -> Vec<OpTime> {
    let total: f64 = intervals.iter().map(|interval| interval.seconds).sum();
    let mut calls = BTreeMap::<_, Vec<_>>::new();
    for Interval { name, lane, start, seconds } in intervals {
        calls.entry((lane, name)).or_default().push(start..start + seconds);
    }
    let summarise = |((lane, name), calls): (_, Vec<Range<f64>>)| {
        let (count, seconds) = (calls.len() as f64, calls.iter().map(|call| call.end - call.start).sum::<f64>());
        let (calls_per_step, mean_microseconds) = (count / steps as f64, 1e6 * seconds / count);
        OpTime { name, lane, calls_per_step, mean_microseconds, share: seconds / total, calls }
    };
    let mut ops: Vec<_> = calls.into_iter().map(summarise).collect();
    ops.sort_by(|a, b| b.share.total_cmp(&a.share));
    ops
}
