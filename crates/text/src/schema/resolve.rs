//! Multiplying out a schema's references and combinators, into branches that have none.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use serde_json::Value as Json;

use crate::Result;

/// How deep references and combinators may nest without passing into a property or an item.
const MAX_NESTING: usize = 64;
const MAX_BRANCHES: usize = 4096;
/// The subschemas that one resolver looks at, over all its calls.
const MAX_VISITS: usize = 500_000;

/// Keywords of validation that no grammar follows.
const BEYOND_GRAMMARS: [&str; 10] = [
    "not",
    "contains",
    "uniqueItems",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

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
    pub const ALL: [Self; 7] =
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

    fn is_named_by(self, name: &Json) -> bool {
        name == self.name() || self == Self::Integer && name == Self::Number.name()
    }
}

/// One way to satisfy a schema: subschemas whose own keywords must all hold. Their combinators are already expanded.
#[derive(Clone, Default)]
pub(crate) struct Branch<'a>(pub Vec<&'a Json>);

impl<'a> Branch<'a> {
    /// Each value that the subschemas give this keyword.
    pub fn keyword(&self, name: &'a str) -> impl Iterator<Item = &'a Json> {
        self.0.iter().filter_map(move |schema| schema.get(name))
    }

    pub fn has(&self, name: &'a str) -> bool {
        self.keyword(name).next().is_some()
    }

    /// The tightest bounds that a pair of keywords such as `minItems` and `maxItems` set.
    pub fn counts(&self, least: &'a str, most: &'a str) -> (u32, Option<u32>) {
        let count = |value: &Json| value.as_f64().map(|count| count as u32);
        (self.keyword(least).filter_map(count).max().unwrap_or(0), self.keyword(most).filter_map(count).min())
    }

    /// Whether `type` admits the type.
    pub fn allows(&self, kind: Type) -> bool {
        self.keyword("type").all(|names| match names {
            Json::Array(names) => names.iter().any(|name| kind.is_named_by(name)),
            name => kind.is_named_by(name),
        })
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
    pub fn listed(&self) -> Vec<&'a str> {
        distinct(self.keyword("properties").filter_map(Json::as_object).flatten().map(|(name, _)| name.as_str()))
    }

    pub fn required(&self) -> Vec<&'a str> {
        distinct(self.keyword("required").filter_map(Json::as_array).flatten().filter_map(Json::as_str))
    }

    /// The subschemas that a property must satisfy. `name` is `None` for one that is not listed, and `matches` tells
    /// which of the `patternProperties` its name matches.
    pub fn property(&self, name: Option<&str>, matches: impl Fn(&str) -> bool) -> Vec<&'a Json> {
        let mut schemas = Vec::new();
        for &schema in &self.0 {
            let before = schemas.len();
            schemas.extend(name.and_then(|name| schema["properties"].get(name)));
            let patterns = schema["patternProperties"].as_object().into_iter().flatten();
            schemas.extend(patterns.filter(|(pattern, _)| matches(pattern)).map(|(_, schema)| schema));
            if schemas.len() == before {
                schemas.extend(schema.get("additionalProperties"));
            }
        }
        schemas
    }

    /// The subschemas that the property of this name must satisfy.
    pub fn named_property(&self, name: &str) -> Vec<&'a Json> {
        let matches = |pattern: &str| fancy_regex::Regex::new(pattern).and_then(|regex| regex.is_match(name));
        self.property(Some(name), |pattern| matches(pattern).unwrap_or(false))
    }

    /// The length of the longest tuple that it describes.
    pub fn tuple_length(&self) -> usize {
        self.0.iter().map(|schema| array_parts(schema).0.len()).max().unwrap_or(0)
    }

    /// The subschemas that an array's item at this index must satisfy.
    pub fn item(&self, index: usize) -> Vec<&'a Json> {
        self.0.iter().map(|schema| array_parts(schema)).filter_map(|(tuple, rest)| tuple.get(index).or(rest)).collect()
    }
}

