//! Turning text and conversations into token ids, and back.

use super::{conversation::Conversation, images::ImageTokenizer, message::Message};
use crate::{
    error::{Error, ErrorKind, OrKind, Result},
    files::Modelfile,
};
use lowbeam_format::TextAssets;
use lowbeam_models::vision::Processor;
use lowbeam_text::{ChatTemplate, Deadline, Form, RenderOptions};
use std::{fmt, ops::Range, sync::Arc};

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    pub(crate) inner: Arc<lowbeam_text::Tokenizer>,
    /// A broken template fails only what needs it.
    template: Result<Option<ChatTemplate>>,
    template_source: Option<String>,
    /// The error says why the model takes no images.
    images: Result<ImageTokenizer>,
    /// Its address tells this tokenizer from any other, without keeping the vocabulary alive.
    pub(super) identity: Arc<()>,
}

/// Where the rendering of a conversation ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RenderUpTo {
    LastMessage,
    /// The template adds its generation prompt, which opens the assistant's turn.
    StartOfAnswer,
}

/// A conversation as the model reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// What the chat template wrote. An image's token stands once for each of its tiles.
    pub text: String,
    /// Its tokens, with all those of its images.
    pub ids: Vec<u32>,
    /// The positions of each tile of each image.
    pub(crate) tiles: Vec<Range<usize>>,
}

impl Tokenizer {
    pub(crate) fn new(assets: &TextAssets) -> Result<Self> {
        Self::with_modelfile(assets, &Modelfile::default(), Err(Error::new(ErrorKind::Model, "it reads only text")))
    }

    /// `processor` is that of the model's vision tower, or why it has none.
    pub(crate) fn with_modelfile(
        assets: &TextAssets,
        modelfile: &Modelfile,
        processor: Result<Processor>,
    ) -> Result<Self> {
        let mut inner = lowbeam_text::Tokenizer::new(assets).or_kind(ErrorKind::Model)?;
        let template = ChatTemplate::new(assets, &mut inner).or_kind(ErrorKind::Model);
        let template = template.map(|template| Some(template?.with_opening(modelfile.opening.clone())));
        // A control token has no text in an answer, so as a stop string it would never be found.
        for stop in &modelfile.answer.stops {
            inner.add_end_of_turn(stop);
        }
        let images = processor.and_then(|processor| ImageTokenizer::new(&processor, &mut inner));
        let refusal = |cause| Error::new(ErrorKind::InvalidInput, format!("this model takes no images: {cause}"));
        Ok(Self {
            inner: Arc::new(inner),
            images: images.map_err(refusal),
            template,
            template_source: assets.chat_template.clone(),
            identity: Arc::new(()),
        })
    }

    /// Encodes a raw prompt: with BOS if the model wants it, and with control tokens recognised in the text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.inner.encode_raw(text).or_kind(ErrorKind::InvalidInput)
    }

    /// Encodes text as text alone: no BOS and no control tokens.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.inner.encode_plain(text).or_kind(ErrorKind::InvalidInput)
    }

    /// The text of the tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.inner.decode(ids)
    }

    /// The bytes of one token, which may be part of a character.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        self.inner.bytes(id)
    }

    /// The token that a raw prompt starts with, if there is one.
    pub fn bos(&self) -> Option<u32> {
        self.inner.bos()
    }

    /// Whether the model brings a chat template, even a broken one.
    pub fn has_chat_template(&self) -> bool {
        !matches!(self.template, Ok(None))
    }

    /// The Jinja source of the chat template, if the model's files or its builder give one.
    pub fn chat_template(&self) -> Option<&str> {
        self.template_source.as_deref()
    }

    /// Whether the chat template shows that the model may reason before it answers.
    pub fn can_reason(&self) -> bool {
        self.template().is_ok_and(ChatTemplate::can_reason)
    }

    /// Applies the chat template, up to where the model's answer begins.
    pub fn render(&self, messages: &[Message]) -> Result<Prompt> {
        self.render_conversation(&Conversation::new(messages.to_vec()))
    }

    /// The prompt that [`Model::reply`](crate::Model::reply) answers.
    pub fn render_conversation(&self, conversation: &Conversation) -> Result<Prompt> {
        let (prompt, _) = self.render_up_to(conversation, RenderUpTo::StartOfAnswer, &Deadline::default())?;
        Ok(prompt)
    }

    /// Renders a conversation. The [`Form`] says how to parse the answer: its markers of reasoning and tool calls.
    pub(crate) fn render_up_to(
        &self,
        conversation: &Conversation,
        end: RenderUpTo,
        deadline: &Deadline,
    ) -> Result<(Prompt, Form)> {
        let images: Vec<_> = conversation.images().collect();
        let layouts = if images.is_empty() { Vec::new() } else { self.images()?.layouts(&images)? };
        let messages: Vec<_> = conversation.messages.iter().map(|message| message.json.clone()).collect();
        let options = RenderOptions {
            add_generation_prompt: end == RenderUpTo::StartOfAnswer,
            continue_final_message: conversation.continue_final_message,
            variables: conversation.variables.clone(),
            tools: None,
            deadline: deadline.clone(),
            images: self.images.as_ref().map(|images| images.slots(&layouts)).unwrap_or_default(),
        };
        let rendered = self.template()?.converse(&self.inner, &messages, &conversation.tools, &options);
        let (mut prompt, form) = rendered.or_kind(ErrorKind::InvalidInput)?;
        let tiles = if images.is_empty() { Vec::new() } else { self.images()?.expand(&mut prompt.ids, &layouts)? };
        Ok((Prompt { text: prompt.text, ids: prompt.ids, tiles }, form))
    }

    /// What gives images their tokens, or why the model takes none.
    pub(crate) fn images(&self) -> Result<&ImageTokenizer> {
        self.images.as_ref().map_err(Error::clone)
    }

    /// The chat template, or why there is no working one.
    pub(crate) fn template(&self) -> Result<&ChatTemplate> {
        match &self.template {
            Ok(Some(template)) => Ok(template),
            Ok(None) => {
                Err(Error::new(ErrorKind::Model, "the model has no chat template; give it a raw prompt instead"))
            }
            Err(error) => Err(error.clone()),
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.inner.vocab_size()).finish_non_exhaustive()
    }
}
