//! Hashed n-gram embeddings. Their table can be larger than all other weights together, and a token needs only a few of
//! its rows. So no back end loads it: it stays in its file, and the host reads those rows before each step.

use crate::{Builder, Op, Plan, Result, Rows, SAMPLED, Shape, Step, Value, ensure, fuse, stage::Stage};
use lowbeam_codec::{Matrix, OpenMatrix};
use rayon::prelude::*;
use std::{collections::HashMap, sync::Arc};

/// Fewer tokens than this are not worth a thread.
const TOKENS_PER_TASK: usize = 16;

/// A token and those before it, the newest first.
type RecentTokens = [u32; NgramHash::MAX_ORDER];

/// Hashes the n-grams that end at a token, from its bigram up. Each order has equally many *heads*, and each head finds
/// a row in its own range of the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NgramHash {
    /// A factor for each token of the longest n-gram, the newest first.
    pub multipliers: Vec<u64>,
    /// The first row of each head, and its number of rows.
    pub heads: Vec<(u64, u64)>,
    /// No n-gram reaches back past this token. It also stands for the tokens before the first.
    pub separator: u32,
}

impl NgramHash {
    /// The most tokens in an n-gram.
    pub const MAX_ORDER: usize = 8;

    /// Each head's row for a token, given with those before it, the newest first.
    pub fn rows<'a>(&'a self, recent: &'a [u32]) -> impl Iterator<Item = usize> + 'a {
        let heads_per_order = self.heads.len() / (self.multipliers.len() - 1);
        self.heads.iter().enumerate().map(move |(head, &(first_row, row_count))| {
            let order = 2 + head / heads_per_order;
            let mut hash = 0;
            let mut is_cut_off = false;
            for (age, &token) in recent[..order].iter().enumerate() {
                let token = if is_cut_off { self.separator } else { token };
                is_cut_off |= age > 0 && token == self.separator;
                hash ^= u64::from(token).wrapping_mul(self.multipliers[age]);
            }
            (first_row + hash % row_count) as usize
        })
    }
}

#[derive(Debug)]
pub struct NgramTable {
    pub hash: NgramHash,
    /// The table's rows, in pieces of which only the last may be shorter than the first.
    pub shards: Vec<Matrix>,
}

impl NgramTable {
    /// The shard that has a row of the table, and the row within it.
    pub(crate) fn locate(&self, row: usize) -> (usize, usize) {
        let shard_rows = self.shards[0].rows();
        (row / shard_rows, row % shard_rows)
    }

    pub(crate) fn has_same_weights(&self, other: &Self) -> bool {
        self.shards.len() == other.shards.len() && self.shards.iter().zip(&other.shards).all(|(a, b)| a.is(b))
    }
}

impl Builder {
    pub fn ngram_embed(&mut self, table: NgramTable) -> Result<Value> {
        let NgramTable { hash, shards } = &table;
        let order = hash.multipliers.len();
        let head_count = hash.heads.len();
        let heads_fit = (2..=NgramHash::MAX_ORDER).contains(&order) && head_count.is_multiple_of(order - 1);
        ensure!(heads_fit && !shards.is_empty(), "{head_count} heads cannot embed n-grams of up to {order} tokens");
        let first = &shards[0];
        for (index, shard) in shards.iter().enumerate() {
            let rows_fit = shard.rows() == first.rows() || (index + 1 == shards.len() && shard.rows() < first.rows());
            ensure!(rows_fit && shard.cols() == first.cols(), "{} must be shaped as {}", shard.name(), first.name());
        }
        let rows: usize = shards.iter().map(Matrix::rows).sum();
        let lies_within =
            |&(first_row, count): &(u64, u64)| count > 0 && first_row.saturating_add(count) <= rows as u64;
        ensure!(
            hash.heads.iter().all(lies_within),
            "the n-gram heads do not lie within the {rows} rows of their table"
        );
        let shape = Shape { rows: Rows::Tokens, choices: None, width: head_count * first.cols() };
        self.push(Op::NgramEmbed { table: Arc::new(table) }, shape)
    }
}

/// Runs the [`Stage::NgramEmbed`]s of a fast back end, which writes their results before it starts a step.
pub struct NgramLookups(Vec<Lookup>);

struct Lookup {
    /// The index of its stage.
    stage: usize,
    out: Value,
    /// Whether it is a part of the MTP head.
    is_drafting: bool,
    table: Arc<NgramTable>,
    /// The shards, if the file holds them as they are decoded. Otherwise each step makes the rows that it needs.
    mapped_shards: Option<Vec<OpenMatrix>>,
    /// The last tokens of the sequence in each state slot.
    by_slot: HashMap<u32, RecentTokens>,
    /// The table's row for each head of each token of the present step.
    rows: Vec<usize>,
    embeddings: Vec<f32>,
}

