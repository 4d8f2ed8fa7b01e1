use std::collections::BTreeSet;

use fastrand::Rng;
use lowbeam_text::Constraint;

use crate::{
    assert_refused,
    model::{Model, template},
};

fn under(grammar: &str) -> Model {
    let mut model = Model::new(&template("plain"), true);
    model.constraint = Some(Constraint::Grammar(grammar.into()));
    model
}

#[test]
fn every_part_of_the_syntax_is_read() {
    let model = under(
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
        assert_refused(under(grammar).reader(), words);
    }
}

/// The longest text that the random grammars are tried on.
const LENGTH: usize = 5;
type Language = BTreeSet<String>;

fn concatenate(left: &Language, right: &Language) -> Language {
    let pairs = left.iter().flat_map(|left| right.iter().map(move |right| format!("{left}{right}")));
    pairs.filter(|text| text.len() <= LENGTH).collect()
}

/// A random rule's body, and the short texts that it derives, given those of the three rules.
fn body(random: &mut Rng, rules: &[Language; 3]) -> (String, Language) {
    let mut options = Vec::new();
    let mut language = Language::new();
    for option in 0..random.usize(1..=3) {
        let mut source = String::new();
        let mut texts = Language::from([String::new()]);
        for _ in 0..random.usize(1..=3) {
            // The first option names no rule, so that every rule derives something.
            let (atom, mut derived) = match random.usize(..if option == 0 { 4 } else { 7 }) {
                3 => ("[ab]".into(), Language::from(["a".into(), "b".into()])),
                literal @ ..3 => {
                    (format!("{:?}", ["a", "b", "ab"][literal]), [["a", "b", "ab"][literal].into()].into())
                }
                rule => (format!("r{}", rule - 4), rules[rule - 4].clone()),
            };
            let suffix = random.choice(["", "", "?", "*", "+"]).unwrap();
            for _ in 0..if matches!(suffix, "*" | "+") { 3 } else { 0 } {
                derived.extend(concatenate(&derived, &derived));
            }
            derived.extend(matches!(suffix, "*" | "?").then(String::new));
            source += &format!("{atom}{suffix} ");
            texts = concatenate(&texts, &derived);
        }
        options.push(source);
        language.extend(texts);
    }
    (options.join("| "), language)
}

/// Over two letters, lexemes overlap all the time, so a greedy lexer would lose many of these texts.
#[test]
fn random_grammars_allow_exactly_what_they_derive() {
    let letters = Language::from(["".into(), "a".into(), "b".into()]);
    let all = (1..LENGTH).fold(letters.clone(), |texts, _| concatenate(&texts, &letters));
    for seed in 0..40 {
        let mut rules: [Language; 3] = Default::default();
        let source = loop {
            let random = &mut Rng::with_seed(seed);
            let bodies = [(); 3].map(|()| body(random, &rules));
            let grown = bodies.clone().map(|(_, language)| language);
            if std::mem::replace(&mut rules, grown) == rules {
                break (0..3).map(|at| format!("r{at} ::= {}\n", bodies[at].0)).collect::<String>();
            }
        };
        let model = under(&format!("root ::= r0\n{source}"));
        for text in &all {
            assert_eq!(model.masks_allow(text), rules[0].contains(text), "{text:?} under\n{source}");
        }
    }
}
