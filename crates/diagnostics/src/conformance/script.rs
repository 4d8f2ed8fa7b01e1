//! Ways to cut the same three sequences into steps. However they are cut, each row must get the same result.
//!
//! A script plays the engine's part, as awkwardly as the engine might: its block tables are shuffled, recurrent states
//! move to another slot between steps, and some spans end in draft tokens that are then rejected.

use fastrand::Rng;
use lowbeam_plan::{
    Capacity, Executor, ImageEmbedding, Images, Index, PAGE_TOKENS, Plan, Result, Span, Step, Value, ensure,
};
use std::{ops::RangeInclusive, sync::Arc};

pub const SEQUENCES: usize = 3;

/// Spans of so many tokens also verify [`REJECTED_DRAFT`], whose results and states are then thrown away.
const SPANS_WITH_DRAFT: RangeInclusive<usize> = 2..=5;
const REJECTED_DRAFT: [u32; 2] = [11, 4];

/// Each sequence's recurrent state goes round a ring of so many slots.
const SLOTS_PER_SEQUENCE: u32 = 8;

/// A number of tokens for each sequence.
type TokenCounts = [usize; SEQUENCES];

/// An image in one of the sequences, whose tokens lie on a grid.
struct ScriptImage {
    sequence: usize,
    position: usize,
    height: u32,
    width: u32,
}

/// One way to cut the sequences into steps.
pub struct Script {
    pub name: &'static str,
    /// The first sequence is the longest.
    lengths: TokenCounts,
    /// The most tokens that each sequence gets in each step. The list repeats until all sequences are done.
    steps: &'static [TokenCounts],
    images: &'static [ScriptImage],
}

/// Three scripts for the same sequences.
pub struct Scripts {
    pub all_at_once: Script,
    /// Prefill chunks of many sizes, mixed with decoding.
    pub ragged: Script,
    /// One long prefill, and then steps of at most one token a sequence.
    pub decoding: Script,
}

impl Scripts {
    const fn new(lengths: TokenCounts, ragged: &'static [TokenCounts], decoding: &'static [TokenCounts]) -> Self {
        Self {
            all_at_once: Script { name: "all at once", lengths, steps: &[[usize::MAX; SEQUENCES]], images: &[] },
            ragged: Script { name: "ragged", lengths, steps: ragged, images: &[] },
            decoding: Script { name: "decoding", lengths, steps: decoding, images: &[] },
        }
    }

    const fn with_images(mut self, images: &'static [ScriptImage]) -> Self {
        self.all_at_once.images = images;
        self.ragged.images = images;
        self.decoding.images = images;
        self
    }

    pub fn all(&self) -> [&Script; 3] {
        [&self.all_at_once, &self.ragged, &self.decoding]
    }
}

pub const SHORT: Scripts = Scripts::new(
    [203, 70, 9],
    &[[37, 1, 0], [1, 1, 1], [2, 0, 0], [0, 3, 2], [64, 17, 1], [5, 9, 0]],
    &[[190, 60, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 1]],
);

/// These are long enough that attention splits its keys among blocks.
pub const LONG: Scripts = Scripts::new(
    [1100, 300, 9],
    &[[400, 130, 0], [1, 1, 1], [2, 0, 0], [21, 3, 2], [100, 17, 1]],
    &[[1090, 290, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 1]],
);

/// The first of these is just longer than the 256 keys at which a GPU starts to split attention.
pub const MEDIUM: Scripts = Scripts::new(
    [275, 12, 9],
    &[[130, 7, 0], [1, 1, 1], [2, 0, 0]],
    &[[270, 10, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 1]],
);

/// No ragged step of these has more than 8 rows, and no span of any step has a draft.
pub const FEW_ROWS: Scripts = Scripts::new([8, 1, 1], &[[6, 1, 1], [1, 0, 0]], &[[6, 1, 0], [1, 1, 1]]);

/// No step of these cuts a sequence, as an encoder needs. The sequence of one token takes the kernels of decoding.
pub const WHOLE: Scripts = Scripts::new([275, 70, 1], &[[0, 70, 1], [275, 0, 0]], &[[275, 70, 0], [0, 0, 1]]);

