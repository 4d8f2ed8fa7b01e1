//! Chats: their history, and their use of the prefix cache.

use crate::{load, warm};
use lowbeam::{Cancel, Chat, Device, ErrorKind, Finish, Message, Model};

/// The positions in a page of the KV cache. A prefix is sure to be reused only in whole pages.
const PAGE_TOKENS: usize = 64;

/// The fixtures' answers are noise, whose text encodes to other tokens: each turn has to go back in the cache.
#[test]
fn a_chat_that_reuses_its_cache_equals_cold_runs() {
    for family in ["llama", "gemma3", "mistral", "qwen3_5", "qwen4_moe", "lfm3", "nemotron_h"] {
        for device in [Device::Cpu, Device::Reference] {
            let model = load(Model::builder().device(device).context(1024), family);
            let mut chat = model.chat().unwrap();
            chat.push(Message::system("Be brief."));
            let mut reusable = 0;
            for (question, tokens) in
                [("When does the ferry leave?", 90), ("Why?", 5), ("And the café?", 70), ("Well?", 9)]
            {
                let messages = [chat.messages(), &[Message::user(question)]].concat();
                let prompt = model.tokenizer().unwrap().render(&messages).unwrap().ids;
                let fresh = load(Model::builder().device(device).context(1024), family);
                let mut cold = fresh.complete_ids(&prompt, &warm(tokens)).unwrap();
                let mut answer = chat.send(question, &warm(tokens)).unwrap();
                assert_eq!(answer.text().unwrap(), cold.text().unwrap(), "{family} on {device}");
                assert_eq!((answer.tokens(), answer.prompt_tokens()), (cold.tokens(), prompt.len()));
                assert!(answer.cached_tokens() >= reusable, "{family}: {} of {reusable}", answer.cached_tokens());
                let opening = model.tokenizer().unwrap().encode("<|im_start|>assistant\n").unwrap();
                reusable = (prompt.len() - opening.len()) / PAGE_TOKENS * PAGE_TOKENS;
            }
            assert_eq!(chat.messages().len(), 9);
        }
    }
}

#[test]
fn a_stopped_or_refused_turn_leaves_the_conversation_whole() {
    let model = load(Model::builder(), "qwen3_5");
    let mut chat = model.chat().unwrap();
    let cancel = Cancel::new();
    let mut answer = chat.send("Hello", &warm(100).cancel(&cancel)).unwrap();
    let shown = answer.next().unwrap().unwrap();
    let tokens = answer.tokens().len();
    cancel.cancel();
    let text = answer.text().unwrap();
    assert!(text.starts_with(&shown));
    assert_eq!((answer.finish(), answer.tokens().len()), (Some(Finish::Cancelled), tokens));
    drop(answer);
    let kept = [Message::user("Hello"), Message::assistant(&text)];
    assert_eq!(chat.messages(), kept);

    assert_eq!(chat.send("Unheard", &warm(5).cancel(&cancel)).unwrap().count(), 0);
    drop(chat.send("Dropped", &warm(5)).unwrap());
    assert_eq!(chat.send(&"7".repeat(600), &warm(5)).unwrap_err().kind(), ErrorKind::ContextExceeded);
    assert_eq!(chat.send("Hot", &warm(5).top_p(2.0)).unwrap_err().kind(), ErrorKind::InvalidOption);
    assert_eq!(chat.messages(), kept);

    let mut fresh = model.chat().unwrap();
    for message in kept {
        fresh.push(message);
    }
    let next_answer = |chat: &mut Chat| chat.send("Go on", &warm(20)).unwrap().text().unwrap();
    assert_eq!(next_answer(&mut chat), next_answer(&mut fresh));
}
