//! The type of a parameter whose value stands between tags, where only the tool's schema tells `1` from `"1"`.

use serde_json::Value as Json;

use super::{escape_json, json_word};
use crate::{
    Result,
    schema::{Branch, Resolver, Type},
};

/// What a tool's schema says about one parameter.
pub(super) struct ParameterType {
    types: Vec<Type>,
    /// The strings of its `enum` or `const`, which stay strings whatever they look like.
    listed_strings: Vec<String>,
    /// Whether it allows no strings but those.
    only_listed_strings: bool,
    /// Whether it allows every string.
    is_free_text: bool,
}

impl ParameterType {
    /// `schema` is that of all the tool's parameters. One that is too intricate to resolve allows anything.
    pub fn new(schema: &Json, name: &str) -> Self {
        let branches = parameter_branches(schema, name).unwrap_or_else(|_| vec![Branch::default()]);
        let constants = branches.iter().filter_map(Branch::constants).flatten();
        let allows_unlisted_strings = |branch: &Branch| branch.allows(Type::String) && branch.constants().is_none();
        Self {
            types: branches.iter().flat_map(Branch::types).collect(),
            listed_strings: constants.filter_map(Json::as_str).map(String::from).collect(),
            only_listed_strings: !branches.iter().any(allows_unlisted_strings),
            is_free_text: branches.iter().any(Branch::allows_any_string),
        }
    }

    pub fn is_always_string(&self) -> bool {
        self.may_be_string() && self.types.iter().all(|&kind| kind == Type::String)
    }

    pub fn is_free_text(&self) -> bool {
        self.is_free_text
    }

    fn may_be_string(&self) -> bool {
        self.types.contains(&Type::String)
    }

    /// Whether `text` begins an array or an object that is still open. Where the schema is enforced, a closing tag that
    /// follows is then a part of one of its strings.
    pub fn is_open_container(&self, text: &str) -> bool {
        let may_be_container = self.types.iter().any(|kind| matches!(kind, Type::Array | Type::Object));
        let is_container = may_be_container && !self.is_free_text && text.starts_with(['[', '{']);
        is_container && serde_json::from_str::<Json>(text).is_err_and(|error| error.is_eof())
    }

    /// The JSON of the arguments up to this parameter's value, with the opening quote if that is always a string.
    pub fn member_start(&self, name: &str, follows_member: bool) -> String {
        let separator = if follows_member { ", " } else { "{" };
        let quote = if self.is_always_string() { "\"" } else { "" };
        format!("{separator}{}: {quote}", Json::from(name))
    }

    /// The JSON that completes the value. `text` is all of it, or the unsent end of one that is always a string.
    pub fn member_end(&self, text: &str) -> String {
        if self.is_always_string() { escape_json(text) + "\"" } else { self.to_json(text) }
    }

    /// The JSON for a value's text. Text that is itself JSON stays so, unless the schema wants a string there.
    fn to_json(&self, text: &str) -> String {
        let literal = json_word(text.trim());
        let is_literal = match serde_json::from_str::<Json>(literal) {
            _ if self.listed_strings.iter().any(|listed| listed == text) => false,
            // Quotes are a part of the value, unless only the text within them is allowed.
            Ok(Json::String(unquoted)) => self.only_listed_strings && self.listed_strings.contains(&unquoted),
            Ok(value) => !self.may_be_string() || self.types.contains(&Type::of(&value)),
            Err(_) => false,
        };
        if is_literal { literal.into() } else { Json::from(text).to_string() }
    }
}

/// The names that a tool's schema gives its parameters.
pub(super) fn parameter_names(schema: &Json) -> Vec<String> {
    let objects = Resolver::new(schema).branches(&[schema]).unwrap_or_default();
    objects.iter().flat_map(Branch::property_names).map(String::from).collect()
}

/// The names that each alternative of a tool's schema requires.
pub(super) fn required_names(schema: &Json) -> Vec<Vec<String>> {
    let objects = Resolver::new(schema).branches(&[schema]).unwrap_or_default();
    objects.iter().map(|object| object.required_names().into_iter().map(String::from).collect()).collect()
}

/// The alternatives for the value of the parameter `name`.
fn parameter_branches<'a>(schema: &'a Json, name: &str) -> Result<Vec<Branch<'a>>> {
    let mut resolver = Resolver::new(schema);
    let mut objects = resolver.branches(&[schema])?;
    // An alternative that does not list the name allows it anything, but it is hardly the one that the model means.
    let lists_name = |object: &Branch| object.property_names().contains(&name);
    if objects.iter().any(lists_name) {
        objects.retain(lists_name);
    }
    let mut branches = Vec::new();
    for object in objects {
        branches.extend(resolver.branches(&object.property_schemas(name))?);
    }
    Ok(branches)
}
