//! Typesets LaTeX as MathML, which browsers draw themselves.

use math_core::{LatexToMathML, MathCoreConfig, MathDisplay};
use std::{sync::LazyLock, time::Instant};

/// The converter recurses for each group and each command that takes an argument, so these two bound its stack.
pub const MAX_FORMULA_BYTES: usize = 4096;
const MAX_BRACE_DEPTH: usize = 32;

/// Commands that models use and the converter lacks. None repeats its argument, which would let a formula explode.
const MACROS: [(&str, &str); 2] =
    [("boxed", r"\begin{array}{|c|}\hline {\displaystyle #1} \\ \hline\end{array}"), ("tag", r"\qquad (#1)")];
/// Other things that it lacks, each with the nearest that it has.
const SUBSTITUTES: [(&str, &str); 3] = [("{split}", "{aligned}"), ("{smallmatrix}", "{matrix}"), (r"\mbox", r"\text")];
/// The converter lets these commands run on past the end of a matrix's cell, and then joins the cells.
const RUNAWAY_COMMANDS: [&str; 8] =
    ["color", "scriptstyle", "scriptscriptstyle", "over", "atop", "choose", "brace", "brack"];

static CONVERTER: LazyLock<LatexToMathML> = LazyLock::new(|| {
    let macros = MACROS.map(|(name, definition)| (name.to_owned(), definition.to_owned())).into();
    LatexToMathML::new(MathCoreConfig { macros, ..MathCoreConfig::default() }).expect("the macros are valid")
});

/// A `<math>` element, or `None` if the formula is wrong or past a limit.
pub fn typeset(latex: &str, is_display: bool, deadline: Instant) -> Option<String> {
    if latex.len() > MAX_FORMULA_BYTES || brace_depth(latex) > MAX_BRACE_DEPTH || Instant::now() > deadline {
        return None;
    }
    let latex = adapt(latex).filter(|latex| has_plain_operator_names(latex))?;
    let display = if is_display { MathDisplay::Block } else { MathDisplay::Inline };
    let mathml = CONVERTER.convert_with_local_state(&latex, display).ok()?.mathml;
    // `\label` and `\eqref` would make ids and links within the page.
    if mathml.contains(" id=\"") || mathml.contains(" href=\"") {
        return None;
    }
    // The converter leaves the less-than sign bare.
    Some(mathml.replace("><</", ">&lt;</"))
}

/// The converter copies the name in `\operatorname{…}` without escaping it, so that must not be able to spell a tag.
fn has_plain_operator_names(latex: &str) -> bool {
    latex.split(r"\operatorname").skip(1).all(|rest| {
        let argument = rest.trim_start_matches(['*', ' ']).strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let is_plain = |character: char| character.is_alphanumeric() || " -".contains(character);
        argument.is_some_and(|(name, _)| name.replace(r"\,", "").chars().all(is_plain))
    })
}

/// Rewrites a model's LaTeX for the converter. It is `None` if that would get the formula wrong.
fn adapt(latex: &str) -> Option<String> {
    // In LaTeX a percent sign hides the rest of its line, but a model that writes `$50%$` means the sign.
    let mut latex = latex.replace(r"\%", "%").replace('%', r"\%");
    for (lacking, substitute) in SUBSTITUTES {
        latex = latex.replace(lacking, substitute);
    }
    if latex.contains(r"\\") && !latex.contains(r"\begin") && !latex.contains(r"\substack") {
        latex = format!(r"\begin{{gathered}}{latex}\end{{gathered}}");
    }
    if !latex.contains(r"\begin") {
        return Some(latex);
    }
    let mut commands =
        latex.split('\\').skip(1).filter_map(|rest| rest.split(|next: char| !next.is_alphabetic()).next());
    if commands.any(|command| RUNAWAY_COMMANDS.contains(&command)) {
        return None;
    }
    // These run on too, but they change only sizes.
    Some(latex.replace(r"\displaystyle", " ").replace(r"\textstyle", " "))
}

fn brace_depth(latex: &str) -> usize {
    let mut depth = 0_usize;
    let mut deepest = 0;
    let mut characters = latex.chars();
    while let Some(character) = characters.next() {
        match character {
            '{' => depth += 1,
            '}' => depth = depth.saturating_sub(1),
            // An escaped brace is no part of a group.
            '\\' => _ = characters.next(),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
