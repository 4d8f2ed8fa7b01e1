//! Which prefixes of a conversation's prompt other prompts are likely to share.
//!
//! A chat template is arbitrary code, so the only way to find where a message begins or ends in the tokens is to render
//! a variant of the conversation, and see how far the two prompts agree.

use super::{
    conversation::{Conversation, Preamble},
    message::Message,
    tokenizer::{RenderUpTo, Tokenizer},
};
use lowbeam_text::Deadline;
use std::sync::Arc;

/// Stands in for the user's words. No text begins as this Unicode noncharacter does, so a prompt that has it parts from
/// the real one exactly where those words begin.
const UNLIKE_ANY_TEXT: &str = "\u{fdef}";

/// A conversation beside the prompt that a tokenizer has made of it.
pub(crate) struct RenderedConversation<'a> {
    pub conversation: &'a Conversation,
    pub tokenizer: &'a Tokenizer,
    pub prompt: &'a [u32],
    /// Limits the time for rendering variants. One that cannot be rendered counts as sharing nothing.
    pub deadline: &'a Deadline,
}

impl RenderedConversation<'_> {
    /// How many of the prompt's first tokens come from the system prompt and the tools alone.
    pub fn preamble_len(&self) -> usize {
        let cached = self.conversation.preamble.get();
        if let Some(preamble) = cached.filter(|preamble| Arc::ptr_eq(&preamble.tokenizer, &self.tokenizer.identity)) {
            return self.shared_len(&preamble.ids);
        }
        let Some(ids) = self.render(&self.without_turns()) else { return 0 };
        let len = self.shared_len(&ids);
        self.conversation.preamble.get_or_init(|| Preamble { tokenizer: self.tokenizer.identity.clone(), ids });
        len
    }

    /// The positions at which later prompts will likely part from this one. One is the start of the last message's
    /// text, for prompts that ask something else. The other is its end, since the next turn may render the answer
    /// otherwise than it was generated.
    pub fn last_message_boundaries(&self) -> Vec<usize> {
        let mut blanked = self.conversation.clone();
        if let Some(last) = blanked.messages.last_mut() {
            last.clear_text();
        }
        let variants = [&blanked, self.conversation];
        variants.into_iter().filter_map(|variant| self.render(variant)).map(|ids| self.shared_len(&ids)).collect()
    }

    /// The conversation with its system messages and tools, and a placeholder for all the turns.
    fn without_turns(&self) -> Conversation {
        let Conversation { messages, variables, tools, .. } = self.conversation;
        let is_system = |message: &&Message| matches!(message.role(), "system" | "developer");
        let mut messages: Vec<Message> = messages.iter().take_while(is_system).cloned().collect();
        messages.push(Message::user(UNLIKE_ANY_TEXT));
        Conversation { messages, variables: variables.clone(), tools: tools.clone(), ..Conversation::default() }
    }

    fn render(&self, variant: &Conversation) -> Option<Vec<u32>> {
        let (prompt, _) = self.tokenizer.render_up_to(variant, RenderUpTo::LastMessage, self.deadline).ok()?;
        Some(prompt.ids)
    }

    /// The length of the prefix that the prompt has in common with `ids`.
    fn shared_len(&self, ids: &[u32]) -> usize {
        ids.iter().zip(self.prompt).take_while(|(id, prompt_id)| id == prompt_id).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::Tool;
    use std::path::Path;

    fn tokenizer(template: &str) -> Tokenizer {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/hf/llama");
        let mut assets = lowbeam_format::Checkpoint::open(&fixture).unwrap().text;
        assets.chat_template = Some(template.into());
        Tokenizer::new(&assets).unwrap()
    }

    fn preamble_len(conversation: &Conversation, tokenizer: &Tokenizer) -> usize {
        let prompt = tokenizer.render_conversation(conversation).unwrap().ids;
        RenderedConversation { conversation, tokenizer, prompt: &prompt, deadline: &Deadline::default() }.preamble_len()
    }

    #[test]
    fn a_remembered_preamble_serves_neither_another_tokenizer_nor_a_changed_conversation() {
        let turns = "{{ greeting }}{% for message in messages %}{{ message.content }}\n{% endfor %}";
        let plain = tokenizer(turns);
        let headed = tokenizer(&format!("0123456789{turns}"));
        let fresh = || Conversation::new(vec![Message::system("Be brief."), Message::user("Hello")]);

        let used = fresh();
        let len = preamble_len(&used, &plain);
        assert!(len > 0 && used.preamble.get().is_some());
        assert_eq!(preamble_len(&used, &plain), len);
        assert_eq!(preamble_len(&used, &headed), preamble_len(&fresh(), &headed));

        let changes: [fn(Conversation) -> Conversation; 2] = [
            |conversation| conversation.variable("greeting", "Ahoy".into()),
            |conversation| conversation.tools(vec![Tool::new("now", None, None)]),
        ];
        for change in changes {
            let expected = preamble_len(&change(fresh()), &plain);
            assert!(expected > len);
            assert_eq!(preamble_len(&change(used.clone()), &plain), expected);
        }
    }
}
