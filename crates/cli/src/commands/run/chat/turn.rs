//! One turn of the chat: a message and its answer, and making room for them in the context.

use super::{Chat, transcript::Transcript};
use crate::{commands::run::responder::PromptStyle, error::kind_of, terminal::output::tell};
use anyhow::{Context, Result};
use lowbeam::{ErrorKind, Finish};

/// Old turns are left out until the prompt takes at most this share of the context. To leave out many at once keeps the
/// prefix cache useful for the turns that follow.
const PROMPT_SHARE: f64 = 0.5;

impl Chat {
    /// Sends a message, with any files before it. If it gets no answer, the conversation stays as it was.
    pub(super) fn send(&mut self, message: &str) -> Result<()> {
        self.unanswered = Some(message.to_owned());
        let style = self.responder()?.style();
        let mut paragraphs: Vec<String> = self.attachments.iter().map(|file| file.as_paragraph(style)).collect();
        paragraphs.push(message.to_owned());
        let mut asking = self.transcript.clone();
        asking.push("user", &self.images, &paragraphs.join("\n\n"));

        let outcome = self.answer(asking, Stopped::Keep);
        if self.unanswered.is_none() {
            self.drop_files();
        } else if !self.attachments.is_empty() || !self.images.is_empty() {
            tell("note: the files still go with the next message; /read off drops them");
        }
        outcome
    }

    /// Answers the last message again. The old answer stays unless the new one comes to its end.
    pub(super) fn retry(&mut self) -> Result<()> {
        if let Some(message) = self.unanswered.clone() {
            return self.send(&message);
        }
        let asking = self.transcript.without_last_answer().context("there is no message to answer again")?;
        self.answer(asking, Stopped::Discard)
    }

    /// Answers the last message of `asking`, which with that answer becomes the transcript.
    fn answer(&mut self, mut asking: Transcript, mut if_stopped: Stopped) -> Result<()> {
        loop {
            let options = self.settings.answer_options(&self.ctrl_c.begin_work())?;
            let answer = match self.responder()?.answer(asking.prompt()?, &options) {
                Err(error) if kind_of(&error) == Some(ErrorKind::ContextExceeded) => {
                    asking = self.offer_room(&asking)?.ok_or(error)?;
                    continue;
                }
                outcome => outcome?,
            };
            if answer.finish == Some(Finish::Cancelled) && (answer.text.is_empty() || if_stopped == Stopped::Discard) {
                tell("note: the conversation stays as it was");
                return Ok(());
            }
            self.transcript = asking.clone();
            self.transcript.push("assistant", &[], &answer.text);
            self.unanswered = None;

            if answer.finish != Some(Finish::ContextFull) {
                return Ok(());
            }
            let Some(shorter) = self.offer_room(&asking)? else { return Ok(()) };
            asking = shorter;
            if_stopped = Stopped::Discard;
        }
    }

    /// Offers to leave out the oldest turns. Returns `None` if that would not help, or if the user declines.
    fn offer_room(&mut self, asking: &Transcript) -> Result<Option<Transcript>> {
        let Some(turns) = self.turns_to_leave_out(asking)? else { return Ok(None) };
        let oldest = if turns == 1 { "the oldest turn".to_owned() } else { format!("the oldest {turns} turns") };
        let question = format!("The context is full. Drop {oldest} from it, and answer? /save still keeps every turn.");
        Ok(self.editor.confirm(&question)?.then(|| asking.without_oldest(turns)))
    }

    /// The fewest turns without which the prompt is within [`PROMPT_SHARE`], or else all the earlier ones.
    fn turns_to_leave_out(&self, asking: &Transcript) -> Result<Option<usize>> {
        let responder = self.responder()?;
        let context = responder.model().context();
        let tokens_without =
            |turns| responder.prompt_tokens(asking.without_oldest(turns).prompt()?, self.settings.think);
        let earlier_turns = asking.earlier_turns();
        if responder.style() == PromptStyle::Raw || earlier_turns == 0 || tokens_without(earlier_turns)? >= context {
            return Ok(None);
        }
        let is_too_long = |tokens: usize| tokens as f64 > PROMPT_SHARE * context as f64;
        let counts: Vec<usize> = (1..earlier_turns).collect();
        Ok(Some(1 + counts.partition_point(|&turns| tokens_without(turns).map_or(true, is_too_long))))
    }
}

/// What becomes of an answer that Ctrl-C stops halfway.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stopped {
    Keep,
    /// There is an earlier answer to the same message, which stays.
    Discard,
}
