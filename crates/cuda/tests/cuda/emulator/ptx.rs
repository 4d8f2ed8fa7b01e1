//! Rewrites a kernel's `asm` statements as C++ that calls the functions of `ptx.h`. All else stays as it is.

use fancy_regex::{Captures, Regex};
use std::sync::LazyLock;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).unwrap()
}

/// Replaces each `asm` statement, and keeps the numbers of all lines.
pub fn replace_asm(source: &str) -> String {
    static START: LazyLock<Regex> = LazyLock::new(|| regex(r#"asm(?: volatile)?\(\s*"([^"]*(?:"\s*"[^"]*)*)""#));
    let mut result = String::new();
    let mut rest = source;
    while let Some(start) = START.captures(rest).unwrap() {
        let head = start.get(0).unwrap();
        let (operands, after) = split_at_closing_parenthesis(&rest[head.end()..]);
        result += &rest[..head.start()];
        result += &statement(&start[1].replace(['"', '\n'], ""), operands);
        result.extend(rest[head.start()..rest.len() - after.len()].matches('\n'));
        rest = after;
    }
    result + rest
}

/// The text before the parenthesis that closes an open one, and the text after it.
fn split_at_closing_parenthesis(text: &str) -> (&str, &str) {
    let mut depth = 1;
    for (index, character) in text.char_indices() {
        depth += i32::from(character == '(') - i32::from(character == ')');
        if depth == 0 {
            return (&text[..index], &text[index + 1..]);
        }
    }
    panic!("a parenthesis is not closed in {text}");
}

/// Copies the operands to registers, runs the instructions, and copies the results back.
fn statement(instructions: &str, mut operands: &str) -> String {
    static CONSTRAINT: LazyLock<Regex> = LazyLock::new(|| regex(r#""([=+]?)([a-z])"\("#));
    let mut loads = Vec::new();
    let mut stores = String::new();
    while let Some(constraint) = CONSTRAINT.captures(operands).unwrap() {
        let (expression, after) = split_at_closing_parenthesis(&operands[constraint.get(0).unwrap().end()..]);
        let expression = expression.replace('\n', " ");
        let register = format!("operand_{}", loads.len());
        let register_type = match &constraint[2] {
            "h" => "u16",
            "r" | "n" => "u32",
            "l" => "u64",
            "f" => "float",
            other => panic!("the constraint {other} is not emulated"),
        };
        let value = if &constraint[1] == "=" { "0" } else { &expression };
        loads.push(format!("auto {register} = ({register_type})({value}); "));
        if !constraint[1].is_empty() {
            stores += &format!("{expression} = {register}; ");
        }
        operands = after;
    }
    let instructions = instructions.strip_prefix('{').and_then(|scope| scope.strip_suffix('}')).unwrap_or(instructions);
    let calls: String = instructions.split_terminator(';').map(|text| instruction(text.trim()) + "; ").collect();
    format!("do {{ {}{{ using namespace ptx; {calls}}} {stores}}} while (false)", loads.concat())
}

/// Turns `@p name.type {%0, %1}, [%2]` into `if (p) name_type({&operand_0, &operand_1}, operand_2)`.
fn instruction(text: &str) -> String {
    static DESTINATION: LazyLock<Regex> = LazyLock::new(|| regex(r"^\{[^}]*"));
    let (first_word, rest) = text.split_once(' ').unwrap_or((text, ""));
    if let Some(predicate) = first_word.strip_prefix('@') {
        return format!("if ({predicate}) {}", instruction(rest));
    }
    match first_word {
        ".reg" => rest.replace(".pred", "bool").replace(".f16", "u16"),
        "bra" => format!("goto {rest}"),
        label if label.ends_with(':') => format!("{label} {}", instruction(rest)),
        name => {
            let operands = DESTINATION.replace(rest, |vector: &Captures<str>| vector[0].replace('%', "&%"));
            let operands = operands.replace("%%", "").replace('%', "operand_").replace(['[', ']'], "");
            format!("{}({})", name.replace("::", "_").replace('.', "_"), operands.replace('|', ", "))
        }
    }
}
