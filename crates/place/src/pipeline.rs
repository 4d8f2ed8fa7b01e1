//! One step on two engines, a layer at a time.
//!
//! The main device mixes one chunk while the second engine multiplies another, and a third thread stages the next block's
//! weights. So each block is staged once a step, however many chunks there are.

use crate::chunks::{blank, bucket};
use crate::flow::{Carried, Part};
use crate::timeline::Timeline;
use lowbeam_plan::{Assistant, Error, Executor, Result, Step};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

/// The stages up to the last that the second engine takes.
pub struct Pipeline {
    /// The main device's stages before each block, and the block.
    pub rounds: Vec<[Part; 2]>,
    /// Of the main device, of the second engine, and of its staging.
    pub lanes: [String; 3],
    pub timeline: Timeline,
}

pub struct Chunk {
    pub step: Step,
    pub lent: bool,
    pub carried: Carried,
}

/// Why the main device has run a block again.
pub enum Setback {
    NotFinite,
    Failed(Error),
}

type Outcome = std::result::Result<(), Setback>;

impl Pipeline {
    /// With no second engine, no chunk may be lent.
    pub fn run(
        &self,
        main: &mut dyn Executor,
        second: Option<&mut Assistant>,
        chunks: &mut [Chunk],
        setbacks: &mut Vec<Setback>,
    ) -> Result<()> {
        let ((lend, lent), (give_back, given_back)) = (channel(), channel());
        let buckets: Vec<_> =
            chunks.iter().filter(|chunk| chunk.lent).map(|chunk| bucket(chunk.step.tokens.len())).collect();
        thread::scope(|scope| {
            if let Some(second) = second.filter(|_| !buckets.is_empty()) {
                scope.spawn(move || self.assist(second, &buckets, lent, give_back));
            }
            self.lead(main, chunks, (lend, given_back), setbacks)
        })
    }

    fn lead(
        &self,
        main: &mut dyn Executor,
        chunks: &mut [Chunk],
        (lend, given_back): (Sender<Carried>, Receiver<(Carried, Outcome)>),
        setbacks: &mut Vec<Setback>,
    ) -> Result<()> {
        let gone = || Error::new("the prefill device's thread has ended");
        let mut run = |Chunk { step, carried, .. }: &mut Chunk, name, part| {
            self.timeline.time(&self.lanes[0], name, || carried.run(main, step, part)).map(|_| carried.leave(part))
        };
        for round in 0..=self.rounds.len() {
            for chunk in &mut *chunks {
                if let Some([_, block]) = round.checked_sub(1).map(|last| &self.rounds[last]) {
                    let mut done = false;
                    if chunk.lent {
                        let outcome;
                        (chunk.carried, outcome) = given_back.recv().map_err(|_| gone())?;
                        done = outcome.map_err(|setback| setbacks.push(setback)).is_ok();
                    }
                    if done { chunk.carried.leave(block) } else { run(chunk, "products", block)? }
                }
                if let Some([mixer, _]) = self.rounds.get(round) {
                    run(chunk, "mixer", mixer)?;
                    if chunk.lent {
                        lend.send(std::mem::take(&mut chunk.carried)).map_err(|_| gone())?;
                    }
                }
            }
        }
        Ok(())
    }

    /// After a failure it gives every chunk back as it came. It ends early if the main device has.
    fn assist(
        &self,
        second: &mut Assistant,
        buckets: &[usize],
        lent: Receiver<Carried>,
        give_back: Sender<(Carried, Outcome)>,
    ) -> Option<()> {
        let Assistant { executor, stage } = second;
        let mut stage = |block: usize| self.timeline.time(&self.lanes[2], "weights", || stage(block));
        let (mut steps, mut health) = (buckets.iter().map(|&rows| blank(rows)).collect::<Vec<_>>(), stage(0));
        for (number, [_, block]) in self.rounds.iter().enumerate() {
            thread::scope(|scope| {
                let next =
                    (health.is_ok() && number + 1 < self.rounds.len()).then(|| scope.spawn(|| stage(number + 1)));
                for step in &mut steps {
                    let mut carried = lent.recv().ok()?;
                    let outcome = self.timeline.time(&self.lanes[1], "products", || {
                        health = health.clone().and_then(|()| carried.run(executor.as_mut(), step, block).map(drop));
                        let finite = || block.outputs.iter().all(|&(value, _)| is_finite(carried.get(value)));
                        health
                            .clone()
                            .map_err(Setback::Failed)
                            .and_then(|()| finite().then_some(()).ok_or(Setback::NotFinite))
                    });
                    give_back.send((carried, outcome)).ok()?;
                }
                let staged =
                    next.map_or(Ok(()), |next| next.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
                health = health.clone().and(staged);
                Some(())
            })?;
        }
        Some(())
    }
}

/// With no early exit, so that it is vectorised.
pub fn is_finite(numbers: &[f32]) -> bool {
    numbers.iter().fold(true, |all, x| all & x.is_finite())
}
