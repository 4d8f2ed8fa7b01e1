//! The methods of a model that start a generation.

use super::{options::GenerateOptions, stream::Generation};
use crate::{
    error::Result,
    model::Model,
    task::Task,
    text::{Conversation, InfillPrompt, RenderUpTo, RenderedConversation},
    vision::PromptImages,
};
use lowbeam_engine::Request;
use lowbeam_text::Form;

impl Model {
    /// Answers the last message of a conversation, through the chat template. It returns once any new images are
    /// encoded, which takes a CPU some seconds for each.
    pub fn reply(&self, conversation: &Conversation, options: &GenerateOptions) -> Result<Generation<'static>> {
        self.task().require(Task::Generate)?;
        let tokenizer = self.tokenizer()?;
        let deadline = options.deadline();
        let (prompt, form) = tokenizer.render_up_to(conversation, RenderUpTo::StartOfAnswer, &deadline)?;
        let mut request = Request { prompt: prompt.ids.clone(), ..Request::default() };
        for tile in &prompt.tiles {
            request.prompt[tile.clone()].fill(tokenizer.images()?.stand_in);
        }
        // A prompt that is too long is refused before any variant of it is rendered.
        self.check(&request)?;

        let rendered = RenderedConversation { conversation, tokenizer, prompt: &prompt.ids, deadline: &deadline };
        let preamble_len = rendered.preamble_len();
        request.scope.public_tokens = preamble_len;
        // A model with a sliding window or a recurrent state can reuse a prefix only from a state checkpoint.
        if self.shared.layout.needs_checkpoints() {
            request.boundaries = rendered.last_message_boundaries();
            request.boundaries.push(preamble_len);
        }
        let images = PromptImages { images: conversation.images().collect(), tiles: &prompt.tiles };
        Generation::start_with_images(self, request, images, form, options)
    }

    /// Continues a raw prompt, without the chat template. Control tokens in the text are recognised.
    pub fn complete(&self, prompt: &str, options: &GenerateOptions) -> Result<Generation<'static>> {
        self.complete_ids(&self.tokenizer()?.encode(prompt)?, options)
    }

    /// Continues a prompt of token ids. With no tokenizer there is no text, and no end-of-text token either:
    /// read [`Generation::tokens`].
    pub fn complete_ids(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation<'static>> {
        let request = Request { prompt: prompt.to_vec(), ..Request::default() };
        Generation::start(self, request, Form::raw(options.deadline()), options)
    }

    /// Fills in the middle, with a prompt from [`Tokenizer::render_infill`](crate::Tokenizer::render_infill). The
    /// answer also ends where the model begins another file or another gap.
    pub fn infill(&self, prompt: &InfillPrompt, options: &GenerateOptions) -> Result<Generation<'static>> {
        let request = Request { prompt: prompt.ids.clone(), ..Request::default() };
        Generation::start(self, request, Form::middle(options.deadline()), options)
    }
}
