//! The grammar of a call's parameters in the XML syntax, where a string has no quotes and no escapes.

use llguidance::derivre::RegexAst::{self, And, Concat, Or};
use lowbeam_error::ensure;
use serde_json::Value as Json;

use crate::{
    Result,
    grammar::{
        json::{Properties, PropertyOrder, SchemaCompiler, Spelling, unsatisfiable},
        lark::{Lark, PARAMETER_BITS, not, regex},
    },
    schema::{Branch, Type},
    syntax::{self, FUNCTION_END, PARAMETER_END, SPACE, TOOL_CALL_END},
};

/// The keywords that restrict a string.
const STRING_KEYWORDS: [&str; 6] = ["enum", "const", "pattern", "format", "minLength", "maxLength"];

/// The terminal for the tag that ends a call after its last parameter.
pub(super) fn function_end(lark: &mut Lark) -> String {
    lark.regex(&format!("{SPACE}({FUNCTION_END}|{TOOL_CALL_END})"))
}

/// The rule for any parameters and the end of their function. The parser can read whatever stands between those.
pub(super) fn any_parameters(lark: &mut Lark) -> String {
    let first_tag = lark.regex(&format!("{SPACE}<parameter[= ]"));
    let alternatives = [function_end(lark), format!("{first_tag} {}", text_to_call_end(lark))];
    lark.rule(&alternatives)
}

/// The expression for any text up to the end of the call, or up to closing tags that end the answer.
fn text_to_call_end(lark: &mut Lark) -> String {
    let unfinished = lark.regex(&format!("(?s:.*){}", syntax::xml_loose_ends()));
    format!("({} | {unfinished})", lark.text_through(&syntax::xml_call_end()))
}

/// The rule for parameters that fit a schema, in any order, and the end of their function.
pub(super) fn schema_parameters(lark: &mut Lark, schema: &Json) -> Result<String> {
    let mut compiler = SchemaCompiler::new(lark, schema, PropertyOrder::Any, Spelling::Json);
    let mut alternatives = Vec::new();
    for object in compiler.branches(&[schema])? {
        note_unenforced(compiler.lark, &object, &["minProperties", "maxProperties", "enum", "const"]);
        let properties = Properties::compile(&object, |name| Parameter::named(&mut compiler, &object, name))?;
        let Some(properties) = properties else { continue };
        if properties.members.len() > PARAMETER_BITS {
            compiler.lark.unenforced.insert("properties");
            alternatives.push(any_parameters(compiler.lark));
        } else {
            let unlisted = Parameter::unlisted(&mut compiler, &object)?;
            alternatives.push(in_any_order(compiler.lark, &properties, unlisted));
        }
    }
    ensure!(!alternatives.is_empty(), unsatisfiable());
    Ok(lark.rule(&alternatives))
}

/// Records those of the keywords that the branch has as not enforced.
fn note_unenforced(lark: &mut Lark, branch: &Branch, keywords: &[&'static str]) {
    lark.unenforced.extend(keywords.iter().copied().filter(|keyword| branch.has(keyword)));
}

/// The grammar of one parameter, from just after `<parameter=`. Its constructors give `None` if it cannot occur.
struct Parameter {
    /// The terminal for its name, to the end of its tag's line.
    key: String,
    /// The rule for its value and closing tag. `None` if the value is any text.
    value: Option<String>,
}

impl Parameter {
    fn named<'a>(compiler: &mut SchemaCompiler<'a, '_>, object: &Branch<'a>, name: &str) -> Result<Option<Self>> {
        ensure!(!name.contains(['<', '>', '\n']), "the name of a parameter holds <, > or a line break");
        Self::new(compiler, RegexAst::Literal(name.into()), &object.property_schemas(name))
    }

    /// Any parameter that the schema allows without naming it.
    fn unlisted<'a>(compiler: &mut SchemaCompiler<'a, '_>, object: &Branch<'a>) -> Result<Option<Self>> {
        if compiler.unlisted_property(object)?.is_none() {
            return Ok(None);
        }
        note_unenforced(compiler.lark, object, &["patternProperties", "propertyNames"]);
        let listed = [object.property_names(), object.required_names()].concat();
        let listed = Or(listed.into_iter().map(|name| RegexAst::Literal(name.into())).collect());
        let names = And(vec![regex(r#"[^<>="'\s]{1,128}"#), not(listed)]);
        Self::new(compiler, names, &object.unlisted_property_schemas(|_| true))
    }

    /// A parameter with one of `names`, and a value that satisfies all of `schemas`.
    fn new<'a>(compiler: &mut SchemaCompiler<'a, '_>, names: RegexAst, schemas: &[&'a Json]) -> Result<Option<Self>> {
        let key = compiler.lark.terminal(&Concat(vec![names, regex(r">\n?")]));
        let mut alternatives = Vec::new();
        let mut non_strings = Vec::new();
        for branch in compiler.branches(schemas)? {
            if branch.allows(Type::String) && !STRING_KEYWORDS.into_iter().any(|keyword| branch.has(keyword)) {
                return Ok(Some(Self { key, value: None }));
            }
            if let Some(strings) = compiler.strings(&branch, Spelling::Raw) {
                alternatives.push(compiler.lark.terminal(&with_closing_tag(strings)));
            }
            non_strings.extend(compiler.non_strings(&branch)?);
            non_strings.extend(python_literals(compiler.lark, &branch));
        }
        let closing_tag = compiler.lark.regex(&format!("{SPACE}{PARAMETER_END}"));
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

/// Matches one of `strings` and its closing tag, such that the parser reads back the same string.
fn with_closing_tag(strings: RegexAst) -> RegexAst {
    let has_terminator = format!(r"(?s:.*)(</parameter|{FUNCTION_END}|\n<parameter=)(?s:.*)");
    let strings = And(vec![strings, not(regex(has_terminator))]);
    // The parser takes one line break off a value's end, so a string that ends with one needs another.
    let with_line_break = Concat(vec![strings.clone(), regex(r"\n")]);
    let without_line_break = And(vec![strings, not(regex(r"(?s:.*)\n"))]);
    Concat(vec![Or(vec![with_line_break, without_line_break]), regex(PARAMETER_END)])
}

/// The expression for each listed parameter at most once, and the function's end once the required ones have come. From
/// then on, unlisted ones may come too. Its three parametric rules have a bit for each parameter that has come.
fn in_any_order(lark: &mut Lark, properties: &Properties<Parameter>, unlisted: Option<Parameter>) -> String {
    let before_tag = lark.new_rule_name();
    let before_name = lark.new_rule_name();
    let before_free_text = lark.new_rule_name();
    let may_end = properties.all_required_seen();
    let may_continue = match &unlisted {
        Some(_) => "true".into(),
        None if properties.members.is_empty() => "not(true)".into(),
        None => properties.some_unseen(),
    };

    let tag = lark.regex(&format!("{SPACE}<parameter="));
    let end = function_end(lark);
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

    // Free text ends at its closing tag, at the next parameter's tag, or with the call.
    let endings = [
        format!("{} {before_tag}::_", lark.lazy(&format!(r"((?s:.*)\n)?{PARAMETER_END}"))),
        format!("{} {before_name}::_ %if {may_continue}", lark.text_through(&syntax::xml_next_parameter())),
        format!("{} %if {may_end}", text_to_call_end(lark)),
    ];
    lark.define(&format!("{before_free_text}::_"), &endings);
    format!("{before_tag}::0x0")
}
