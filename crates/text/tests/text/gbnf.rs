//! Grammars in llama.cpp's GBNF.

use std::collections::BTreeSet;

use fastrand::Rng;
use lowbeam_text::Constraint;

use crate::{assert_refused, model::MockModel};

fn with_grammar(grammar: &str) -> MockModel {
    MockModel::constrained(Constraint::Grammar(grammar.into()))
}

#[test]
fn every_part_of_the_syntax_is_read() {
    let model = with_grammar(
        "# A list of sums.\r\nroot ::= item{1,2} \"\\x21\"? # the end\n\
         item ::= \"- \" sum \"\\n\"\n\
         sum ::= term ( ws [+*-] ws term )*\n\
         term ::= [0-9]+ | \"(\" sum \")\" |\n  [^\\x00-\\u007f\\]] . {2}\n\
         ws ::= | \" \"\n",
    );
    for text in ["- 12\n", "- (1 + 2)*3\n- 4-é歪\n\n!"] {
        assert!(model.masks_allow(text), "{text}");
    }
    for text in ["", "- (1\n", "- 1  + 2\n", "- 1\n- 2\n- 3\n", "- abc\n"] {
        assert!(!model.masks_allow(text), "{text}");
    }
}

#[test]
fn a_malformed_grammar_is_refused_with_its_line() {
    for (grammar, words) in [
        ("root ::= other", "does not define `other`"),
        ("start ::= \"a\"", "does not define `root`"),
        ("root ::= \"a\"\nb ::= (\"b\"", "line 2, a `(`"),
        ("root ::= \"a", "not closed"),
        ("root ::= [z-a]", "backwards"),
        ("root ::= \"a\"{3,1}", "repetition"),
        ("root ::= \"\\q\"", "no escape"),
        ("root ::= <think>", "in quotes"),
        (&format!("root ::= {}", "(".repeat(99)), "30 levels"),
    ] {
        assert_refused(with_grammar(grammar).reader(), words);
    }
}

/// The longest text that the random grammars are tried on.
const MAX_LENGTH: usize = 5;
/// The texts of at most `MAX_LENGTH` letters that part of a grammar derives.
type Language = BTreeSet<String>;

fn concatenate(left: &Language, right: &Language) -> Language {
    let pairs = left.iter().flat_map(|left| right.iter().map(move |right| format!("{left}{right}")));
    pairs.filter(|text| text.len() <= MAX_LENGTH).collect()
}

/// Returns a random literal, character class or reference to one of the three `rules`, with its language.
fn random_atom(random: &mut Rng, rules: &[Language; 3], may_name_rule: bool) -> (String, Language) {
    let kinds = if may_name_rule { 7 } else { 4 };
    match random.usize(..kinds) {
        kind @ 0..3 => {
            let literal = ["a", "b", "ab"][kind];
            (format!("{literal:?}"), Language::from([literal.into()]))
        }
        3 => ("[ab]".into(), Language::from(["a".into(), "b".into()])),
        kind => {
            let rule = kind - 4;
            (format!("r{rule}"), rules[rule].clone())
        }
    }
}

/// Returns the body of a random rule and its language, given the languages of the three `rules`.
fn random_body(random: &mut Rng, rules: &[Language; 3]) -> (String, Language) {
    let mut alternatives = Vec::new();
    let mut language = Language::new();
    for alternative in 0..random.usize(1..=3) {
        let mut source = String::new();
        let mut texts = Language::from([String::new()]);
        for _ in 0..random.usize(1..=3) {
            // The first alternative names no rule, so that every rule derives something.
            let (atom, mut derived) = random_atom(random, rules, alternative > 0);
            let suffix = random.choice(["", "", "?", "*", "+"]).unwrap();
            if matches!(suffix, "*" | "+") {
                // Three doublings give up to eight repetitions, which is more than `MAX_LENGTH`.
                for _ in 0..3 {
                    derived.extend(concatenate(&derived, &derived));
                }
            }
            if matches!(suffix, "*" | "?") {
                derived.insert(String::new());
            }
            source += &format!("{atom}{suffix} ");
            texts = concatenate(&texts, &derived);
        }
        alternatives.push(source);
        language.extend(texts);
    }
    (alternatives.join("| "), language)
}

/// Returns the source of three random rules, `r0` to `r2`, and the language of `r0`.
fn random_rules(seed: u64) -> (String, Language) {
    // The rules may be recursive, so the same bodies are drawn again until their languages stop growing.
    let mut languages: [Language; 3] = Default::default();
    loop {
        let mut random = Rng::with_seed(seed);
        let mut source = String::new();
        let mut grown: [Language; 3] = Default::default();
        for (rule, slot) in grown.iter_mut().enumerate() {
            let (body, language) = random_body(&mut random, &languages);
            source += &format!("r{rule} ::= {body}\n");
            *slot = language;
        }
        if grown == languages {
            return (source, grown[0].clone());
        }
        languages = grown;
    }
}

/// Over two letters, lexemes overlap all the time, so a greedy lexer would lose many of these texts.
#[test]
fn random_grammars_allow_exactly_what_they_derive() {
    let letters = Language::from(["".into(), "a".into(), "b".into()]);
    let all_texts = (1..MAX_LENGTH).fold(letters.clone(), |texts, _| concatenate(&texts, &letters));
    for seed in 0..40 {
        let (source, language) = random_rules(seed);
        let model = with_grammar(&format!("root ::= r0\n{source}"));
        let reader = model.reader().unwrap();
        for text in &all_texts {
            assert_eq!(model.grammar_allows(&reader, text), language.contains(text), "{text:?} under\n{source}");
        }
    }
}
