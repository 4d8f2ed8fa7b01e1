//! Constrained decoding with JSON schemas, regular expressions and Lark grammars.

use lowbeam_text::{Constraint, Reader, Result};
use serde_json::{Map, Value, json};

use crate::{
    assert_refused,
    model::{Answer, MockModel, template},
};

fn with_schema(schema: Value) -> MockModel {
    MockModel::constrained(Constraint::Schema(schema))
}

fn with_regex(regex: &str) -> MockModel {
    MockModel::constrained(Constraint::Regex(regex.into()))
}

fn with_grammar(grammar: &str) -> MockModel {
    MockModel::constrained(Constraint::Grammar(grammar.into()))
}

fn compile_schema(schema: Value) -> Result<Reader> {
    with_schema(schema).reader()
}

#[test]
fn whatever_is_picked_fits_the_constraint() {
    let object = with_schema(json!({"type": "object"}));
    let item = json!({"properties": {"a": {"type": "string", "maxLength": 3}}, "required": ["a"], "type": "object"});
    let list = with_schema(json!({"type": "array", "items": item, "minItems": 2, "maxItems": 3}));
    let regex = with_regex(r"^ ?\d{2}/é$");
    let lark = with_grammar("start: \"x\" | \"(\" start \")\"");
    for seed in 0..30 {
        assert!(serde_json::from_str::<Value>(&object.sample_answer(seed).text).unwrap().is_object());

        let items: Vec<Map<String, Value>> = serde_json::from_str(&list.sample_answer(seed).text).unwrap();
        let fits = |item: &Map<_, Value>| item.len() == 1 && item["a"].as_str().unwrap().chars().count() <= 3;
        assert!((2..=3).contains(&items.len()) && items.iter().all(fits), "{items:?}");

        let text = regex.sample_answer(seed).text;
        let digits = text.strip_prefix(' ').unwrap_or(&text).strip_suffix("/é").unwrap();
        assert!(digits.len() == 2 && digits.parse::<u8>().is_ok(), "{text}");

        let text = lark.sample_answer(seed).text;
        let depth = text.len() / 2;
        assert_eq!(text, format!("{}x{}", "(".repeat(depth), ")".repeat(depth)));
    }
}

#[test]
fn white_space_is_bounded() {
    let model = with_schema(json!({"type": "object"}));
    assert!(model.say("{\n  \"a\": [1, 2]\n}").is_some());
    for text in [" {}", "{} \n", "{\n\n\n\n\n}", &format!("{{\n{}}}", " ".repeat(35))] {
        assert_eq!(model.say(text), None, "{text:?}");
    }
}

