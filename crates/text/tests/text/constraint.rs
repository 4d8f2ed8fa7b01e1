use lowbeam_text::{Constraint, Reader, Result};
use serde_json::{Map, Value, json};

use crate::{
    assert_refused,
    model::{Answer, Model, template},
};

fn under(constraint: Constraint) -> Model {
    let mut model = Model::new(&template("plain"), true);
    model.constraint = Some(constraint);
    model
}

fn start(schema: Value) -> Result<Reader> {
    under(Constraint::Schema(schema)).reader()
}

#[test]
fn whatever_is_picked_fits_the_constraint() {
    let object = under(Constraint::Schema(json!({"type": "object"})));
    let item = json!({"properties": {"a": {"type": "string", "maxLength": 3}}, "required": ["a"], "type": "object"});
    let list = under(Constraint::Schema(json!({"type": "array", "items": item, "minItems": 2, "maxItems": 3})));
    let regex = under(Constraint::Regex(r"^ ?\d{2}/é$".into()));
    let lark = under(Constraint::Grammar("start: \"x\" | \"(\" start \")\"".into()));
    for seed in 0..30 {
        assert!(serde_json::from_str::<Value>(&object.babble(seed).text).unwrap().is_object());
        let items: Vec<Map<String, Value>> = serde_json::from_str(&list.babble(seed).text).unwrap();
        let fits = |item: &Map<_, Value>| item.len() == 1 && item["a"].as_str().unwrap().chars().count() <= 3;
        assert!((2..=3).contains(&items.len()) && items.iter().all(fits), "{items:?}");
        let text = regex.babble(seed).text;
        let digits = text.strip_prefix(' ').unwrap_or(&text).strip_suffix("/é").unwrap();
        assert!(digits.len() == 2 && digits.parse::<u8>().is_ok(), "{text}");
        let text = lark.babble(seed).text;
        assert_eq!(text, format!("{}x{}", "(".repeat(text.len() / 2), ")".repeat(text.len() / 2)));
    }
}

#[test]
fn white_space_is_bounded() {
    let model = under(Constraint::Schema(json!({"type": "object"})));
    assert!(model.say("{\n  \"a\": [1, 2]\n}").is_some());
    for text in [" {}", "{} \n", "{\n\n\n\n\n}", &format!("{{\n{}}}", " ".repeat(35))] {
        assert_eq!(model.say(text), None, "{text:?}");
    }
}