impl NgramLookups {
    /// Opens the tables that this device holds, and checks their hashes.
    pub fn new(plan: &Plan) -> Result<Self> {
        let mut lookups = Vec::new();
        for (index, stage) in fuse(plan).iter().enumerate() {
            if let &Stage::NgramEmbed { out } = stage
                && let Op::NgramEmbed { table } = &plan.nodes()[out.0].op
                && plan.holds(out)
            {
                let is_mapped = table.shards.iter().all(Matrix::opens_in_place);
                lookups.push(Lookup {
                    stage: index,
                    out,
                    is_drafting: plan.runs(out, true),
                    table: table.clone(),
                    mapped_shards: is_mapped.then(|| table.shards.iter().map(Matrix::open).collect()).transpose()?,
                    by_slot: HashMap::new(),
                    rows: Vec::new(),
                    embeddings: Vec::new(),
                });
            }
        }
        Ok(Self(lookups))
    }

    /// Whether a step hashes a token that the step before has sampled, so that the host must wait for that.
    pub fn needs_samples(&self, step: &Step) -> bool {
        self.0.iter().any(|lookup| lookup.runs_in(step)) && step.tokens.iter().any(|&token| token >= SAMPLED)
    }

    /// Follows a checked step, and passes each value that it looks up to `write`. It must see every step, also one that
    /// only copies states. `sampled` has the tokens of the step before, if it [needs](Self::needs_samples) them.
    pub fn run(
        &mut self,
        step: &Step,
        sampled: &[u32],
        mut write: impl FnMut(Value, &[f32]) -> Result<()>,
    ) -> Result<()> {
        for lookup in &mut self.0 {
            for &(from, to) in &step.state_copies {
                let recent = lookup.recent_tokens(from);
                lookup.by_slot.insert(to, recent);
            }
            if lookup.runs_in(step) {
                lookup.hash_tokens(step, sampled);
                lookup.read_rows()?;
                write(lookup.out, &lookup.embeddings)?;
            }
        }
        Ok(())
    }
}

impl Lookup {
    fn runs_in(&self, step: &Step) -> bool {
        !step.tokens.is_empty() && step.drafting == self.is_drafting && step.stages().contains(&self.stage)
    }

    fn no_tokens(&self) -> RecentTokens {
        [self.table.hash.separator; NgramHash::MAX_ORDER]
    }

    fn recent_tokens(&self, slot: u32) -> RecentTokens {
        self.by_slot.get(&slot).copied().unwrap_or(self.no_tokens())
    }

    /// Fills `rows`, and moves each sequence's state past its tokens.
    fn hash_tokens(&mut self, step: &Step, sampled: &[u32]) {
        self.rows.clear();
        for span in &step.spans {
            let mut recent = if span.position == 0 { self.no_tokens() } else { self.recent_tokens(span.slot) };
            let mut saved_slots = step.saved_states(span).iter();
            for &token in &step.tokens[span.rows.clone()] {
                recent.rotate_right(1);
                recent[0] = if token >= SAMPLED { sampled[(token - SAMPLED) as usize] } else { token };
                self.rows.extend(self.table.hash.rows(&recent));
                if let Some(&slot) = saved_slots.next() {
                    self.by_slot.insert(slot, recent);
                }
            }
            self.by_slot.insert(span.slot, recent);
        }
    }

    /// Fills `embeddings` with the `rows`.
    fn read_rows(&mut self) -> Result<()> {
        let table = &*self.table;
        let cols = table.shards[0].cols();
        let heads = table.hash.heads.len();
        self.embeddings.resize(self.rows.len() * cols, 0.0);
        let tokens = self.embeddings.par_chunks_mut(heads * cols).zip(self.rows.par_chunks(heads));
        tokens.with_min_len(TOKENS_PER_TASK).try_for_each(|(embedding, rows)| {
            let places = rows.iter().map(|&row| table.locate(row));
            if let Some(shards) = &self.mapped_shards {
                // The disk then reads a token's rows together, and nothing around them.
                places.clone().for_each(|(shard, row)| shards[shard].prefetch_row(row));
            }
            for ((shard, row), out) in places.zip(embedding.chunks_mut(cols)) {
                match &self.mapped_shards {
                    Some(shards) => shards[shard].decode_row(row, out),
                    None => table.shards[shard].slice_rows(row..row + 1)?.open()?.decode_row(0, out),
                }
            }
            Ok(())
        })
    }
}
