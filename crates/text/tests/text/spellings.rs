//! The masks of a JSON schema let through exactly what a validator accepts, however it is spelled.
//!
//! The `jsonschema` crate is the judge. It shares no code with the grammar, and these tests ask only the masks.

use fastrand::Rng;
use lowbeam_text::Constraint;
use serde_json::{Map, Value, json};

use crate::model::{MockModel, template};

const CHARACTERS: [char; 14] = ['a', 'b', 'Z', '7', ' ', '/', '"', '\\', '\n', '\x01', '\x7f', 'é', '歪', '😸'];
const KEYS: [&str; 5] = ["a", "b", "é", "a/b", "😸"];
const PATTERNS: [&str; 7] = ["^[a-zé]*$", "b", "^a|😸$", r"^\d", "^[^\"]{2}", r"^(\p{L}|/)+$", "[😀-🙏]"];
/// Each pair stands for the number `digits × 10^exponent`.
const NUMBERS: [(i64, i32); 16] = [
    (0, 0),
    (1, 0),
    (-1, 0),
    (5, -1),
    (-25, -1),
    (3, 0),
    (1, 1),
    (15, 0),
    (1, 2),
    (101, 0),
    (15, 2),
    (5, -5),
    (999, -3),
    (-7, 3),
    (12345, -2),
    (2, 9),
];

fn random_number(random: &mut Rng) -> Value {
    let (digits, exponent) = random.choice(NUMBERS).unwrap();
    match exponent {
        0.. => (digits * 10_i64.pow(exponent as u32)).into(),
        _ => serde_json::from_str(&format!("{digits}e{exponent}")).unwrap(),
    }
}

fn random_text(random: &mut Rng) -> Value {
    (0..random.usize(..4)).map(|_| random.choice(CHARACTERS).unwrap()).collect::<String>().into()
}

/// Returns a schema whose arrays, objects and combinators nest index most `depth` levels.
fn random_schema(random: &mut Rng, depth: usize) -> Value {
    let mut schema = Map::new();
    let mut maybe_add = |random: &mut Rng, keyword: &str, value: &dyn Fn(&mut Rng) -> Value| {
        if random.u8(..3) == 0 {
            schema.insert(keyword.into(), value(random));
        }
    };
    let subschema = |random: &mut Rng| random_schema(random, depth - 1);
    let count = |random: &mut Rng| random.u8(..4).into();
    // The first six kinds have no subschemas.
    let kinds = if depth == 0 { 6 } else { 11 };
    let type_name = match random.u8(..kinds) {
        0 | 1 => {
            maybe_add(random, "minLength", &count);
            maybe_add(random, "maxLength", &count);
            maybe_add(random, "pattern", &|random| random.choice(PATTERNS).unwrap().into());
            json!("string")
        }
        2 | 3 => {
            for keyword in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"] {
                maybe_add(random, keyword, &random_number);
            }
            json!(if random.bool() { "integer" } else { "number" })
        }
        4 => json!(["null", "boolean"]),
        5 => {
            let values = json!([
                random_text(random),
                random_number(random),
                null,
                [random_number(random)],
                {"é": random_text(random)},
            ]);
            return json!({ "enum": values });
        }
        6 => {
            maybe_add(random, "minItems", &count);
            maybe_add(random, "maxItems", &count);
            maybe_add(random, "items", &subschema);
            maybe_add(random, "prefixItems", &|random| json!([subschema(random)]));
            json!("array")
        }
        7 | 8 => {
            let listed = &KEYS[..random.usize(..4)];
            schema.insert("properties".into(), listed.iter().map(|&key| (key, subschema(random))).collect());
            // At most one property is required, since required properties keep the schema's order.
            let required = random.choice(listed).filter(|_| random.bool());
            schema.insert("required".into(), required.into_iter().copied().collect());
            let additional = if random.bool() { subschema(random) } else { random.bool().into() };
            schema.insert("additionalProperties".into(), additional);
            json!("object")
        }
        9 => return json!({ "anyOf": [subschema(random), subschema(random)] }),
        _ => return json!({ "allOf": [random_schema(random, 0), { "$ref": "#/$defs/not%20null" }] }),
    };
    schema.insert("type".into(), type_name);
    schema.into()
}

