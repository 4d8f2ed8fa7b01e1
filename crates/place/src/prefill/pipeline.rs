//! Runs the chunks of one step on two devices, a layer at a time.
//!
//! Three threads work at once. The main device runs attention for one chunk, the prefill device runs a block for
//! another, and a third thread uploads the next block's weights. So each block's weights are uploaded once a step,
//! however many chunks there are.

use super::chunks::{blank_step, bucket};
use crate::dataflow::{Dataflow, Segment};
use crate::host_values::HostValues;
use crate::timeline::Timeline;
use lowbeam_plan::{Assistant, Error, Executor, Result, Step, Ticket};
use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

/// A model's stages, divided between the main device and the prefill device.
pub struct Pipeline {
    rounds: Vec<Round>,
    /// The stages after the last block. They run on the whole step, not in chunks.
    tail: Segment,
    /// The tail's inputs. This is a field only so that its memory is reused.
    tail_values: HostValues,
    lanes: Lanes,
    pub timeline: Timeline,
}

/// About one layer of the model.
struct Round {
    /// The stages that only the main device runs: attention or a recurrent layer, and at first the embedding.
    mixer: Segment,
    /// The stages after those, which can be offloaded.
    block: Segment,
}

/// The names of the three threads in a profile.
struct Lanes {
    main: String,
    prefill: String,
    staging: String,
}

/// Some rows of a step on their way through the pipeline.
pub struct Chunk {
    pub step: Step,
    /// Whether the prefill device runs its blocks.
    pub is_offloaded: bool,
    pub values: HostValues,
}

/// Why the main device has had to run a block again.
pub enum PrefillFault {
    NotFinite,
    Failed(Error),
}

/// What the prefill device's thread returns for one chunk and one block.
struct Reply {
    /// After a fault, these still have the block's inputs.
    values: HostValues,
    fault: Option<PrefillFault>,
}

impl Pipeline {
    pub fn new(dataflow: &Dataflow, blocks: &[Range<usize>], main_name: &str, prefill_name: &str) -> Self {
        let mut rounds = Vec::new();
        let mut next_stage = 0;
        for block in blocks {
            let mixer = dataflow.segment(next_stage..block.start);
            rounds.push(Round { mixer, block: dataflow.segment(block.clone()) });
            next_stage = block.end;
        }
        let lanes = Lanes {
            main: main_name.into(),
            prefill: format!("{prefill_name}, prefill"),
            staging: format!("{prefill_name}, staging"),
        };
        let tail = dataflow.segment(next_stage..Step::END);
        Self { rounds, tail, tail_values: HostValues::default(), lanes, timeline: Timeline::default() }
    }

    /// Takes every chunk to the end of the last block, and returns the faults that the main device has made good.
    /// Without a prefill device, no chunk may be offloaded.
    pub fn run_rounds(
        &self,
        main: &mut dyn Executor,
        prefill: Option<&mut Assistant>,
        chunks: &mut [Chunk],
    ) -> Result<Vec<PrefillFault>> {
        let (request_sender, request_receiver) = channel();
        let (reply_sender, reply_receiver) = channel();
        let offloaded = chunks.iter().filter(|chunk| chunk.is_offloaded);
        let padded_steps: Vec<Step> = offloaded.map(|chunk| blank_step(bucket(chunk.step.tokens.len()))).collect();
        thread::scope(|scope| {
            if let Some(prefill) = prefill
                && !padded_steps.is_empty()
            {
                scope.spawn(move || self.drive_prefill_device(prefill, padded_steps, request_receiver, reply_sender));
            }
            self.drive_main_device(main, chunks, request_sender, reply_receiver)
        })
    }

    /// Joins the chunks' values, and runs the rest of the step on them.
    pub fn run_tail(&mut self, main: &mut dyn Executor, step: &Step, chunks: &[Chunk]) -> Result<Ticket> {
        self.timeline.time(&self.lanes.main, "head", || {
            for input in &self.tail.inputs {
                let joined = self.tail_values.allocate(input.value, input.len_in(step));
                let mut start = 0;
                for chunk in chunks {
                    // This leaves out the rows with which the chunk was padded.
                    let len = input.len_in(&chunk.step);
                    joined[start..start + len].copy_from_slice(&chunk.values.get(input.value)[..len]);
                    start += len;
                }
            }
            self.tail_values.run(main, &mut Step { state_copies: Vec::new(), ..step.clone() }, &self.tail)
        })
    }

