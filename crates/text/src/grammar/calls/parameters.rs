//! The grammar of parameters whose values stand between tags, where a string has no quotes and no escapes.

use llguidance::derivre::RegexAst::{self, And, Concat, Or};
use lowbeam_error::ensure;
use serde_json::Value as Json;

use crate::{
    Error, Result,
    grammar::{
        json::{Notation, Properties, PropertyOrder, SchemaCompiler, Spelling, unsatisfiable},
        lark::{Lark, PARAMETER_BITS, not, regex},
    },
    schema::{Branch, Type},
};

/// The longest name of a parameter that the schema does not list.
pub(super) const MAX_KEY_CHARS: usize = 128;

/// The tags of a format. Each pattern includes the white space that may stand before its tag.
pub(super) trait ParameterFormat {
    /// The characters that a parameter's name cannot hold.
    const NOT_IN_KEYS: &[char];

    fn key_start_pattern(&self) -> String;
    /// Matches all that stands between a key and its value.
    fn key_end_pattern(&self) -> String;
    /// Matches the tag after a value that is JSON.
    fn value_end_pattern(&self) -> String;
    /// Matches the tag that ends a call after its last parameter.
    fn call_end_pattern(&self) -> String;
    /// Matches one of `strings` and its closing tag, such that the parser reads back the same string.
    fn closed_strings(&self, strings: RegexAst) -> RegexAst;
    fn free_text(&self, lark: &mut Lark) -> FreeText;
    /// The rule for any parameters and the end of their call.
    fn any_parameters(&self, lark: &mut Lark) -> String;
}

/// The expressions for a value that may be any text, by what ends it.
pub(super) struct FreeText {
    /// It ends with its closing tag.
    pub closed: String,
    /// It ends with the start of the next key, if the format forgives a closing tag that is missing.
    pub to_next_key: Option<String>,
    /// It ends with the call, likewise.
    pub to_call_end: Option<String>,
}

/// The rule for parameters that fit a schema, in any order, and the end of their call.
pub(super) fn schema_parameters(lark: &mut Lark, format: &impl ParameterFormat, schema: &Json) -> Result<String> {
    let mut compiler = SchemaCompiler::new(lark, schema, PropertyOrder::Any, Notation::Json);
    let mut alternatives = Vec::new();
    for object in compiler.branches(&[schema])? {
        compiler.note_unenforced(&object, &["minProperties", "maxProperties", "enum", "const"]);
        let properties = Properties::compile(&object, |name| Parameter::named(&mut compiler, format, &object, name))?;
        let Some(properties) = properties else { continue };
        if properties.members.len() > PARAMETER_BITS {
            compiler.lark.unenforced.insert("properties");
            alternatives.push(format.any_parameters(compiler.lark));
        } else {
            let unlisted = Parameter::unlisted(&mut compiler, format, &object)?;
            alternatives.push(in_any_order(compiler.lark, format, &properties, unlisted));
        }
    }
    ensure!(!alternatives.is_empty(), unsatisfiable());
    Ok(lark.rule(&alternatives))
}

/// The grammar of one parameter, from the start of its name. Its constructors give `None` if it cannot occur.
struct Parameter {
    /// The terminal for its name, up to its value.
    key: String,
    /// The rule for its value and closing tag. `None` if the value is any text.
    value: Option<String>,
}