/// Returns a value that is likely to fit the schema, and often does not.
fn random_value(random: &mut Rng, schema: &Value) -> Value {
    let options = |keyword: &str| schema[keyword].as_array().filter(|options| !options.is_empty());
    if let Some(values) = options("enum").filter(|_| random.u8(..4) > 0) {
        return random.choice(values).unwrap().clone();
    }
    if let Some(options) = options("anyOf").or(options("allOf")) {
        let option = random.choice(options).unwrap();
        return random_value(random, option);
    }
    match schema["type"].as_str().filter(|_| random.u8(..8) > 0) {
        Some("string") => random_text(random),
        Some("integer" | "number") => random_number(random),
        Some("array") => {
            let item = |index| schema["prefixItems"].get(index).unwrap_or(&schema["items"]);
            (0..random.usize(..4)).map(|index| random_value(random, item(index))).collect()
        }
        Some("object") => {
            let mut keys = KEYS;
            random.shuffle(&mut keys);
            // Unlisted properties come after the required ones.
            keys.sort_by_key(|&key| schema["properties"].get(key).is_none());
            let property = |key| schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
            keys[..random.usize(..4)].iter().map(|&key| (key, random_value(random, property(key)))).collect()
        }
        _ => {
            let any = [Value::Null, true.into(), random_text(random), random_number(random)];
            random.choice(any).unwrap()
        }
    }
}

/// Writes `value` as JSON, with random white space, escapes and forms of numbers.
fn spell(random: &mut Rng, value: &Value) -> String {
    let space = |random: &mut Rng| random.choice(["", "", " ", "\n  ", "\r\n\t"]).unwrap();
    let join = |random: &mut Rng, brackets: &str, parts: Vec<String>| {
        let comma = format!("{},{}", space(random), space(random));
        format!("{}{}{}{}{}", &brackets[..1], space(random), parts.join(&comma), space(random), &brackets[1..])
    };
    match value {
        Value::String(text) => spell_string(random, text),
        Value::Number(number) => spell_number(random, number.as_f64().unwrap()),
        Value::Array(items) => {
            let items = items.iter().map(|item| spell(random, item)).collect();
            join(random, "[]", items)
        }
        Value::Object(fields) => {
            let field = |(key, value): (&String, _)| {
                format!("{}{}:{}{}", spell_string(random, key), space(random), space(random), spell(random, value))
            };
            let fields = fields.iter().map(field).collect();
            join(random, "{}", fields)
        }
        other => other.to_string(),
    }
}

fn spell_string(random: &mut Rng, text: &str) -> String {
    let spell_character = |character: char| match random.u8(..3) {
        0 => character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        1 if character == '/' => "\\/".into(),
        1 if !character.is_ascii() => {
            character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04X}")).collect()
        }
        _ => {
            let quoted = json!(character).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        }
    };
    format!("\"{}\"", text.chars().map(spell_character).collect::<String>())
}

/// Writes `number` plainly, or with the point anywhere near the digits and an exponent that makes up for it.
fn spell_number(random: &mut Rng, number: f64) -> String {
    let sign = if number < 0.0 || number == 0.0 && random.bool() { "-" } else { "" };
    let zeros = "0".repeat(random.usize(..3));
    if random.bool() {
        let plain = number.abs().to_string();
        let point = if plain.contains('.') || zeros.is_empty() { "" } else { "." };
        return format!("{sign}{plain}{point}{zeros}");
    }
    let scientific = format!("{:e}", number.abs());
    let (mantissa, exponent) = scientific.split_once('e').unwrap();
    let digits = mantissa.replace('.', "") + &zeros;
    let point_position = if number == 0.0 { 1 } else { random.i32(-2..=digits.len() as i32) };
    let mantissa = match usize::try_from(point_position) {
        Ok(whole) if whole == digits.len() => digits,
        Ok(whole @ 1..) => format!("{}.{}", &digits[..whole], &digits[whole..]),
        _ => format!("0.{}{digits}", "0".repeat(-point_position as usize)),
    };
    let exponent = exponent.parse::<i32>().unwrap() + 1 - point_position;
    let exponent = if random.bool() { exponent.to_string() } else { format!("{exponent:+03}") };
    format!("{sign}{mantissa}{}{exponent}", random.choice(['e', 'E']).unwrap())
}

