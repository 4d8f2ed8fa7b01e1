//! Tools and constraints. The fixtures' answers are noise, so all that is right in them is the grammar's doing.

use crate::load;
use lowbeam::{Constraint, Conversation, ErrorKind, Finish, GenerateOptions, Message, Model, Part, Tool, ToolChoice};
use serde_json::{Value, json};

fn schema() -> Value {
    let properties = json!({"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 20]}});
    json!({"type": "object", "properties": properties, "required": ["city", "days"]})
}

fn assert_fits(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap();
    let is_city = value["city"].as_str().is_some_and(|city| city.chars().count() <= 6);
    assert!(is_city && (value["days"] == 1 || value["days"] == 20) && value.as_object().unwrap().len() == 2, "{text}");
}

fn question() -> Conversation {
    Conversation::new(vec![Message::user("Will it rain?")])
}

#[test]
fn every_way_of_sampling_keeps_to_the_constraint() {
    let model = load(Model::builder().context(1024), "qwen3");
    let warm = || GenerateOptions::new().temperature(1.0).seed(3);
    let ways = [
        GenerateOptions::greedy(),
        warm(),
        warm().temperature(0.001),
        warm().temperature(100.0).top_k(300),
        warm().top_p(0.9).min_p(0.01).logprobs(3),
        warm().repetition_penalty(100.0).presence_penalty(100.0),
        warm().repetition_penalty(0.01).frequency_penalty(-2.0).logit_bias(0, 100.0),
    ];
    let answers = ways.map(|way| model.reply(&question(), &way.constraint(Constraint::json_schema(schema()))).unwrap());
    for mut answer in answers {
        assert_fits(&answer.text().unwrap());
        assert_eq!(answer.finish(), Some(Finish::EndOfText));
    }
}

#[test]
fn a_forced_call_comes_in_parts() {
    let model = load(Model::builder().context(1024), "qwen3_5");
    let tools = vec![Tool::new("weather", Some("The forecast."), Some(schema())), Tool::new("now", None, None)];
    for name in ["weather", "now"] {
        let conversation = question().tools(tools.clone()).tool_choice(ToolChoice::Named(name.into()));
        let mut answer = model.reply(&conversation, &GenerateOptions::greedy()).unwrap();
        let mut names = Vec::new();
        let mut arguments = String::new();
        while let Some(part) = answer.next_part() {
            match part.unwrap() {
                Part::ToolCall(name) => names.push(name),
                Part::ToolArguments(more) => arguments += &more,
                part => assert!(matches!(part, Part::Token(_)), "{part:?}"),
            }
        }
        assert_eq!((names, answer.finish()), (vec![name.to_owned()], Some(Finish::EndOfText)));
        if name == "now" { assert_eq!(arguments, "{}") } else { assert_fits(&arguments) }
    }
}

#[test]
fn a_constraint_that_fails_harms_no_other_answer() {
    let model = load(Model::builder(), "llama");
    let regex = |pattern| GenerateOptions::greedy().constraint(Constraint::regex(pattern));
    let refusal = |options| model.complete("A", &options).unwrap_err().kind();
    assert_eq!(refusal(regex("(unclosed")), ErrorKind::InvalidInput);
    assert_eq!(model.complete("A", &regex("abc").stop("b")).unwrap().text().unwrap(), "a");
    assert_eq!(refusal(regex("a").ignore_eos(true)), ErrorKind::InvalidOption);

    let tilde = model.tokenizer().unwrap().encode_plain("~").unwrap()[0];
    let mut sound = model.complete("A", &regex("~{40}")).unwrap();
    let mut banned = model.complete("A", &regex("a~").logit_bias(tilde, -100.0)).unwrap();
    assert!(banned.text().unwrap_err().to_string().contains("logit_bias"));
    assert_eq!((banned.finish(), sound.text().unwrap()), (Some(Finish::Failed), "~".repeat(40)));
}
