//! A device with a second engine for the stateless matrix work of prompts.
//!
//! A *block* is a run of stages that keep no state: from one mixer's output projection, through the feed-forward network,
//! to the next mixer's input projections. The main device still holds everything, and so can redo any of them.

use crate::Member;
use crate::chunks::{self, LEAST_ROWS, MOST_ROWS};
use crate::flow::{Carried, Flow, Part, len};
use crate::layers::weight_bytes;
use crate::pipeline::{Chunk, Pipeline, Setback};
use crate::timeline::Timeline;
use crate::trial::Trial;
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{
    Assistant, Backend, CacheKind, CacheMemory, Capacity, Executor, Interval, MatmulPrecision, PAGE_TOKENS, Plan,
    Result, RowCosts, Rows, Skill, Step, Ticket, ensure,
};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

/// Tells the user of something that went wrong, and was made good.
pub type Warn = Arc<dyn Fn(&str) + Send + Sync>;

/// The rows of the trial: enough to show each side's speed.
const TRIAL_ROWS: usize = 256;

const CAPACITY: Capacity =
    Capacity { rows: MOST_ROWS, outputs: 1, context: MOST_ROWS, pages: 0, window_pages: 0, slots: 0 };

pub struct Assisted {
    main: Member,
    second: Member,
    /// Which stages may be lent; by default, all.
    lendable: Option<Vec<bool>>,
    /// Whether the second engine is used only where it is measured to gain, and left out if it cannot be.
    optional: bool,
    warn: Warn,
    /// What became of it in the last plan compiled.
    outcome: Mutex<String>,
}

impl Assisted {
    pub fn new(main: Member, second: Member, warn: Warn) -> Self {
        let outcome = Mutex::new(format!("prefill on {}", second.backend.describe()));
        Self { main, second, lendable: None, optional: false, warn, outcome }
    }

    pub fn optional(self, optional: bool) -> Self {
        Self { optional, ..self }
    }

    pub fn only(self, lendable: Vec<bool>) -> Self {
        Self { lendable: Some(lendable), ..self }
    }

    /// About what a second engine needs of its own memory: two blocks, and a bucket's activations.
    pub fn bytes(plan: &Plan, second: &dyn Backend) -> Result<usize> {
        let flow = Flow::new(plan)?;
        let bytes = |block: Range<usize>| weight_bytes(plan, &flow.stages[block], second);
        let largest = blocks(plan, &flow, |at| second.takes(plan, &flow.stages[at])).into_iter().map(bytes).max();
        Ok(largest.unwrap_or(0) * 5 / 2 + flow.activation_bytes(plan, CAPACITY))
    }

    fn start(&self, plan: &Plan, flow: &Flow, blocks: &[Range<usize>]) -> Result<Assistant> {
        let share =
            plan.holding(blocks.iter().flat_map(|block| &flow.stages[block.clone()])).with_memory_cap(self.second.cap);
        self.second.backend.assist(&share, CAPACITY, blocks)
    }
}

fn blocks(plan: &Plan, flow: &Flow, allowed: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    // The host writes and reads those for a whole step, which the pipeline would cut into chunks.
    if plan.named_inputs().next().is_some() || plan.named_outputs().next().is_some() {
        return Vec::new();
    }
    let lendable = |&at: &usize| {
        let stage = &flow.stages[at];
        let stateless = matches!(
            stage,
            Stage::Projections(_) | Stage::Elementwise(_) | Stage::Route { .. } | Stage::Combine { .. }
        );
        stateless && plan.shape(stage.outputs()[0]).rows == Rows::Tokens && allowed(at)
    };
    let numbers: Vec<usize> = (0..flow.count).filter(lendable).collect();
    let multiplies = |run: &&[usize]| run.iter().any(|&at| matches!(flow.stages[at], Stage::Projections(_)));
    numbers.chunk_by(|a, b| a + 1 == *b).filter(multiplies).map(|run| run[0]..run[0] + run.len()).collect()
}

