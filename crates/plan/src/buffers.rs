//! Buffer planning: values whose lives do not overlap share memory.

use crate::{Capacity, Plan, Result, Value, ensure, stage::Stage};

/// Which buffer holds each value. A stage's outputs never share one with each other or with its inputs. A
/// convolution's counts as an output of the stage that makes its input too, so that one kernel may make both.
#[derive(Clone, Debug)]
pub struct Buffers {
    /// Each buffer's length in f32 numbers, at full capacity.
    pub lengths: Vec<usize>,
    homes: Vec<usize>,
}

impl Buffers {
    pub fn new(plan: &Plan, stages: &[Stage], capacity: Capacity) -> Self {
        let mut last_reader = vec![usize::MAX; plan.nodes().len()];
        for (at, stage) in stages.iter().enumerate() {
            stage.inputs().iter().for_each(|input| last_reader[input.0] = at);
        }
        let head = plan.draft_head();
        head.inspect(|head| last_reader[head.recalled.0] = usize::MAX);
        let (mut lengths, mut homes) = (Vec::<usize>::new(), vec![usize::MAX; plan.nodes().len()]);
        // The last stage that reads each buffer's present value.
        let mut busy_until: Vec<usize> = Vec::new();
        let mut made_at = vec![0; plan.nodes().len()];
        for (at, stage) in stages.iter().enumerate() {
            for out in stage.outputs() {
                made_at[out.0] = if let Stage::Conv { x, .. } = stage { made_at[x.0] } else { at };
                // A recall finds either in one place.
                if let Some(head) = head.filter(|head| head.carried == out) {
                    homes[out.0] = homes[head.recalled.0];
                    continue;
                }
                let shape = plan.shape(out);
                let length = shape.row_count(capacity.rows, capacity.outputs) * shape.width;
                let free = (0..lengths.len()).filter(|&buffer| busy_until[buffer] < made_at[out.0]);
                let home = free.min_by_key(|&buffer| lengths[buffer].abs_diff(length)).unwrap_or_else(|| {
                    lengths.push(0);
                    busy_until.push(0);
                    lengths.len() - 1
                });
                (lengths[home], busy_until[home], homes[out.0]) = (lengths[home].max(length), last_reader[out.0], home);
            }
        }
        Self { lengths, homes }
    }

    /// [`Self::home`], for a value of which the host writes or reads so many numbers.
    pub fn home_of(&self, value: Value, len: usize) -> Result<usize> {
        let home = self.homes.get(value.0).copied().unwrap_or(usize::MAX);
        ensure!(
            self.lengths.get(home).is_some_and(|&own| len <= own),
            "the device has no value of {len} numbers there"
        );
        Ok(home)
    }

    /// The buffer of a value that some stage makes.
    pub fn home(&self, value: Value) -> usize {
        self.homes[value.0]
    }
}