/// Compares the masks with the validator on each text, and returns how many of the texts are valid.
#[track_caller]
fn assert_agrees(model: &mut MockModel, schema: &Value, texts: &[String]) -> usize {
    let validator = jsonschema::options().should_validate_formats(true).build(schema).unwrap();
    let is_valid = |text: &str| validator.is_valid(&serde_json::from_str(text).unwrap());
    model.constraint = Some(Constraint::Schema(schema.clone()));
    let Ok(reader) = model.reader() else {
        assert!(!texts.iter().any(|text| is_valid(text)), "{schema} is refused: {:?}", model.reader().err());
        return 0;
    };
    assert_eq!(reader.unenforced(), [""; 0]);
    for text in texts {
        assert_eq!(model.grammar_allows(&reader, text), is_valid(text), "{text} under {schema}");
    }
    texts.iter().filter(|text| is_valid(text)).count()
}

#[test]
/// Returns a schema whose arrays, objects and combinators nest index most `depth` levels.
fn random_schemas_agree_with_a_validator() {
    let mut model = MockModel::new(&template("plain"), true);
    let mut valid = 0;
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let mut schema = random_schema(random, 2);
        schema["$defs"] = json!({ "not null": { "type": ["string", "number", "boolean", "array", "object"] } });
        let values: Vec<Value> = (0..10).map(|_| random_value(random, &schema)).collect();
        let texts: Vec<String> = values.iter().map(|value| spell(random, value)).collect();
        let passed = assert_agrees(&mut model, &schema, &texts);
        // Random sampling would never come upon what a pattern searches for.
        if passed > 0 && !schema.to_string().contains("pattern") {
            let sampled = model.sample_answer(seed).text;
            assert!(
                jsonschema::is_valid(&schema, &serde_json::from_str(&sampled).unwrap()),
                "{sampled} under {schema}"
            );
        }
        valid += passed;
    }
    assert!((400..1200).contains(&valid), "{valid} of 1500 were valid, so one side is hardly tested");
}

#[test]
fn every_number_passes_or_fails_in_every_form() {
    let mut model = MockModel::new(&template("plain"), true);
    let random = &mut Rng::with_seed(1);
    let max_safe = 9_007_199_254_740_991_i64;
    for schema in [
        json!({"type": "number"}),
        json!({"type": "integer"}),
        json!({"type": "integer", "minimum": -max_safe, "maximum": max_safe}),
        json!({"type": "number", "minimum": 0, "maximum": 1}),
        json!({"type": "number", "exclusiveMinimum": 0.5, "exclusiveMaximum": 101}),
        json!({"type": "number", "minimum": -2.5, "exclusiveMaximum": 0}),
        json!({"type": "integer", "multipleOf": 5, "maximum": 1500}),
        json!({"type": "integer", "multipleOf": 3}),
        json!({"type": "number", "multipleOf": 0.5, "minimum": -3}),
        json!({"enum": [1, 0.5, 1500, 0]}),
    ] {
        let numbers: Vec<f64> = (0..60).map(|_| random_number(random).as_f64().unwrap()).collect();
        let texts: Vec<String> = numbers.into_iter().map(|number| spell_number(random, number)).collect();
        assert!(assert_agrees(&mut model, &schema, &texts) > 0);
    }
}