/// The ragged steps of these cut two of the images, unless the plan needs them whole. The last sequence has none.
pub const WITH_IMAGES: Scripts = SHORT.with_images(&[
    ScriptImage { sequence: 0, position: 5, height: 4, width: 3 },
    ScriptImage { sequence: 0, position: 50, height: 7, width: 12 },
    ScriptImage { sequence: 1, position: 0, height: 2, width: 3 },
]);

/// The sequences of these are the patches of an image each, as a vision tower gets them.
pub const PATCHES: Scripts = WHOLE.with_images(&[
    ScriptImage { sequence: 0, position: 0, height: 11, width: 25 },
    ScriptImage { sequence: 1, position: 0, height: 10, width: 7 },
]);

/// What a script gathers of one result: a row for each token, sequence after sequence.
pub struct Output {
    /// The name of a named output. The logits have none, and those of an MTP head follow the model's.
    pub name: Option<String>,
    pub numbers: Vec<f32>,
    width: usize,
}

impl Output {
    pub fn rows(&self) -> impl Iterator<Item = &[f32]> {
        self.numbers.chunks(self.width)
    }
}

impl Script {
    pub fn capacity(&self) -> Capacity {
        let rows = self.lengths.iter().sum();
        let pages = SEQUENCES * self.pages_per_sequence() + 1;
        let context = self.pages_per_sequence() * PAGE_TOKENS;
        let slots = SEQUENCES * SLOTS_PER_SEQUENCE as usize;
        Capacity { rows, outputs: rows, context, pages, window_pages: pages, slots }
    }

    fn pages_per_sequence(&self) -> usize {
        self.lengths[0].div_ceil(PAGE_TOKENS)
    }

    /// Runs all steps, and returns the logits and then each of the plan's named outputs.
    pub fn run(&self, plan: &Plan, executor: &mut dyn Executor, skill_slots: [u32; SEQUENCES]) -> Result<Vec<Output>> {
        let mut sequences = self.sequences(plan, skill_slots)?;
        let mut logits = Recording::new(plan, plan.output());
        let mut draft_logits = Recording::new(plan, plan.logits(true));
        let mut named_outputs: Vec<_> = plan.named_outputs().map(|(_, value)| Recording::new(plan, value)).collect();

        for most_tokens in self.steps.iter().cycle() {
            if sequences.iter().all(|sequence| sequence.remaining() == 0) {
                break;
            }
            let mut round = Round::new();
            for (sequence, &most) in sequences.iter_mut().zip(most_tokens) {
                let count = most.min(sequence.remaining());
                if count > 0 {
                    round.add(plan, sequence, count);
                }
            }

            write_named_inputs(plan, executor, &round.model.step)?;
            logits.run(executor, &round.model)?;
            for output in &mut named_outputs {
                output.read(executor, &round.model)?;
            }
            if plan.mtp_head().is_some() {
                draft_logits.run(executor, &round.first_draft)?;
                draft_logits.run(executor, &round.second_draft)?;
            }
        }

        let mut all_logits = logits.into_output(None);
        all_logits.numbers.extend(draft_logits.into_output(None).numbers);
        let mut outputs = vec![all_logits];
        for ((name, _), recording) in plan.named_outputs().zip(named_outputs) {
            outputs.push(recording.into_output(Some(name.into())));
        }
        Ok(outputs)
    }