impl Backend for Assisted {
    fn describe(&self) -> String {
        format!("{}; {}", self.main.backend.describe(), self.outcome.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Weights are staged once a step, so steps are long; but a GPU would have to hold their activations.
    fn preferred_rows(&self) -> usize {
        let own = self.main.backend.preferred_rows();
        if self.main.is_host { 4096 } else { own.max(4 * own.min(256)) }
    }

    fn interleaved_rows(&self) -> usize {
        self.main.backend.interleaved_rows()
    }

    fn row_costs(&self) -> RowCosts {
        self.main.backend.row_costs()
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        self.main.backend.matmul_precision().max(self.second.backend.matmul_precision())
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        let (flow, second) = (Flow::new(plan)?, &self.second.backend);
        let blocks = blocks(plan, &flow, |at| {
            second.takes(plan, &flow.stages[at]) && self.lendable.as_ref().is_none_or(|own| own[at])
        });
        let paged = Some(capacity.pages * PAGE_TOKENS).filter(|_| plan.has_full_attention());
        let rows = capacity.rows.min(capacity.context).min(paged.unwrap_or(usize::MAX));
        let tell = |outcome: String| *self.outcome.lock().unwrap_or_else(PoisonError::into_inner) = outcome;
        let mut main = self.main.backend.compile(plan, capacity)?;
        if blocks.is_empty() || rows < LEAST_ROWS {
            let cause = if blocks.is_empty() {
                "it can take no part of this model".into()
            } else {
                format!("no step has {LEAST_ROWS} tokens")
            };
            tell(format!("no prefill on {}, since {cause}", self.second.name));
            return Ok(main);
        }
        let starts = [0].into_iter().chain(blocks.iter().map(|block| block.end));
        let rounds: Vec<_> = starts
            .zip(&blocks)
            .map(|(start, block)| [flow.part(start..block.start), flow.part(block.clone())])
            .collect();
        let tried = self.start(plan, &flow, &blocks).and_then(|mut second| {
            let block = (rounds.len() / 2, &rounds[rounds.len() / 2][1]);
            let rows = if self.optional { 1 << rows.min(TRIAL_ROWS).ilog2() } else { LEAST_ROWS };
            let mut trial = Trial { plan, main: main.as_mut(), second: &mut second, block, rows };
            trial.check()?;
            let least = if self.optional { trial.least_rows(capacity.rows)? } else { LEAST_ROWS };
            Ok((second, least))
        });
        let name = &self.second.name;
        match &tried {
            Ok((_, least)) => tell(format!("prefill from {least} tokens on {}", second.describe())),
            Err(cause) => {
                ensure!(self.optional, "{name} cannot be the prefill device: {cause}");
                tell(format!("no prefill on {name}, since {cause}"));
            }
        }
        let lanes = [self.main.name.clone(), format!("{name}, prefill"), format!("{name}, staging")];
        Ok(Box::new(Machine {
            main,
            second: tried.ok(),
            home_rows: self.main.backend.preferred_rows(),
            tail: flow.part(blocks[blocks.len() - 1].end..usize::MAX),
            pipeline: Pipeline { rounds, lanes, timeline: Timeline::default() },
            spare: Vec::new(),
            whole: Carried::default(),
            warned: false,
            warn: self.warn.clone(),
            name: name.clone(),
        }))
    }
}

struct Machine {
    main: Box<dyn Executor>,
    /// With the fewest rows that it gets, until it fails.
    second: Option<(Assistant, usize)>,
    home_rows: usize,
    pipeline: Pipeline,
    /// The stages after the last block, which run on the whole step, and their inputs.
    tail: Part,
    whole: Carried,
    spare: Vec<Carried>,
    /// Of results that were not finite.
    warned: bool,
    warn: Warn,
    name: String,
}

impl Machine {
    fn run(&mut self, step: &Step, chunks: &mut [Chunk]) -> Result<Ticket> {
        let (main, mut setbacks) = (self.main.as_mut(), Vec::new());
        main.submit(&Step::of_copies(step.state_copies.clone()))?;
        self.pipeline.run(main, self.second.as_mut().map(|(second, _)| second), chunks, &mut setbacks)?;
        setbacks.into_iter().for_each(|setback| self.report(setback));
        self.pipeline.timeline.time(&self.pipeline.lanes[0], "head", || {
            for &(value, shape) in &self.tail.inputs {
                let mut rest = self.whole.make(value, len(shape, step));
                for Chunk { step, carried, .. } in &*chunks {
                    let own = &carried.get(value)[..len(shape, step)];
                    rest.split_off_mut(..own.len()).unwrap_or_default().copy_from_slice(own);
                }
            }
            self.whole.run(self.main.as_mut(), &mut Step { state_copies: Vec::new(), ..step.clone() }, &self.tail)
        })
    }

    fn report(&mut self, setback: Setback) {
        let (name, main) = (&self.name, &self.pipeline.lanes[0]);
        match setback {
            Setback::Failed(cause) if self.second.take().is_some() => {
                (self.warn)(&format!("the prefill device {name} failed, so {main} does its work from now on: {cause}"));
            }
            Setback::NotFinite if !std::mem::replace(&mut self.warned, true) => {
                (self.warn)(&format!(
                    "the prefill device {name} gave results that are not finite; {main} redoes any such work"
                ));
            }
            _ => {}
        }
    }
}

impl Executor for Machine {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        if step.drafting || step.tokens.len() < LEAST_ROWS {
            return self.main.submit(step);
        }
        let cuts = chunks::cut(step, self.second.as_ref().map_or(usize::MAX, |(_, least)| *least), self.home_rows);
        if let [(_, false)] = cuts[..] {
            return self.main.submit(step);
        }
        let chunk = |(rows, lent)| Chunk { step: step.rows(rows), lent, carried: self.spare.pop().unwrap_or_default() };
        let mut chunks: Vec<Chunk> = cuts.into_iter().map(chunk).collect();
        let ticket = self.run(step, &mut chunks);
        self.spare.extend(chunks.into_iter().map(|chunk| chunk.carried));
        self.spare.iter_mut().for_each(Carried::clear);
        ticket
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.main.wait(ticket)
    }

    fn cache_memory(&self) -> CacheMemory {
        self.main.cache_memory()
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        self.main.allocate(kind, number)
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.main.set_skill(slot, skill)
    }

    fn samples_tokens(&self) -> bool {
        self.main.samples_tokens()
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        self.main.wait_for_samples(ticket)
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        self.main.logits_of(outputs)
    }

    fn start_profile(&mut self) -> Result<()> {
        self.pipeline.timeline = Timeline::started();
        self.main.start_profile()
    }

    /// The lanes or, if no step was cut, the main device's own profile.
    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        let (own, lanes) = (self.main.take_profile()?, self.pipeline.timeline.take());
        Ok(if lanes.is_empty() { own } else { lanes })
    }

    fn measure_bandwidth(&mut self) -> Option<f64> {
        self.main.measure_bandwidth()
    }
}
