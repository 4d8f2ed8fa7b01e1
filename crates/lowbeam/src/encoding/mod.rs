//! Embeddings and reranking: the methods of a model that is an encoder.

mod inputs;
mod options;

pub use options::{EmbedOptions, RerankOptions};

use crate::{
    error::{Error, Result},
    model::Model,
    task::Task,
    worker::{Encoded, mailbox},
};
use inputs::InputMaker;
use lowbeam_error::ensure;
use lowbeam_text::EncoderInput;
use rayon::prelude::*;
use std::{
    fmt,
    task::{Context, Poll, ready},
};

/// As in PyTorch, a shorter vector is divided by this in place of its length.
const MIN_LENGTH: f32 = 1e-12;
/// No thread is given fewer texts to tokenize.
const TEXTS_PER_TASK: usize = 16;

/// Texts that are being embedded or scored. It gives a vector for each in their order; a score is a vector of one
/// number. Dropping it stops the work.
pub struct Encoding {
    results: mailbox::Receiver<Encoded>,
    remaining: usize,
    tokens: usize,
    truncated: usize,
    dimensions: usize,
    normalizes: bool,
    /// This keeps the model's thread alive. It is the last field, so that the thread first sees the mailbox closed.
    _model: Model,
}

impl Model {
    /// The embedding of each text. The texts of all threads are packed into shared batches.
    ///
    /// ```no_run
    /// # use lowbeam::{EmbedOptions, Model};
    /// let model = Model::load("sentence-transformers/all-MiniLM-L6-v2")?;
    /// let vectors = model.embed(&["The ferry is late.", "The boat is delayed."], &EmbedOptions::new())?;
    /// # Ok::<(), lowbeam::Error>(())
    /// ```
    pub fn embed(&self, texts: &[impl AsRef<str>], options: &EmbedOptions) -> Result<Vec<Vec<f32>>> {
        self.start_embedding(texts, options)?.collect()
    }

    /// How well each document answers the query, in the documents' order. A greater score is better.
    pub fn rerank(&self, query: &str, documents: &[impl AsRef<str>], options: &RerankOptions) -> Result<Vec<f32>> {
        self.start_reranking(query, documents, options)?.map(|vector| Ok(vector?[0])).collect()
    }

    /// Tokenizes the texts and starts what [`embed`](Self::embed) does, without waiting for it.
    pub fn start_embedding(&self, texts: &[impl AsRef<str>], options: &EmbedOptions) -> Result<Encoding> {
        let maker = InputMaker::new(self, Task::Embed)?;
        let whole_width = maker.encoder.output_width(self.shared.base.planned.hidden);
        let dimensions = options.dimensions.unwrap_or(whole_width);
        ensure!(
            (1..=whole_width).contains(&dimensions),
            Error::invalid_option(format!("the dimensions must be from 1 to {whole_width}, not {dimensions}"))
        );
        let prompt = maker.prompt(&options.prompt)?;
        let inputs = tokenize_all(texts, |text| maker.text(prompt, text));
        let inputs = maker.require_fit(inputs, "text", options.truncate)?;
        self.start_encoding(inputs, dimensions, options.normalize.unwrap_or(maker.encoder.normalizes))
    }

    /// Tokenizes the pairs and starts what [`rerank`](Self::rerank) does, without waiting for it.
    pub fn start_reranking(
        &self,
        query: &str,
        documents: &[impl AsRef<str>],
        options: &RerankOptions,
    ) -> Result<Encoding> {
        let maker = InputMaker::new(self, Task::Rerank)?;
        let query = maker.query(maker.prompt(&options.prompt)?, query)?;
        let inputs = tokenize_all(documents, |document| maker.pair(&query, document));
        self.start_encoding(maker.require_fit(inputs, "the query with document", options.truncate)?, 1, false)
    }

    /// The tokens that [`embed`](Self::embed) would make of a text if nothing were cut off, with its prompt. It fits
    /// if they are no more than the [`context`](Self::context).
    pub fn count_tokens(&self, text: &str, options: &EmbedOptions) -> Result<usize> {
        let maker = InputMaker::new(self, Task::Embed)?;
        Ok(maker.text(maker.prompt(&options.prompt)?, text)?.whole_len)
    }

    /// The numbers in an embedding, if the model [embeds](Task::Embed).
    pub fn dimensions(&self) -> Option<usize> {
        let planned = &self.shared.base.planned;
        planned
            .encoder
            .as_ref()
            .filter(|_| self.task() == Task::Embed)
            .map(|encoder| encoder.output_width(planned.hidden))
    }

    fn start_encoding(&self, inputs: Vec<EncoderInput>, dimensions: usize, normalizes: bool) -> Result<Encoding> {
        Ok(Encoding {
            remaining: inputs.len(),
            tokens: inputs.iter().map(|input| input.ids.len()).sum(),
            truncated: inputs.iter().filter(|input| input.whole_len > input.ids.len()).count(),
            results: self.batcher()?.add(inputs)?,
            dimensions,
            normalizes,
            _model: self.clone(),
        })
    }
}

/// Tokenizes on all cores, unless the texts are few.
fn tokenize_all(
    texts: &[impl AsRef<str>],
    tokenize: impl Fn(&str) -> Result<EncoderInput> + Send + Sync,
) -> impl Iterator<Item = Result<EncoderInput>> {
    let texts: Vec<&str> = texts.iter().map(AsRef::as_ref).collect();
    texts.into_par_iter().with_min_len(TEXTS_PER_TASK).map(tokenize).collect::<Vec<_>>().into_iter()
}

impl Encoding {
    /// The tokens that the model reads, over all texts.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// How many of the texts have had their ends cut off.
    pub fn truncated(&self) -> usize {
        self.truncated
    }

    /// What [`next`](Iterator::next) gives, without blocking. An error is the last item.
    pub fn poll_vector(&mut self, context: &mut Context) -> Poll<Option<Result<Vec<f32>>>> {
        if self.remaining == 0 {
            return Poll::Ready(None);
        }
        let result = ready!(self.results.poll(context)).flatten();
        self.remaining = if result.is_ok() { self.remaining - 1 } else { 0 };
        Poll::Ready(Some(result.map(|vector| self.finish(vector))))
    }

    fn finish(&self, mut vector: Vec<f32>) -> Vec<f32> {
        vector.truncate(self.dimensions);
        if !self.normalizes {
            return vector;
        }
        let length = vector.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>().sqrt() as f32;
        vector.into_iter().map(|number| number / length.max(MIN_LENGTH)).collect()
    }
}

impl Iterator for Encoding {
    type Item = Result<Vec<f32>>;

    fn next(&mut self) -> Option<Self::Item> {
        mailbox::block_on(|context| self.poll_vector(context))
    }
}

impl fmt::Debug for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Encoding").field("remaining", &self.remaining).finish_non_exhaustive()
    }
}