    /// The sequences at their start. All scripts give them the same tokens, but each gives them other pages.
    fn sequences(&self, plan: &Plan, skill_slots: [u32; SEQUENCES]) -> Result<Vec<Sequence>> {
        let mut page_random = Rng::with_seed(self.steps[0][0] as u64);
        let mut shuffled_pages = || {
            let mut pages: Vec<u32> = (0..self.capacity().pages as u32).collect();
            page_random.shuffle(&mut pages);
            pages
        };
        let pages = shuffled_pages();
        let window_pages = shuffled_pages();

        let vocabulary = plan.table_rows(Index::Token).unwrap_or(1) as u32;
        let mut token_random = Rng::with_seed(1);
        let mut sequences = Vec::new();
        for (index, length) in self.lengths.into_iter().enumerate() {
            let page_range = index * self.pages_per_sequence()..(index + 1) * self.pages_per_sequence();
            sequences.push(Sequence {
                index,
                tokens: (0..length).map(|_| token_random.u32(..vocabulary)).collect(),
                images: self.images_of(index, plan)?,
                position: 0,
                pages: pages[page_range.clone()].to_vec(),
                window_pages: window_pages[page_range].to_vec(),
                slot: index as u32 * SLOTS_PER_SEQUENCE,
                skill_slot: skill_slots[index],
            });
        }
        Ok(sequences)
    }

    /// A sequence's images, with features within ±1.
    fn images_of(&self, sequence: usize, plan: &Plan) -> Result<Images> {
        let mut random = Rng::with_seed(sequence as u64);
        let embed = |&ScriptImage { position, height, width, .. }: &ScriptImage| {
            let positions: Vec<_> = (0..height * width).map(|index| [0, index / width, index % width]).collect();
            let tokens = positions.len();
            let features = (0..tokens * plan.image_width()).map(|_| 2.0 * random.f32() - 1.0).collect();
            (position, Arc::new(ImageEmbedding { tokens, features, positions, ..ImageEmbedding::default() }))
        };
        Images::new(self.images.iter().filter(|image| image.sequence == sequence).map(embed).collect())
    }
}

struct Sequence {
    index: usize,
    tokens: Vec<u32>,
    images: Images,
    /// The number of tokens that have been run.
    position: usize,
    pages: Vec<u32>,
    window_pages: Vec<u32>,
    /// The slot that holds its recurrent state now.
    slot: u32,
    skill_slot: u32,
}

impl Sequence {
    fn remaining(&self) -> usize {
        self.tokens.len() - self.position
    }

    /// The slot that lies so many places further round this sequence's ring.
    fn slot_ahead(&self, places: usize) -> u32 {
        let ring_start = self.slot / SLOTS_PER_SEQUENCE * SLOTS_PER_SEQUENCE;
        ring_start + (self.slot + places as u32) % SLOTS_PER_SEQUENCE
    }

    /// The block tables of full and of sliding-window attention, for the positions before `end`.
    fn block_tables(&self, end: usize) -> [&[u32]; 2] {
        let page_count = end.div_ceil(PAGE_TOKENS);
        [&self.pages[..page_count], &self.window_pages[..page_count]]
    }
}

/// A step that asks for the logits of every row, and which of its rows count.
struct Batch {
    step: Step,
    /// This has an entry for each span.
    kept: Vec<KeptRows>,
}

/// The first rows of a span, which are all but those of rejected draft tokens.
struct KeptRows {
    sequence: usize,
    count: usize,
}

impl Batch {
    /// Adds a span of a sequence. The results of its first `kept` tokens count.
    fn push(&mut self, sequence: &Sequence, tokens: &[u32], position: usize, kept: usize) -> &mut Span {
        self.kept.push(KeptRows { sequence: sequence.index, count: kept });
        let block_tables = sequence.block_tables(position + tokens.len());
        let span = self.step.push(tokens, position, block_tables, sequence.slot, tokens.len());
        span.images = sequence.images.clone();
        span
    }
}

/// A step of the model, and the two steps of an MTP head that follow it if the plan has one.
struct Round {
    model: Batch,
    /// This runs the head on the same tokens, from the model's hidden states.
    first_draft: Batch,
    /// This runs one further token of each sequence that has just ended, from the head's own hidden state.
    second_draft: Batch,
}

impl Round {
    fn new() -> Self {
        let batch = |step| Batch { step, kept: Vec::new() };
        let drafting = Step { drafting: true, ..Step::default() };
        Self { model: batch(Step::default()), first_draft: batch(drafting.clone()), second_draft: batch(drafting) }
    }