/// The schemas of an array's first items, and of all the others. Drafts before 2020 have other names for them.
fn array_parts(schema: &Json) -> (&[Json], Option<&Json>) {
    match &schema["items"] {
        Json::Array(tuple) => (tuple, schema.get("additionalItems")),
        _ => (schema["prefixItems"].as_array().map_or(&[], Vec::as_slice), schema.get("items")),
    }
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = BTreeSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

pub(crate) struct Resolver<'a> {
    root: &'a Json,
    visits: usize,
    /// The keywords that the branches so far admit more than.
    pub unenforced: BTreeSet<&'static str>,
}

impl<'a> Resolver<'a> {
    pub fn new(root: &'a Json) -> Self {
        Self { root, visits: 0, unenforced: BTreeSet::new() }
    }

    /// A value that satisfies all of `schemas` satisfies one of these branches.
    pub fn branches(&mut self, schemas: &[&'a Json]) -> Result<Vec<Branch<'a>>> {
        self.all_of(schemas.iter().copied(), 0)
    }

    fn all_of(&mut self, schemas: impl Iterator<Item = &'a Json>, depth: usize) -> Result<Vec<Branch<'a>>> {
        let mut branches = vec![Branch::default()];
        for schema in schemas {
            let more = self.expand(schema, depth)?;
            branches = self.product(&branches, &more)?;
        }
        Ok(branches)
    }

    fn expand(&mut self, schema: &'a Json, depth: usize) -> Result<Vec<Branch<'a>>> {
        ensure!(
            depth < MAX_NESTING,
            "the schema's references and combinators nest over {MAX_NESTING} levels deep, or go in a circle"
        );
        self.spend(1)?;
        if schema == false {
            return Ok(Vec::new());
        }
        let is_active = |keyword: &&str| schema.get(keyword).is_some_and(|value| value != false);
        self.unenforced.extend(BEYOND_GRAMMARS.into_iter().filter(is_active));

        let mut parts: Vec<&Json> = schema["allOf"].as_array().into_iter().flatten().collect();
        if let Some(reference) = schema["$ref"].as_str() {
            match self.follow(reference) {
                Some(target) => parts.push(target),
                None => drop(self.unenforced.insert("$ref")),
            }
        }
        let parts = self.all_of(parts.into_iter(), depth + 1)?;
        let mut branches = self.product(&[Branch(vec![schema])], &parts)?;

        for keyword in ["anyOf", "oneOf"] {
            let Some(options) = schema[keyword].as_array() else { continue };
            // That no second option holds is more than a grammar can tell.
            self.unenforced.extend((keyword == "oneOf").then_some(keyword));
            let mut either = Vec::new();
            for option in options {
                either.extend(self.expand(option, depth + 1)?);
            }
            branches = self.product(&branches, &either)?;
        }
        if let Some(condition) = schema.get("if") {
            // Nor can it tell that the condition fails where `else` is taken.
            self.unenforced.insert("if");
            let mut either = self.all_of([condition].into_iter().chain(schema.get("then")), depth + 1)?;
            either.extend(self.all_of(schema.get("else").into_iter(), depth + 1)?);
            branches = self.product(&branches, &either)?;
        }
        Ok(branches)
    }

    fn follow(&self, reference: &str) -> Option<&'a Json> {
        self.root.pointer(&percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?)
    }

    fn product(&mut self, left: &[Branch<'a>], right: &[Branch<'a>]) -> Result<Vec<Branch<'a>>> {
        ensure!(
            left.len() * right.len() <= MAX_BRANCHES,
            "the schema's combinators multiply to over {MAX_BRANCHES} alternatives; simplify it"
        );
        let mut branches = Vec::new();
        for first in left {
            for second in right {
                self.spend(first.0.len() + second.0.len())?;
                branches.push(Branch([&first.0[..], &second.0].concat()));
            }
        }
        Ok(branches)
    }

    fn spend(&mut self, visits: usize) -> Result<()> {
        self.visits += visits;
        ensure!(self.visits <= MAX_VISITS, "the schema expands to over {MAX_VISITS} subschemas; simplify it");
        Ok(())
    }
}
