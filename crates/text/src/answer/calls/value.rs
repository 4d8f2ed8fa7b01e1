//! The type of a value in the XML syntax, where only the tool's schema tells `1` from `"1"`.

use serde_json::Value as Json;

use crate::{
    Result,
    schema::{Branch, Resolver, Type},
};

/// What a schema says of one parameter.
pub(super) struct Expected {
    types: Vec<Type>,
    /// The strings that it lists, which stay strings whatever they look like.
    strings: Vec<String>,
    /// Whether it allows no strings but those.
    lists_all_strings: bool,
}

impl Expected {
    /// A schema that is too intricate to resolve says nothing.
    pub fn of(parameters: &Json, name: &str) -> Self {
        let branches = branches(parameters, name).unwrap_or_else(|_| vec![Branch::default()]);
        let constants = branches.iter().filter_map(Branch::constants).flatten();
        Self {
            types: branches.iter().flat_map(Branch::types).collect(),
            strings: constants.filter_map(Json::as_str).map(String::from).collect(),
            lists_all_strings: branches
                .iter()
                .all(|branch| !branch.allows(Type::String) || branch.constants().is_some()),
        }
    }

    pub fn is_only_text(&self) -> bool {
        self.may_be_text() && self.types.iter().all(|&kind| kind == Type::String)
    }

    pub fn may_be_text(&self) -> bool {
        self.types.contains(&Type::String)
    }

    /// The JSON for a value's text: what it spells, if that has a type that the schema prefers to a string.
    pub fn to_json(&self, text: &str) -> String {
        // Templates print these three as Python does.
        let word = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            word => word,
        };
        let is_json = match serde_json::from_str::<Json>(word) {
            _ if self.strings.iter().any(|listed| listed == text) => false,
            Ok(Json::String(quoted)) => self.lists_all_strings && self.strings.contains(&quoted),
            Ok(value) => !self.may_be_text() || self.types.contains(&Type::of(&value)),
            Err(_) => false,
        };
        if is_json { word.into() } else { Json::from(text).to_string() }
    }
}

/// The names that a tool's schema gives its parameters.
pub(super) fn parameter_names(parameters: &Json) -> Vec<String> {
    let objects = Resolver::new(parameters).branches(&[parameters]).unwrap_or_default();
    objects.iter().flat_map(Branch::listed).map(String::from).collect()
}

fn branches<'a>(parameters: &'a Json, name: &str) -> Result<Vec<Branch<'a>>> {
    let mut resolver = Resolver::new(parameters);
    let mut objects = resolver.branches(&[parameters])?;
    // An alternative that does not list the name allows it anything, but it is hardly the one that the model means.
    if objects.iter().any(|object| object.listed().contains(&name)) {
        objects.retain(|object| object.listed().contains(&name));
    }
    let mut branches = Vec::new();
    for object in objects {
        branches.extend(resolver.branches(&object.named_property(name))?);
    }
    Ok(branches)
}