#[test]
fn objects_are_closed_only_where_that_is_safe() {
    let requiring = |key: &str| json!({"properties": {key: {"type": "integer"}}, "required": [key]});
    let accepts = |schema| with_schema(schema).say(r#"{"a": 1, "b": 2}"#).is_some();
    assert!(!accepts(requiring("a")));
    assert!(accepts(json!({"properties": {"a": {}}, "additionalProperties": true})));
    assert!(accepts(json!({"properties": {"a": {}}, "required": ["a", "b"]})));
    assert!(accepts(json!({"allOf": [requiring("a"), requiring("b")]})));
    assert!(accepts(json!({"properties": {"a": {}}, "anyOf": [requiring("b")]})));
}

#[test]
fn a_constraint_applies_after_reasoning() {
    for control_tokens in [true, false] {
        let mut model = MockModel::new(&(template("plain") + "{# <think> #}"), control_tokens);
        model.constraint = Some(Constraint::Regex(r"\n?<t[a-z]*>".into()));
        assert_eq!(model.say("<think>Hm.</think>\n\n\n<think>"), Some(Answer::of("Hm.", "\n<think>", &[])));
        assert_eq!(model.say("<title>"), Some(Answer::of_text("<title>")));
        for text in ["<think>", "<think>Hm.", "<think>Hm.</think>", "<think>Hm.</think>\n\n", "<think></think>The"] {
            assert_eq!(model.say(text), None, "{text}");
        }
    }
}

#[test]
fn what_the_masks_cannot_enforce_is_named_and_validated() {
    let object = |property| json!({"type": "object", "properties": {"a": property}});
    // Each case is a schema, its unenforced keyword, a valid value of `a` and an invalid one.
    let cases = [
        (object(json!({"type": "string", "pattern": "^(?!-)"})), "pattern", r#""a""#, r#""-a""#),
        (object(json!({"type": "array", "uniqueItems": true})), "uniqueItems", "[1, 2]", "[1, 1]"),
        (object(json!({"not": {"type": "null"}})), "not", "1", "null"),
        (object(json!({"oneOf": [{"type": "integer"}, {"type": "number"}]})), "oneOf", "1.5", "1"),
        (object(json!({"type": "string", "format": "json-pointer"})), "format", r#""/a""#, r#""a""#),
        (
            object(json!({"type": "object", "minProperties": 2})),
            "minProperties",
            r#"{"a":1,"b":1}"#,
            r#"{"a":1,"a":1}"#,
        ),
        (object(json!({"if": {"type": "integer"}, "then": {"minimum": 2}})), "if", "2", "1"),
    ];
    for (schema, keyword, valid, invalid) in cases {
        let model = with_schema(schema);
        let mut reader = model.reader().unwrap();
        assert_eq!(reader.unenforced(), [keyword]);
        assert!(model.say(&format!(r#"{{"a": {valid}}}"#)).is_some(), "{keyword}");
        model.push_bytes(&mut reader, &format!(r#"{{"a": {invalid}}}"#));
        assert_refused(reader.end(), "breaks its schema: at /a");
    }
    let path = with_schema(json!({"type": "string", "format": "path"}));
    assert!(path.say(r#""a/b""#).is_some());
}

#[test]
fn the_forms_of_older_drafts_are_read() {
    let bounded = with_schema(json!({"type": "integer", "minimum": 1, "exclusiveMinimum": true}));
    assert!(bounded.say("2").is_some() && !bounded.masks_allow("1"));
    let draft = "http://json-schema.org/draft-07/schema#";
    let pair = with_schema(json!({"$schema": draft, "items": [{"type": "null"}], "additionalItems": false}));
    assert!(pair.say("[null]").is_some() && !pair.masks_allow("[null, 1]"));
}

#[test]
fn an_optional_property_may_come_late_but_required_ones_keep_their_order() {
    let model = with_schema(json!({"properties": {"a": {}, "b": {}, "c": {}}, "required": ["c", "b"]}));
    assert!(model.say(r#"{"b": 1, "c": 2, "a": 3}"#).is_some());
    assert!(!model.masks_allow(r#"{"c": 2, "b": 1}"#) && !model.masks_allow(r#"{"b": 1, "c": 2, "b": 3}"#));
}

#[test]
fn validation_that_would_take_for_ever_is_given_up() {
    // Each level refers twice to the next, so there are 2^50 paths to the last.
    let mut levels = Map::new();
    for level in 0..50 {
        let next = json!({"$ref": format!("#/$defs/{}", level + 1)});
        levels.insert(level.to_string(), json!({"anyOf": [next, next]}));
    }
    levels.insert("50".into(), json!({"minimum": 5}));
    let model = with_schema(json!({"not": {"$ref": "#/$defs/0"}, "$defs": levels}));
    let mut reader = model.reader().unwrap();
    reader.push(model.token_of(b'1')).unwrap();
    if let Err(error) = reader.end() {
        assert!(error.to_string().contains("references"), "{error}");
    }
}

#[test]
fn malformed_constraints_are_refused_by_name() {
    let cases = [
        (json!({"properties": {"a": {"type": "string", "pattern": "(unclosed"}}}), "#/properties/a/pattern"),
        (json!({"patternProperties": {"[": {}}}), "patternProperties"),
        (json!({"type": "text"}), "#/type"),
        (json!({"$ref": "other.json"}), "malformed"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"$ref": "#"}), "the schema"),
        (json!([]), "JSON object"),
    ];
    for (schema, words) in cases {
        assert_refused(compile_schema(schema), words);
    }
    assert_refused(with_regex("(unclosed").reader(), "unclosed group");
    assert_refused(with_regex("").reader(), "empty");
    assert_refused(with_grammar("start: other").reader(), "other");
}

#[test]
fn only_a_stop_string_ends_a_constrained_answer_early() {
    let mut model = with_regex("ab");
    assert_refused(model.reader().unwrap().end(), "ended before");
    assert_refused(model.reader().unwrap().push(model.tokenizer.encode_plain("b").unwrap()[0]), "does not fit");
    assert_refused(model.reader().unwrap().mask(&mut [f32::MIN; 500]), "logit_bias");
    model.stops = vec!["</s>".into()];
    assert!(model.say("ab").is_some());
    model.stops = vec!["b".into()];
    assert_eq!(model.say("ab"), Some(Answer::of_text("a")));
}

#[test]
fn grammars_past_the_limits_are_refused() {
    assert_refused(compile_schema(json!({"description": "a".repeat(256 << 10)})), "over 256 KiB");
    let nested = (0..64).fold(json!({}), |inner, _| json!({"items": inner}));
    assert_refused(compile_schema(nested), "over 64 levels");
    assert_refused(with_regex(&"a".repeat(65 << 10)).reader(), "over 64 KiB");
}

/// Returns a schema of `count` definitions, each of which is `wrap` of a reference to the next.
fn chain_of_definitions(count: usize, wrap: impl Fn(Value) -> Value) -> Constraint {
    let mut definitions = Map::new();
    for index in 0..count {
        let next = json!({"$ref": format!("#/d/{}", index + 1)});
        definitions.insert(index.to_string(), wrap(next));
    }
    definitions.insert(count.to_string(), json!({}));
    Constraint::Schema(json!({"$ref": "#/d/0", "d": definitions}))
}

/// Returns a Lark grammar of `count` rules, each of which names the next between `open` and `close`.
fn chain_of_rules(name: &str, open: &str, close: &str, count: usize) -> Constraint {
    let rules: String = (0..count).map(|index| format!("{name}{index}:{open}{name}{}{close}\n", index + 1)).collect();
    Constraint::Grammar(format!("start:{name}0\n{rules}{name}{count}:\"a\""))
}

/// Starts an answer and takes the first allowed token `count` times.
fn generate(model: &MockModel, count: usize) -> Result<()> {
    let mut reader = model.reader()?;
    for _ in 0..count {
        let allowed = model.allowed(&mut reader)?;
        reader.push(allowed[0])?;
    }
    Ok(())
}

/// Each constraint is within the size limits. It may be refused, but must neither overflow the stack nor run away.
#[test]
fn long_chains_and_huge_counts_are_survived() {
    let constraints = [
        chain_of_definitions(9000, |next| next),
        chain_of_definitions(
            60,
            |next| json!({"allOf": [{"anyOf": [next, {"minimum": 1}]}, {"anyOf": [next, {"maximum": 9}]}]}),
        ),
        Constraint::Schema(json!({
            "type": "object",
            "properties": (0..3000).map(|n| (n.to_string(), json!({}))).collect::<Map<_, _>>(),
        })),
        Constraint::Schema(json!({"type": "array", "minItems": 4_000_000_000_u64})),
        Constraint::Schema(json!({"type": "string", "minLength": 4_000_000_000_u64})),
        Constraint::Regex("((a{1000}){1000}){1000}".into()),
        Constraint::Regex("(a|b)*a(a|b){2000}".into()),
        chain_of_rules("r", "", "", 5000),
        chain_of_rules("r", &"(".repeat(25), &")".repeat(25), 1000),
        chain_of_rules("T", "\"a\"(", ")?", 3000),
    ];
    for constraint in constraints {
        let outcome = generate(&MockModel::constrained(constraint), 20);
        let message = outcome.err().map(|error| error.to_string()).unwrap_or_default();
        assert!(!message.contains("KiB") && !message.contains("panic"), "{message}");
    }
}