    /// The main device's thread. For each chunk in turn, it finishes one round's block and then runs the next round's
    /// mixer. It takes the channels by value, so that the other thread stops if this one fails.
    fn drive_main_device(
        &self,
        main: &mut dyn Executor,
        chunks: &mut [Chunk],
        requests: Sender<HostValues>,
        replies: Receiver<Reply>,
    ) -> Result<Vec<PrefillFault>> {
        let thread_ended = || Error::new("the prefill device's thread has ended");
        let mut faults = Vec::new();
        for index in 0..=self.rounds.len() {
            let previous_block = index.checked_sub(1).map(|previous| &self.rounds[previous].block);
            for chunk in &mut *chunks {
                if let Some(block) = previous_block {
                    if chunk.is_offloaded {
                        let Reply { values, fault } = replies.recv().map_err(|_| thread_ended())?;
                        chunk.values = values;
                        if let Some(fault) = fault {
                            faults.push(fault);
                            self.run_on_main(main, chunk, block, "products")?;
                        }
                    } else {
                        self.run_on_main(main, chunk, block, "products")?;
                    }
                    chunk.values.release_dead_inputs(block);
                }
                if let Some(Round { mixer, .. }) = self.rounds.get(index) {
                    self.run_on_main(main, chunk, mixer, "mixer")?;
                    chunk.values.release_dead_inputs(mixer);
                    if chunk.is_offloaded {
                        requests.send(std::mem::take(&mut chunk.values)).map_err(|_| thread_ended())?;
                    }
                }
            }
        }
        Ok(faults)
    }

    fn run_on_main(&self, main: &mut dyn Executor, chunk: &mut Chunk, segment: &Segment, name: &str) -> Result<()> {
        self.timeline.time(&self.lanes.main, name, || chunk.values.run(main, &mut chunk.step, segment))?;
        Ok(())
    }

    /// The prefill device's thread. `steps` has a step for each offloaded chunk, in the order in which they come.
    ///
    /// Once the device has failed, every chunk goes back as it came. The thread ends early, with `None`, if the main
    /// device's has.
    fn drive_prefill_device(
        &self,
        prefill: &mut Assistant,
        mut steps: Vec<Step>,
        requests: Receiver<HostValues>,
        replies: Sender<Reply>,
    ) -> Option<()> {
        let Assistant { executor, stage } = prefill;
        let mut upload_weights = |block: usize| self.timeline.time(&self.lanes.staging, "weights", || stage(block));
        let mut failure = upload_weights(0).err();
        for (index, Round { block, .. }) in self.rounds.iter().enumerate() {
            thread::scope(|scope| {
                let wants_next_block = failure.is_none() && index + 1 < self.rounds.len();
                let upload = wants_next_block.then(|| scope.spawn(|| upload_weights(index + 1)));
                for step in &mut steps {
                    let mut values = requests.recv().ok()?;
                    let fault = self.timeline.time(&self.lanes.prefill, "products", || {
                        if failure.is_none() {
                            failure = values.run(executor.as_mut(), step, block).err();
                        }
                        match &failure {
                            Some(error) => Some(PrefillFault::Failed(error.clone())),
                            None if has_finite_outputs(&values, block) => None,
                            None => Some(PrefillFault::NotFinite),
                        }
                    });
                    replies.send(Reply { values, fault }).ok()?;
                }
                if let Some(upload) = upload
                    && let Err(error) = upload.join().unwrap_or_else(|panic| resume_unwind(panic))
                {
                    failure.get_or_insert(error);
                }
                Some(())
            })?;
        }
        Some(())
    }
}

/// Whether a segment that has run gave only finite numbers.
pub fn has_finite_outputs(values: &HostValues, segment: &Segment) -> bool {
    // The inner loop has no early exit, so that it is vectorised.
    let is_finite = |numbers: &[f32]| numbers.iter().fold(true, |all, number| all & number.is_finite());
    segment.outputs.iter().all(|output| is_finite(values.get(output.value)))
}