impl Parameter {
    fn named<'a, F: ParameterFormat>(
        compiler: &mut SchemaCompiler<'a, '_>,
        format: &F,
        object: &Branch<'a>,
        name: &str,
    ) -> Result<Option<Self>> {
        if let Some(c) = name.chars().find(|c| F::NOT_IN_KEYS.contains(c)) {
            return Err(Error::new(format!(
                "the name of a parameter holds {c:?}, which the model's calls cannot; rename it"
            )));
        }
        Self::new(compiler, format, RegexAst::Literal(name.into()), &object.property_schemas(name))
    }

    /// Any parameter that the schema allows without naming it.
    fn unlisted<'a>(
        compiler: &mut SchemaCompiler<'a, '_>,
        format: &impl ParameterFormat,
        object: &Branch<'a>,
    ) -> Result<Option<Self>> {
        if compiler.unlisted_property(object, ':')?.is_none() {
            return Ok(None);
        }
        compiler.note_unenforced(object, &["patternProperties", "propertyNames"]);
        let listed = [object.property_names(), object.required_names()].concat();
        let listed = Or(listed.into_iter().map(|name| RegexAst::Literal(name.into())).collect());
        let names = And(vec![regex(format!(r#"[^<>="'\s]{{1,{MAX_KEY_CHARS}}}"#)), not(listed)]);
        Self::new(compiler, format, names, &object.unlisted_property_schemas(|_| true))
    }

    /// A parameter with one of `names`, and a value that satisfies all of `schemas`.
    fn new<'a>(
        compiler: &mut SchemaCompiler<'a, '_>,
        format: &impl ParameterFormat,
        names: RegexAst,
        schemas: &[&'a Json],
    ) -> Result<Option<Self>> {
        let key = compiler.lark.terminal(&Concat(vec![names, regex(format.key_end_pattern())]));
        let mut alternatives = Vec::new();
        let mut non_strings = Vec::new();
        for branch in compiler.branches(schemas)? {
            if branch.allows_any_string() {
                return Ok(Some(Self { key, value: None }));
            }
            if let Some(strings) = compiler.strings(&branch, Spelling::Raw) {
                alternatives.push(compiler.lark.terminal(&format.closed_strings(strings)));
            }
            non_strings.extend(compiler.non_strings(&branch)?);
            non_strings.extend(python_literals(compiler.lark, &branch));
        }
        let closing_tag = compiler.lark.regex(&format.value_end_pattern());
        alternatives.extend(non_strings.iter().map(|value| format!("{value} {closing_tag}")));
        if alternatives.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self { key, value: Some(compiler.lark.rule(&alternatives)) }))
    }
}

/// The terminals for those of `None`, `True` and `False` that a branch allows. Templates print these values as Python
/// does, so models write them so.
fn python_literals(lark: &mut Lark, branch: &Branch) -> Vec<String> {
    let mut terminals = Vec::new();
    for (value, literal) in [(Json::Null, "None"), (true.into(), "True"), (false.into(), "False")] {
        let is_allowed = match branch.constants() {
            Some(constants) => constants.contains(&&value),
            None => branch.allows(Type::of(&value)),
        };
        if is_allowed {
            terminals.push(lark.regex(literal));
        }
    }
    terminals
}

/// The expression for each listed parameter at most once, and the call's end once the required ones have come. From
/// then on, unlisted ones may come too. Its three parametric rules have a bit for each parameter that has come.
fn in_any_order(
    lark: &mut Lark,
    format: &impl ParameterFormat,
    properties: &Properties<Parameter>,
    unlisted: Option<Parameter>,
) -> String {
    let before_tag = lark.new_rule_name();
    let before_name = lark.new_rule_name();
    let before_free_text = lark.new_rule_name();
    let may_end = properties.all_required_seen();
    let may_continue = match &unlisted {
        Some(_) => "true".into(),
        None if properties.members.is_empty() => "not(true)".into(),
        None => properties.some_unseen(),
    };

    let tag = lark.regex(&format.key_start_pattern());
    let end = lark.regex(&format.call_end_pattern());
    let tags = [format!("{tag} {before_name}::_ %if {may_continue}"), format!("{end} %if {may_end}")];
    lark.define(&format!("{before_tag}::_"), &tags);

    let parameter_and_rest = |parameter: &Parameter, bits: &str| match &parameter.value {
        Some(value) => format!("{} {value} {before_tag}::{bits}", parameter.key),
        None => format!("{} {before_free_text}::{bits}", parameter.key),
    };
    let mut parameters = Vec::new();
    if let Some(unlisted) = &unlisted {
        parameters.push(format!("{} %if {may_end}", parameter_and_rest(unlisted, "_")));
    }
    for (bit, parameter) in properties.members.iter().enumerate() {
        parameters.push(format!("{} %if bit_clear({bit})", parameter_and_rest(parameter, &format!("set_bit({bit})"))));
    }
    if parameters.is_empty() {
        // The rule is then never reached, but it must be defined.
        parameters.push(format!("{before_tag}::_"));
    }
    lark.define(&format!("{before_name}::_"), &parameters);

    let FreeText { closed, to_next_key, to_call_end } = format.free_text(lark);
    let mut endings = vec![format!("{closed} {before_tag}::_")];
    endings.extend(to_next_key.map(|text| format!("{text} {before_name}::_ %if {may_continue}")));
    endings.extend(to_call_end.map(|text| format!("{text} %if {may_end}")));
    lark.define(&format!("{before_free_text}::_"), &endings);
    format!("{before_tag}::0x0")
}
