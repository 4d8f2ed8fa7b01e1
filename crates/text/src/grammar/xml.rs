//! The grammar of a call's parameters in the XML syntax, where a string has no quotes and no escapes.

use llguidance::derivre::RegexAst::{self, And, Concat, Or};
use serde_json::Value as Json;

use super::{
    json::{Compiler, Order, Properties, Spelling, unsatisfiable},
    lark::{Lark, PARAMETER_BITS, not, regex},
};
use crate::{
    Result,
    schema::{Branch, Type},
    syntax::{self, FUNCTION_END, PARAMETER_END, SPACE, TOOL_CALL_END},
};

/// The keywords that restrict a string.
const STRING_KEYWORDS: [&str; 6] = ["enum", "const", "pattern", "format", "minLength", "maxLength"];

pub(super) fn function_end(lark: &mut Lark) -> String {
    lark.regex(&format!("{SPACE}({FUNCTION_END}|{TOOL_CALL_END})"))
}

/// The rule for any parameters and the end of their function. The parser can read whatever stands between those.
pub(super) fn any_parameters(lark: &mut Lark) -> String {
    let first = lark.regex(&format!("{SPACE}<parameter[= ]"));
    let alternatives = [function_end(lark), format!("{first} {}", text_to_the_end(lark))];
    lark.rule(&alternatives)
}

/// Any text up to the end of the call, or of the answer.
fn text_to_the_end(lark: &mut Lark) -> String {
    let unfinished = lark.regex(&format!("(?s:.*){}", syntax::xml_loose_ends()));
    format!("({} | {unfinished})", lark.up_to(&syntax::xml_call_end()))
}

/// The rule for parameters that fit a schema, in any order, and the end of their function.
pub(super) fn parameters(lark: &mut Lark, schema: &Json) -> Result<String> {
    let mut compiler = Compiler::new(lark, schema, Order::Any, Spelling::Json);
    let mut alternatives = Vec::new();
    for branch in compiler.branches(&[schema])? {
        let beyond = ["minProperties", "maxProperties", "enum", "const"];
        compiler.lark.unenforced.extend(beyond.into_iter().filter(|keyword| branch.has(keyword)));
        let properties = Properties::of(&branch, |name| Parameter::new(&mut compiler, &branch, name))?;
        let Some(properties) = properties else { continue };
        if properties.members.len() > PARAMETER_BITS {
            compiler.lark.unenforced.insert("properties");
            alternatives.push(any_parameters(compiler.lark));
        } else {
            let extra = Parameter::unnamed(&mut compiler, &branch)?;
            alternatives.push(in_any_order(compiler.lark, &properties, extra));
        }
    }
    if alternatives.is_empty() {
        return Err(unsatisfiable());
    }
    Ok(lark.rule(&alternatives))
}

struct Parameter {
    /// The terminal for its name, to the end of its tag's line.
    key: String,
    /// The expression for its value and closing tag. `None` if the value is any text.
    value: Option<String>,
}