#[test]
fn objects_are_closed_only_where_that_is_safe() {
    let part = |key: &str| json!({"properties": {key: {"type": "integer"}}, "required": [key]});
    let accepts = |schema| under(Constraint::Schema(schema)).say(r#"{"a": 1, "b": 2}"#).is_some();
    assert!(!accepts(part("a")));
    assert!(accepts(json!({"properties": {"a": {}}, "additionalProperties": true})));
    assert!(accepts(json!({"properties": {"a": {}}, "required": ["a", "b"]})));
    assert!(accepts(json!({"allOf": [part("a"), part("b")]})));
    assert!(accepts(json!({"properties": {"a": {}}, "anyOf": [part("b")]})));
}

#[test]
fn a_constraint_applies_after_reasoning() {
    for controls in [true, false] {
        let mut model = Model::new(&(template("plain") + "{# <think> #}"), controls);
        model.constraint = Some(Constraint::Regex(r"\n?<t[a-z]*>".into()));
        assert_eq!(model.say("<think>Hm.</think>\n\n\n<think>"), Some(Answer::of("Hm.", "\n<think>", &[])));
        assert_eq!(model.say("<title>"), Some(Answer::of("", "<title>", &[])));
        for text in ["<think>", "<think>Hm.", "<think>Hm.</think>", "<think>Hm.</think>\n\n", "<think></think>The"] {
            assert_eq!(model.say(text), None, "{text}");
        }
    }
}

#[test]
fn what_the_masks_cannot_enforce_is_named_and_validated() {
    let list = |items| json!({"type": "object", "properties": {"a": items}});
    let cases = [
        (list(json!({"type": "string", "pattern": "^(?!-)"})), "pattern", r#""a""#, r#""-a""#),
        (list(json!({"type": "array", "uniqueItems": true})), "uniqueItems", "[1, 2]", "[1, 1]"),
        (list(json!({"not": {"type": "null"}})), "not", "1", "null"),
        (list(json!({"oneOf": [{"type": "integer"}, {"type": "number"}]})), "oneOf", "1.5", "1"),
        (list(json!({"type": "string", "format": "json-pointer"})), "format", r#""/a""#, r#""a""#),
        (list(json!({"type": "object", "minProperties": 2})), "minProperties", r#"{"a":1,"b":1}"#, r#"{"a":1,"a":1}"#),
        (list(json!({"if": {"type": "integer"}, "then": {"minimum": 2}})), "if", "2", "1"),
    ];
    for (schema, keyword, valid, invalid) in cases {
        let model = under(Constraint::Schema(schema));
        let mut reader = model.reader().unwrap();
        assert_eq!(reader.unenforced(), [keyword]);
        assert!(model.say(&format!(r#"{{"a": {valid}}}"#)).is_some(), "{keyword}");
        format!(r#"{{"a": {invalid}}}"#).bytes().for_each(|byte| drop(reader.push(model.token_of(byte)).unwrap()));
        assert_refused(reader.end(), "breaks its schema: at /a");
    }
    let path = under(Constraint::Schema(json!({"type": "string", "format": "path"})));
    assert!(path.say(r#""a/b""#).is_some());
}

#[test]
fn the_forms_of_older_drafts_are_read() {
    let bounded = under(Constraint::Schema(json!({"type": "integer", "minimum": 1, "exclusiveMinimum": true})));
    assert!(bounded.say("2").is_some() && !bounded.masks_allow("1"));
    let draft = "http://json-schema.org/draft-07/schema#";
    let pair =
        under(Constraint::Schema(json!({"$schema": draft, "items": [{"type": "null"}], "additionalItems": false})));
    assert!(pair.say("[null]").is_some() && !pair.masks_allow("[null, 1]"));
}

#[test]
fn an_optional_property_may_come_late_but_required_ones_keep_their_order() {
    let model = under(Constraint::Schema(json!({"properties": {"a": {}, "b": {}, "c": {}}, "required": ["c", "b"]})));
    assert!(model.say(r#"{"b": 1, "c": 2, "a": 3}"#).is_some());
    assert!(!model.masks_allow(r#"{"c": 2, "b": 1}"#) && !model.masks_allow(r#"{"b": 1, "c": 2, "b": 3}"#));
}

#[test]
fn validation_that_would_take_for_ever_is_given_up() {
    let level =
        |n: usize| json!({"anyOf": [{"$ref": format!("#/$defs/{}", n + 1)}, {"$ref": format!("#/$defs/{}", n + 1)}]});
    let levels: Map<_, _> =
        (0..=50).map(|n| (n.to_string(), if n < 50 { level(n) } else { json!({"minimum": 5}) })).collect();
    let model = under(Constraint::Schema(json!({"not": {"$ref": "#/$defs/0"}, "$defs": levels})));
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
    cases.into_iter().for_each(|(schema, words)| assert_refused(start(schema), words));
    assert_refused(under(Constraint::Regex("(unclosed".into())).reader(), "unclosed group");
    assert_refused(under(Constraint::Regex(String::new())).reader(), "empty");
    assert_refused(under(Constraint::Grammar("start: other".into())).reader(), "other");
}

#[test]
fn only_a_stop_string_ends_a_constrained_answer_early() {
    let mut model = under(Constraint::Regex("ab".into()));
    assert_refused(model.reader().unwrap().end(), "ended before");
    assert_refused(model.reader().unwrap().push(model.tokenizer.encode_plain("b").unwrap()[0]), "does not fit");
    assert_refused(model.reader().unwrap().mask(&mut [f32::MIN; 500]), "logit_bias");
    model.stops = vec!["</s>".into()];
    assert!(model.say("ab").is_some());
    model.stops = vec!["b".into()];
    assert_eq!(model.say("ab"), Some(Answer::of("", "a", &[])));
}

#[test]
fn grammars_past_the_limits_are_refused() {
    assert_refused(start(json!({"description": "a".repeat(256 << 10)})), "over 256 KiB");
    assert_refused(start((0..64).fold(json!({}), |inner, _| json!({"items": inner}))), "over 64 levels");
    assert_refused(under(Constraint::Regex("a".repeat(65 << 10))).reader(), "over 64 KiB");
}

/// Each is within the limits of size. It may be refused, but must neither overflow the stack nor run away.
#[test]
fn long_chains_and_huge_counts_are_survived() {
    let definitions = |count, link: &dyn Fn(Value) -> Value| {
        let link = |n: usize| {
            (n.to_string(), if n < count { link(json!({"$ref": format!("#/d/{}", n + 1)})) } else { json!({}) })
        };
        Constraint::Schema(json!({"$ref": "#/d/0", "d": (0..=count).map(link).collect::<Map<_, _>>()}))
    };
    let rules = |name: &str, open: &str, close: &str, count: usize| {
        let rules: String = (0..count).map(|n| format!("{name}{n}:{open}{name}{}{close}\n", n + 1)).collect();
        Constraint::Grammar(format!("start:{name}0\n{rules}{name}{count}:\"a\""))
    };
    let constraints = [
        definitions(9000, &|next| next),
        definitions(
            60,
            &|next| json!({"allOf": [{"anyOf": [next, {"minimum": 1}]}, {"anyOf": [next, {"maximum": 9}]}]}),
        ),
        Constraint::Schema(json!({
            "type": "object",
            "properties": (0..3000).map(|n| (n.to_string(), json!({}))).collect::<Map<_, _>>(),
        })),
        Constraint::Schema(json!({"type": "array", "minItems": 4_000_000_000_u64})),
        Constraint::Schema(json!({"type": "string", "minLength": 4_000_000_000_u64})),
        Constraint::Regex("((a{1000}){1000}){1000}".into()),
        Constraint::Regex("(a|b)*a(a|b){2000}".into()),
        rules("r", "", "", 5000),
        rules("r", &"(".repeat(25), &")".repeat(25), 1000),
        rules("T", "\"a\"(", ")?", 3000),
    ];
    for constraint in constraints {
        let model = under(constraint);
        let outcome = model.reader().and_then(|mut reader| {
            (0..20).try_for_each(|_| {
                let allowed = model.allowed(&mut reader)?;
                reader.push(allowed[0]).map(drop)
            })
        });
        let message = outcome.err().map(|error| error.to_string()).unwrap_or_default();
        assert!(!message.contains("KiB") && !message.contains("panic"), "{message}");
    }
}
