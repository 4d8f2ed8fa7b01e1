//! One alternative of a resolved schema, and what its keywords together allow.

use std::collections::BTreeSet;

use serde_json::Value as Json;

/// The keywords that restrict a string.
const STRING_KEYWORDS: [&str; 6] = ["enum", "const", "pattern", "format", "minLength", "maxLength"];

/// A value of the keyword `type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    String,
    Null,
    Boolean,
    Integer,
    Number,
    Array,
    Object,
}

impl Type {
    const ALL: [Self; 7] =
        [Self::String, Self::Null, Self::Boolean, Self::Integer, Self::Number, Self::Array, Self::Object];

    fn name(self) -> &'static str {
        match self {
            Self::String => "string",
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Integer => "integer",
            Self::Number => "number",
            Self::Array => "array",
            Self::Object => "object",
        }
    }

    /// The narrowest type of a value. As in JSON Schema, `1.0` is an integer.
    pub fn of(value: &Json) -> Self {
        match value {
            Json::String(_) => Self::String,
            Json::Null => Self::Null,
            Json::Bool(_) => Self::Boolean,
            Json::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::Integer,
            Json::Number(_) => Self::Number,
            Json::Array(_) => Self::Array,
            Json::Object(_) => Self::Object,
        }
    }

    /// Whether a value of this type is one of the type `name`. An integer is also a number.
    fn is_named_by(self, name: &Json) -> bool {
        name == self.name() || (self == Self::Integer && name == Self::Number.name())
    }
}

/// Inclusive bounds on a number of characters, items, properties or repetitions.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CountRange {
    pub min: u32,
    /// `None` if there is no upper bound.
    pub max: Option<u32>,
}

impl CountRange {
    pub const ANY: Self = Self { min: 0, max: None };

    pub fn is_empty(self) -> bool {
        self.max.is_some_and(|max| max < self.min)
    }

    /// The bounds on how many more may come after `count`, which must not exceed the maximum.
    pub fn after(self, count: u32) -> Self {
        Self { min: self.min.saturating_sub(count), max: self.max.map(|max| max - count) }
    }
}

/// One way to satisfy a schema. The default allows any value.
#[derive(Clone, Default)]
pub(crate) struct Branch<'a> {
    /// The subschemas whose own keywords must all hold. Their references and combinators are already expanded.
    pub schemas: Vec<&'a Json>,
}

impl<'a> Branch<'a> {
    /// Each value that the subschemas give this keyword.
    pub fn keyword(&self, name: &'a str) -> impl Iterator<Item = &'a Json> {
        self.schemas.iter().filter_map(move |schema| schema.get(name))
    }

    pub fn has(&self, keyword: &'a str) -> bool {
        self.keyword(keyword).next().is_some()
    }

    /// The tightest bounds that a pair of keywords such as `minItems` and `maxItems` set.
    pub fn count_range(&self, min_keyword: &'a str, max_keyword: &'a str) -> CountRange {
        let as_count = |value: &Json| value.as_f64().map(|count| count as u32);
        CountRange {
            min: self.keyword(min_keyword).filter_map(as_count).max().unwrap_or(0),
            max: self.keyword(max_keyword).filter_map(as_count).min(),
        }
    }

    /// Whether the keyword `type` admits values of this type.
    pub fn allows(&self, kind: Type) -> bool {
        self.keyword("type").all(|names| match names {
            Json::Array(names) => names.iter().any(|name| kind.is_named_by(name)),
            name => kind.is_named_by(name),
        })
    }

    pub fn allows_any_string(&self) -> bool {
        self.allows(Type::String) && !STRING_KEYWORDS.into_iter().any(|keyword| self.has(keyword))
    }

    /// The only values that it admits, if `enum` or `const` lists them.
    pub fn constants(&self) -> Option<Vec<&'a Json>> {
        let enums = self.keyword("enum").filter_map(Json::as_array).map(Vec::as_slice);
        let mut lists = self.keyword("const").map(std::slice::from_ref).chain(enums);
        let mut values: Vec<&Json> = lists.next()?.iter().filter(|value| self.allows(Type::of(value))).collect();
        for list in lists {
            values.retain(|value| list.contains(value));
        }
        Some(values)
    }

    /// The types that its values can have.
    pub fn types(&self) -> Vec<Type> {
        match self.constants() {
            Some(values) => values.into_iter().map(Type::of).collect(),
            None => Type::ALL.into_iter().filter(|&kind| self.allows(kind)).collect(),
        }
    }

    /// The names that `properties` lists, in order.
    pub fn property_names(&self) -> Vec<&'a str> {
        distinct(self.keyword("properties").filter_map(Json::as_object).flatten().map(|(name, _)| name.as_str()))
    }

    /// The names that `required` lists, in order.
    pub fn required_names(&self) -> Vec<&'a str> {
        distinct(self.keyword("required").filter_map(Json::as_array).flatten().filter_map(Json::as_str))
    }

    /// The subschemas that the property of this name must satisfy.
    pub fn property_schemas(&self, name: &str) -> Vec<&'a Json> {
        let try_match = |pattern: &str| fancy_regex::Regex::new(pattern).and_then(|regex| regex.is_match(name));
        self.find_property_schemas(Some(name), |pattern| try_match(pattern).unwrap_or(false))
    }

    /// The subschemas for a property that `properties` does not list. `matches` tells which patterns of
    /// `patternProperties` its name matches.
    pub fn unlisted_property_schemas(&self, matches: impl Fn(&str) -> bool) -> Vec<&'a Json> {
        self.find_property_schemas(None, matches)
    }

    fn find_property_schemas(&self, name: Option<&str>, matches: impl Fn(&str) -> bool) -> Vec<&'a Json> {
        let mut found = Vec::new();
        for &schema in &self.schemas {
            let count_before = found.len();
            found.extend(name.and_then(|name| schema["properties"].get(name)));
            if let Some(patterns) = schema["patternProperties"].as_object() {
                found.extend(patterns.iter().filter(|(pattern, _)| matches(pattern)).map(|(_, schema)| schema));
            }
            // This keyword covers only what the same subschema's other two do not.
            if found.len() == count_before {
                found.extend(schema.get("additionalProperties"));
            }
        }
        found
    }

    /// The length of the longest tuple that it describes.
    pub fn tuple_length(&self) -> usize {
        self.schemas.iter().map(|schema| ItemSchemas::new(schema).tuple.len()).max().unwrap_or(0)
    }

    /// The subschemas that an array's item at this index must satisfy.
    pub fn item_schemas(&self, index: usize) -> Vec<&'a Json> {
        let all_items = self.schemas.iter().map(|schema| ItemSchemas::new(schema));
        all_items.filter_map(|items| items.tuple.get(index).or(items.rest)).collect()
    }
}

/// What one subschema says about an array's items.
struct ItemSchemas<'a> {
    /// The schema of each of the first items.
    tuple: &'a [Json],
    /// The schema of all the others.
    rest: Option<&'a Json>,
}

impl<'a> ItemSchemas<'a> {
    fn new(schema: &'a Json) -> Self {
        match &schema["items"] {
            // This is the spelling of the drafts before 2020.
            Json::Array(tuple) => Self { tuple, rest: schema.get("additionalItems") },
            _ => Self { tuple: schema["prefixItems"].as_array().map_or(&[], Vec::as_slice), rest: schema.get("items") },
        }
    }
}

/// The first occurrence of each name.
fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = BTreeSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}
