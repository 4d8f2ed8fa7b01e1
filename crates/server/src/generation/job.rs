//! What a request asks the model for. Every protocol's parser makes one of these.

use super::lines::LineLimits;
use lowbeam::{Conversation, GenerateOptions, InfillPrompt};
use std::collections::HashMap;

/// One prompt.
#[derive(Clone)]
pub enum Input {
    Text(String),
    Ids(Vec<u32>),
    Conversation(Conversation),
    Infill(InfillPrompt),
}

/// A tool as its client knows it.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolName {
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it is one of OpenAI's custom tools, which take free text in place of JSON arguments.
    pub is_custom: bool,
}

/// The prompts and the settings of a request.
#[derive(Default)]
pub struct Job {
    pub inputs: Vec<Input>,
    /// The request's field that the inputs came in, for errors to name.
    pub input_param: &'static str,
    /// The request's `n`.
    pub answers_per_input: usize,
    /// All settings but the seed and the stop strings.
    pub options: GenerateOptions,
    /// The seed of each input's first answer. Its further answers get the seeds that follow.
    pub seed: Option<u64>,
    pub stop_strings: Vec<String>,
    /// An answer ends if it has reasoned for more tokens than this.
    pub reasoning_budget: Option<usize>,
    pub line_limits: LineLimits,
    pub stream: bool,
    /// Whether the answer is constrained to be JSON, which a stop string can only cut short.
    pub is_json: bool,
    /// About the size of the schemas and grammars that must be compiled for each answer.
    pub grammar_bytes: usize,
    /// Whether it has images, which take long to encode.
    pub has_images: bool,
    /// The tools as the client knows them, by the names that the model does.
    pub tool_names: HashMap<String, ToolName>,
    /// For a reply that may be stored: the key by which a cluster chooses its conversation's replica. The reply's id
    /// begins with it, so that a request which has only that id reaches the same replica.
    pub affinity_key: Option<String>,
}

impl Job {
    /// Applies a setting to the options, if the request gave it.
    pub fn set_option<T>(&mut self, value: Option<T>, setter: impl FnOnce(GenerateOptions, T) -> GenerateOptions) {
        if let Some(value) = value {
            self.options = setter(std::mem::take(&mut self.options), value);
        }
    }

    pub fn answer_count(&self) -> usize {
        self.inputs.len() * self.answers_per_input
    }
}
