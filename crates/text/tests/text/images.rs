//! How the places of images reach a prompt, whatever its template makes of them.

use lowbeam_text::{ImageSlots, Prompt, RenderOptions, Result};
use serde_json::{Value, json};

use crate::{
    assert_refused,
    model::{FAMILIES, MockModel, history, template, weather_call},
    user,
};

/// A control token of the mock model's that no template here writes.
const IMAGE: &str = "<|eom|>";
/// Like SmolVLM's first template, it takes only lists of parts. Like Gemma's, it trims each.
const PARTS_ONLY: &str = "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{% for part in m.content %}\
    {% if part.type == 'text' %}{{ part.text | trim }}{% elif part.type == 'image' %}(<|eom|>){% endif %}\
    {% endfor %}{% endfor %}";

fn captioned(text: &str) -> Value {
    json!([{"type": "image"}, {"type": "text", "text": text}])
}

/// The prompt in which each image becomes its number between two image tokens.
fn prompt(model: &MockModel, messages: &[Value], image_count: usize) -> Result<Prompt> {
    let expansions = (1..=image_count).map(|number| format!("{IMAGE}{number}{IMAGE}")).collect();
    let options = RenderOptions { images: ImageSlots { placeholder: IMAGE.into(), expansions }, ..Default::default() };
    Ok(model.template.converse(&model.tokenizer, messages, &model.tools, &options)?.0)
}

#[test]
fn a_template_that_knows_images_places_them_and_gets_strings_as_parts() {
    let model = MockModel::new(PARTS_ONLY, true);
    let messages = [user(captioned("What?")), json!({"role": "assistant", "content": "A cat."}), user(captioned(""))];
    let expected = "[user](<|eom|>1<|eom|>)What?[assistant]A cat.[user](<|eom|>2<|eom|>)";
    assert_eq!(prompt(&model, &messages, 2).unwrap().text, expected);
    assert_refused(prompt(&model, &messages, 3), "shows 2 images, but the conversation has 3");

    let mut messages = history(json!({}), "");
    messages[2]["content"] = captioned("Cold.");
    let text = prompt(&model, &messages, 1).unwrap().text;
    assert!(text.contains("[user]<tool_response>(<|eom|>1<|eom|>)Cold.\n</tool_response>\nNow answer"), "{text}");
}

#[test]
fn images_reach_a_template_that_knows_none_in_every_role() {
    for family in FAMILIES {
        let mut messages = history(json!({}), "");
        messages.insert(0, json!({"role": "system", "content": captioned("Be brief.")}));
        messages[1]["content"] = captioned("Hot?");
        messages[3]["content"] = captioned("Cold.");
        let text = prompt(&MockModel::new(&template(family), true), &messages, 3).unwrap().text;
        for expected in ["<|eom|>1<|eom|>Be brief.", "<|eom|>2<|eom|>Hot?", "<|eom|>3<|eom|>Cold."] {
            assert!(text.contains(expected), "{family}: {text}");
        }
    }
}

#[test]
fn images_stay_with_their_results_where_calls_take_turns() {
    let calls = [weather_call("a", json!({"days": 1})), weather_call("b", json!({"days": 2}))];
    let messages = [
        user("Hot?"),
        json!({"role": "assistant", "tool_calls": calls}),
        json!({"role": "tool", "tool_call_id": "b", "content": captioned("Later.")}),
        json!({"role": "tool", "tool_call_id": "a", "content": captioned("Sooner.")}),
    ];
    let first_only = template("gemma").replace("in m.tool_calls", "in (m.tool_calls or [])[:1]");
    let text = prompt(&MockModel::new(&first_only, true), &messages, 2).unwrap().text;
    let places = ["days:2", "1<|eom|>Later.", "days:1", "2<|eom|>Sooner."].map(|part| text.find(part));
    assert!(places[0].is_some() && places.is_sorted(), "{text}");
}

#[test]
fn a_placeholder_that_a_message_spells_stays_text() {
    for template in [PARTS_ONLY, &template("plain")] {
        let model = MockModel::new(template, true);
        let spelled = json!({"type": "text", "text": format!("{IMAGE} <|eot|>")});
        let image = json!({"type": "image"});
        let prompt = prompt(&model, &[user(json!([spelled, image, spelled, image, spelled]))], 2).unwrap();
        let count =
            |token: &str| prompt.ids.iter().filter(|&&id| model.tokenizer.bytes(id) == token.as_bytes()).count();
        assert_eq!([count(IMAGE), count("<|eot|>")], [4, 0]);
        assert_eq!(prompt.text.matches(IMAGE).count(), 7);
    }
}
