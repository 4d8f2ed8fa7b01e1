//! A benchmark's time, by op.

use lowbeam_plan::Interval;
use serde::Serialize;
use std::{collections::BTreeMap, ops::Range};

/// One op's part in a profiled run of a [`Benchmark`](crate::Benchmark).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpTime {
    /// The device's name for its kernel or stage; a matmul's has the shape of its weights.
    pub name: String,
    /// The device that ran it, if there are several. Their ops are then whole runs of stages.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub lane: String,
    /// Its calls, divided by the number of steps in the run.
    pub calls_per_step: f64,
    /// The mean time that a call held up its step.
    pub mean_microseconds: f64,
    /// Its share of the time of all ops, from 0 to 1.
    pub share: f64,
    /// When each call ran, in seconds from the start of the run.
    #[serde(skip)]
    pub calls: Vec<Range<f64>>,
}

/// Sums the timed calls of a run of `steps` steps by device and op. The op that took longest comes first.
pub(super) fn time_by_op(intervals: Vec<Interval>, steps: usize) -> Vec<OpTime> {
    let total_seconds: f64 = intervals.iter().map(|interval| interval.seconds).sum();
    let mut calls_by_op = BTreeMap::<_, Vec<Range<f64>>>::new();
    for Interval { name, lane, start, seconds } in intervals {
        calls_by_op.entry((lane, name)).or_default().push(start..start + seconds);
    }
    let mut ops = Vec::new();
    for ((lane, name), calls) in calls_by_op {
        let call_count = calls.len() as f64;
        let seconds: f64 = calls.iter().map(|call| call.end - call.start).sum();
        ops.push(OpTime {
            name,
            lane,
            calls_per_step: call_count / steps as f64,
            mean_microseconds: 1e6 * seconds / call_count,
            share: seconds / total_seconds,
            calls,
        });
    }
    ops.sort_by(|a, b| b.share.total_cmp(&a.share));
    ops
}