    /// Adds the next `count` tokens of a sequence and the rest of an image that must stay whole, and moves past them.
    fn add(&mut self, plan: &Plan, sequence: &mut Sequence, count: usize) {
        let start = sequence.position;
        let image_cut_at = |end: usize| sequence.images.cut_at(end).filter(|_| plan.needs_whole_images());
        let end = image_cut_at(start + count).map_or(start + count, |image| image.end);
        let count = end - start;
        let has_draft = SPANS_WITH_DRAFT.contains(&count) && image_cut_at(end + REJECTED_DRAFT.len()).is_none();
        if start > 0 && plan.is_recurrent() {
            self.model.step.state_copies.push((sequence.slot, sequence.slot_ahead(1)));
            sequence.slot = sequence.slot_ahead(1);
        }

        let mut tokens = sequence.tokens[start..end].to_vec();
        if has_draft {
            tokens.extend(REJECTED_DRAFT);
        }
        let first_row = self.model.step.tokens.len();
        self.model.push(sequence, &tokens, start, count).skill = sequence.skill_slot;
        if has_draft && plan.is_recurrent() {
            let saved_slots: Vec<u32> = (1..tokens.len()).map(|rows| sequence.slot_ahead(rows)).collect();
            self.model.step.save_states(&saved_slots);
            // The sequence rolls back to the state after its last real token.
            sequence.slot = sequence.slot_ahead(count);
        }

        self.first_draft.push(sequence, &tokens[..count], start, count).mtp_hidden_row = first_row;
        if end == sequence.tokens.len() {
            let last_row = self.first_draft.step.tokens.len() - 1;
            self.second_draft.push(sequence, &REJECTED_DRAFT[..1], end, 1).mtp_hidden_row = last_row;
        }
        sequence.position = end;
    }
}

/// Gives each named input numbers within ±1. A row depends only on its token and position, and so on no script.
fn write_named_inputs(plan: &Plan, executor: &mut dyn Executor, step: &Step) -> Result<()> {
    for (_, input) in plan.named_inputs() {
        let mut numbers = Vec::new();
        for (&token, position) in step.tokens.iter().zip(step.positions()) {
            let mut random = Rng::with_seed(((input.0 as u64) << 48) | ((position as u64) << 32) | u64::from(token));
            numbers.extend((0..plan.shape(input).width).map(|_| 2.0 * random.f32() - 1.0));
        }
        executor.write(input, &numbers)?;
    }
    Ok(())
}

/// The rows of one value that each sequence has had so far.
struct Recording {
    value: Value,
    /// The numbers for one token.
    width: usize,
    by_sequence: [Vec<f32>; SEQUENCES],
}

impl Recording {
    fn new(plan: &Plan, value: Value) -> Self {
        let shape = plan.shape(value);
        Self { value, width: shape.row_count(1, 1) * shape.width, by_sequence: Default::default() }
    }

    /// Runs a step, and records its logits.
    fn run(&mut self, executor: &mut dyn Executor, batch: &Batch) -> Result<()> {
        let ticket = executor.submit(&batch.step)?;
        let logits = executor.wait(ticket)?;
        ensure!(logits.len() == batch.step.outputs.len() * self.width, "a step gave too few logits");
        self.keep(batch, logits);
        Ok(())
    }

    /// Records a named output of the step that has just run.
    fn read(&mut self, executor: &mut dyn Executor, batch: &Batch) -> Result<()> {
        let mut numbers = vec![f32::NAN; batch.step.tokens.len() * self.width];
        executor.read(self.value, &mut numbers)?;
        self.keep(batch, &numbers);
        Ok(())
    }

    fn keep(&mut self, batch: &Batch, numbers: &[f32]) {
        for (span, kept) in batch.step.spans.iter().zip(&batch.kept) {
            let rows = &numbers[span.rows.start * self.width..][..kept.count * self.width];
            self.by_sequence[kept.sequence].extend_from_slice(rows);
        }
    }

    fn into_output(self, name: Option<String>) -> Output {
        Output { name, numbers: self.by_sequence.concat(), width: self.width }
    }
}
