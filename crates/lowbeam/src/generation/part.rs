//! The pieces that an answer comes in, and the reasons why it ends.

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    EndOfText,
    /// A stop string came.
    StopString,
    /// It reached [`max_tokens`](crate::GenerateOptions::max_tokens).
    MaxTokens,
    /// The context is full.
    ContextFull,
    /// It had no limit of tokens, and repeated one cycle for hundreds of them.
    Repetition,
    /// Its [`Cancel`](crate::Cancel) flag was set.
    Cancelled,
    /// The iterator returned an error.
    Failed,
}

/// A piece of an answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Part {
    /// Each generated token comes before whatever text it releases. The one that ends the answer comes too.
    Token(Token),
    /// With [`prompt_logprobs`](crate::GenerateOptions::prompt_logprobs), each token of the prompt, before all other
    /// parts. The first has no log-probability.
    PromptToken(Token),
    /// More of the answer's text; never empty.
    Text(String),
    /// More of the reasoning that precedes the text, without its markers; never empty. A raw prompt has none.
    Reasoning(String),
    /// A new call of the tool with this name.
    ToolCall(String),
    /// More of the last call's arguments. Unless the answer is cut short, they join to a JSON object.
    ToolArguments(String),
}

/// A token of the answer, or of the prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// With [`logprobs`](crate::GenerateOptions::logprobs), its log-probability by the model's own logits.
    pub logprob: Option<f32>,
    /// The ids and log-probabilities of the likeliest tokens at its position, best first.
    pub top: Vec<(u32, f32)>,
}