#[test]
fn formats_agree_with_a_validator() {
    let mut model = MockModel::new(&template("plain"), true);
    let random = &mut Rng::with_seed(2);
    for (format, samples) in [
        ("date", "2024-02-29 2023-02-29 1900-02-29 2000-02-29 2021-04-31 2021-12-31 21-01-01"),
        ("time", "23:59:60Z 10:00:00.5+01:00 24:00:00Z 10:00:00"),
        ("date-time", "2024-05-06T07:08:09Z 2024-05-06t07:08:09.123-05:30 2024-05-06T07:08Z"),
        ("duration", "P1Y2M3DT4H5M6S PT30M P2W P PT P1S"),
        ("uuid", "123e4567-e89b-12d3-A456-426614174000 123e4567"),
        ("hostname", "example.com a-b.c -a.com a_b"),
        ("ipv4", "192.168.0.1 256.1.1.1 01.1.1.1 1.1.1"),
        ("ipv6", "::1 :: 1:2:3:4:5:6:7:8 fe80::1:2 ::ffff:1.2.3.4 1:2:3:4:5:6:7:: 1::2::3 1:2:3"),
        ("email", "a.b+c@example.com o'x@a.b a..b@c.d a@ a"),
        ("uri", "https://u@example.com:80/a/b?c=%20#d urn:x:y http://[::1]/ example.com http://a/é"),
    ] {
        let texts: Vec<String> = samples.split(' ').map(|sample| spell_string(random, sample)).collect();
        let valid = assert_agrees(&mut model, &json!({"type": "string", "format": format}), &texts);
        assert!(0 < valid && valid < texts.len());
    }
}

#[test]
fn the_keywords_of_objects_agree_with_a_validator() {
    let mut model = MockModel::new(&template("plain"), true);
    let texts = [r#"{}"#, r#"{"a":1}"#, r#"{"b":1}"#, r#"{"b":"x"}"#, r#"{"a":1,"b":2}"#, r#"{"a":1,"b":2,"c":3}"#];
    let listed = json!({"a": {}, "b": {}, "c": {}});
    let mut many = listed.clone();
    for index in 0..70 {
        many[index.to_string()] = json!({});
    }
    for mut schema in [
        json!({"properties": listed, "additionalProperties": false, "minProperties": 1, "maxProperties": 2}),
        json!({"properties": listed, "additionalProperties": false, "required": ["b"], "maxProperties": 1}),
        json!({"required": ["a"], "maxProperties": 2}),
        json!({"minProperties": 1}),
        json!({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "integer"}}),
        json!({"propertyNames": {"enum": ["a", "b"]}, "required": ["a", "b"]}),
        json!({"patternProperties": {"^[ab]$": {"type": "integer"}}, "additionalProperties": false}),
        json!({"properties": many, "required": ["c"], "additionalProperties": false}),
        json!({"properties": {"a": false, "b": {"$ref": "#/properties/c"}, "c": {"type": "integer"}}}),
    ] {
        schema["type"] = "object".into();
        assert!(assert_agrees(&mut model, &schema, &texts.map(String::from)) > 0);
        for seed in 0..5 {
            model.sample_answer(seed);
        }
    }
}

#[test]
fn a_model_whose_first_choice_is_ruled_out_is_led_to_a_plain_spelling() {
    let model = MockModel::constrained(Constraint::Schema(json!({"enum": [20, "yes"]})));
    // Each case is the text so far, the character with the top logit, and the characters that the mask then allows.
    let cases = [("", "x", "\"2"), ("\"y", "x", "e"), ("\"y", "\\", "\\e"), ("2", "x", "0"), ("2", "e", ".0Ee")];
    for (prefix, top, expected) in cases {
        let mut reader = model.reader().unwrap();
        model.push_bytes(&mut reader, prefix);
        let mut logits = vec![0.0; model.tokenizer.vocab_size()];
        logits[model.token_of(top.as_bytes()[0]) as usize] = 1.0;
        reader.mask(&mut logits).unwrap();
        let allowed = (b' '..=b'~').filter(|&byte| logits[model.token_of(byte) as usize] > f32::MIN);
        assert_eq!(allowed.map(char::from).collect::<String>(), expected, "after {prefix:?}, preferring {top:?}");
    }
}
