//! The options of embedding and of reranking.

/// Chooses how [`Model::embed`](crate::Model::embed) works. By default it does what the model's files say.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EmbedOptions {
    pub(super) prompt: PromptChoice,
    pub(super) truncate: bool,
    pub(super) dimensions: Option<usize>,
    pub(super) normalize: Option<bool>,
}

/// Chooses how [`Model::rerank`](crate::Model::rerank) works.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RerankOptions {
    pub(super) prompt: PromptChoice,
    pub(super) truncate: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) enum PromptChoice {
    /// The one that the model's files name as their default, if any.
    #[default]
    Default,
    Named(String),
    Text(String),
}

impl EmbedOptions {
    /// The model's own defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts one of the model's own prompts before each text. `query` and `document` are always known, and stand for
    /// nothing if the model has no such prompt.
    pub fn prompt_name(self, name: impl Into<String>) -> Self {
        Self { prompt: PromptChoice::Named(name.into()), ..self }
    }

    /// Puts this before each text, in place of any prompt of the model's.
    pub fn prompt(self, text: impl Into<String>) -> Self {
        Self { prompt: PromptChoice::Text(text.into()), ..self }
    }

    /// Cuts the end off a text that is longer than the [context](crate::Model::context). By default that is an error.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// Keeps only the first so many numbers, before any normalising. This suits models with Matryoshka training.
    pub fn dimensions(self, count: usize) -> Self {
        Self { dimensions: Some(count), ..self }
    }

    /// Whether each vector is scaled to unit length, whatever the model's files say.
    pub fn normalize(self, normalize: bool) -> Self {
        Self { normalize: Some(normalize), ..self }
    }
}

impl RerankOptions {
    /// The model's own defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The instruction of a model that takes one, such as Qwen3-Reranker. For any other it goes before the query.
    pub fn prompt(self, text: impl Into<String>) -> Self {
        Self { prompt: PromptChoice::Text(text.into()), ..self }
    }

    /// Cuts a query and a document that are together longer than the [context](crate::Model::context). By default that
    /// is an error.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }
}