impl Parameter {
    fn new<'a>(compiler: &mut Compiler<'a, '_>, object: &Branch<'a>, name: &str) -> Result<Option<Self>> {
        ensure!(!name.contains(['<', '>', '\n']), "the name of a parameter holds <, > or a line break");
        Self::with_key(compiler, RegexAst::Literal(name.into()), &object.named_property(name))
    }

    /// Any parameter that the schema allows without naming it.
    fn unnamed<'a>(compiler: &mut Compiler<'a, '_>, object: &Branch<'a>) -> Result<Option<Self>> {
        if compiler.unnamed_property(object)?.is_none() {
            return Ok(None);
        }
        let beyond = ["patternProperties", "propertyNames"];
        compiler.lark.unenforced.extend(beyond.into_iter().filter(|keyword| object.has(keyword)));
        let named = [object.listed(), object.required()].concat();
        let named = Or(named.into_iter().map(|name| RegexAst::Literal(name.into())).collect());
        let names = And(vec![regex(r#"[^<>="'\s]{1,128}"#), not(named)]);
        Self::with_key(compiler, names, &object.property(None, |_| true))
    }

    fn with_key<'a>(compiler: &mut Compiler<'a, '_>, names: RegexAst, schemas: &[&'a Json]) -> Result<Option<Self>> {
        let key = compiler.lark.terminal(&Concat(vec![names, regex(r">\n?")]));
        let mut alternatives = Vec::new();
        let mut others = Vec::new();
        for branch in compiler.branches(schemas)? {
            if branch.allows(Type::String) && !STRING_KEYWORDS.into_iter().any(|keyword| branch.has(keyword)) {
                return Ok(Some(Self { key, value: None }));
            }
            let strings = compiler.strings(&branch, Spelling::Bare);
            alternatives.extend(strings.map(|strings| compiler.lark.terminal(&closed_text(strings))));
            others.extend(compiler.other_than_strings(&branch)?);
            // Templates print these as Python does, so models write them so.
            for (value, word) in [(Json::Null, "None"), (true.into(), "True"), (false.into(), "False")] {
                if branch.constants().map_or(branch.allows(Type::of(&value)), |values| values.contains(&&value)) {
                    others.push(compiler.lark.regex(word));
                }
            }
        }
        let close = compiler.lark.regex(&format!("{SPACE}{PARAMETER_END}"));
        alternatives.extend(others.iter().map(|value| format!("{value} {close}")));
        Ok((!alternatives.is_empty()).then(|| Self { key, value: Some(compiler.lark.rule(&alternatives)) }))
    }
}

/// One of `strings` and its closing tag. The parser takes one line break off a value's end.
fn closed_text(strings: RegexAst) -> RegexAst {
    let tags = format!(r"(?s:.*)(</parameter|{FUNCTION_END}|\n<parameter=)(?s:.*)");
    let strings = And(vec![strings, not(regex(tags))]);
    let on_its_line = Concat(vec![strings.clone(), regex(r"\n")]);
    let unbroken = And(vec![strings, not(regex(r"(?s:.*)\n"))]);
    Concat(vec![Or(vec![on_its_line, unbroken]), regex(PARAMETER_END)])
}

/// Each rule here has a bit for each parameter that has come.
fn in_any_order(lark: &mut Lark, properties: &Properties<Parameter>, extra: Option<Parameter>) -> String {
    let [between, key, text] = [(); 3].map(|()| lark.name());
    let may_end = properties.are_complete();
    let may_go_on = match &extra {
        Some(_) => "true".into(),
        None if properties.members.is_empty() => "not(true)".into(),
        None => properties.are_left(),
    };
    let tag = lark.regex(&format!("{SPACE}<parameter="));
    let end = function_end(lark);
    lark.define(&format!("{between}::_"), &[format!("{tag} {key}::_ %if {may_go_on}"), format!("{end} %if {may_end}")]);

    let then = |parameter: &Parameter, bits: &str| match &parameter.value {
        Some(value) => format!("{} {value} {between}::{bits}", parameter.key),
        None => format!("{} {text}::{bits}", parameter.key),
    };
    let mut keys = Vec::from_iter(extra.map(|extra| format!("{} %if {may_end}", then(&extra, "_"))));
    for (bit, parameter) in properties.members.iter().enumerate() {
        keys.push(format!("{} %if bit_clear({bit})", then(parameter, &format!("set_bit({bit})"))));
    }
    if keys.is_empty() {
        keys.push(format!("{between}::_"));
    }
    lark.define(&format!("{key}::_"), &keys);

    let endings = [
        format!("{} {between}::_", lark.lazy(&format!(r"((?s:.*)\n)?{PARAMETER_END}"))),
        format!("{} {key}::_ %if {may_go_on}", lark.up_to(&syntax::xml_next_parameter())),
        format!("{} %if {may_end}", text_to_the_end(lark)),
    ];
    lark.define(&format!("{text}::_"), &endings);
    format!("{between}::0x0")
}
